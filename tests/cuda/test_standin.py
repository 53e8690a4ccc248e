"""The stand-in computes as CuPy does, and refuses what would fail or mislead on a device."""

import copy
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.special

from .standin import Hazard, cupy, cupyx, host_waits

HOST = np.array([[0.5, 0.25, 0.75], [0.125, 0.875, 0.375]], np.float32)


def evaluate(code: str, xp=cupy):
    """Run statements that end in an expression; `x` is HOST and `i` an index array, on `xp`."""
    names = {"np": np, "special": scipy.special, "cupyx": cupyx, "copy": copy, "pickle": pickle}
    names |= {"xp": xp, "x": xp.array(HOST), "i": xp.array([1, 0, 1]), "host": HOST}
    *statements, last = code.split("; ")
    exec("\n".join(statements), names)
    return eval(last, names)


@pytest.mark.parametrize(
    "code",
    [
        *("np.exp(x)", "2 - x", "np.float32(2) * x", "np.float32(0.5) < x", "-x // 0.3", "~i"),
        *("x @ x.T", "x**i", "np.add(x, 1, dtype=np.float64)"),
        *("np.sqrt(x, out=x); x", "np.sqrt(x, x); x", "x += x[::-1]; x", "x[0] *= 2; x"),
        *("np.i0(x)", "np.round(x)", "np.nan_to_num(x / 0)"),
        *("special.erf(x)", "special.digamma(x)", "special.xlogy(x, x)", "special.i0(x)"),
        *("np.where(x > 0.4, x, 0)", "np.clip(x, 0.3, None)", "x.clip(max=0.5)"),
        *("np.concatenate([x, x], axis=1)", "np.stack((i, i), 1)", "xp.array([i, i])"),
        *("np.einsum('ij,kj->ik', x, x)", "np.einsum('ij->ji', x)[0] = 7; x", "np.dot(x, i)"),
        *(
            "np.tensordot(x, x, (0, 0))",
            "np.linalg.norm(x.astype(float), axis=1)",
            "np.add.reduce(x)",
        ),
        *("x.sum()", "np.mean(x, axis=0, keepdims=True)", "x.var(1, ddof=1)", "np.max(x)"),
        *("np.argmin(x, 1)", "np.count_nonzero(i)", "np.cumsum(x, 1)", "np.sort(x)"),
        *("np.argsort(i)", "np.searchsorted(np.sort(i), i)", "np.median(x, 1)"),
        *("np.quantile(x, 0.3)", "np.allclose(x, x)", "np.array_equal(x, x.T)", "np.nonzero(i)[0]"),
        *("x[i]", "x[[0, 1], [2, -1]]", "x[x > 0.4]", "x[:, np.array([2])]", "x[1, 2]", "x[[]]"),
        *("np.take(x, i, 1)", "np.take_along_axis(x, i[None], 1)", "np.repeat(x, 2, 0)"),
        *("x[:, i] = 9; x", "x[i[:2]] = x * 2; x", "x[x > 0.4] = 0; x", "x[0] = x[1]; x"),
        *("x[...] = x; x", "np.copyto(x, 3, where=x > 0.4); x", "x.fill(x[0, 1]); x"),
        *("np.add.at(x, i, 1); x", "np.maximum.at(x[0], i, x[1]); x", "np.add.at(i, i, 2); i"),
        "np.put_along_axis(x, i[None], x[:1] * 2, 0); x",
        *("np.zeros_like(x, dtype=int)", "xp.full((2,), x[0, 0])", "xp.eye(2)", "xp.arange(3)"),
        *("xp.linspace(0, 1, 3)", "x.astype(int)", "x.view(np.int32)", "list(x)[1]"),
        *("pickle.loads(pickle.dumps(x))", "copy.deepcopy(x)", "xp.from_dlpack(x)[0] = 7; x"),
        "np.log(x * 0) + np.mean(x[:0]) + (x * 1e30).astype(np.float16)",
    ],
)
def test_results_are_numpys_but_stay_on_the_device(code):
    result = evaluate(code)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        expected = np.asarray(evaluate(code, np))
    assert type(result) is cupy.ndarray
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result.get(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "claim",
    [
        "(x.T + 1).flags.c_contiguous",
        "x.T[:, i].flags.c_contiguous",
        "np.concatenate([x.T, x.T]).flags.c_contiguous",
        "x.T.copy().flags.c_contiguous",
        "x.T.astype(float).flags.f_contiguous",
        "np.empty_like(x.T).flags.f_contiguous",
        "xp.asarray(host.T).flags.f_contiguous",
        "xp.asarray(host[:, ::2].T).flags.c_contiguous",
        "xp.asarray(x) is x and np.add(x, 1, out=x) is x and x.T.reshape(-1).base is None",
        "(x + 1).data.ptr % 256 == 0",
        "np.isnan(xp.empty(3).get()).all() and (xp.empty_like(i).get() > 2**40).all()",
        "np.diagonal(x)[...] = 7; x[1, 1].item() == 7",
        "special.expit(x.astype(np.float16)).dtype == np.float64",
        "cupyx.scipy.special.polygamma(i[0], x).dtype == np.float64",
        "np.maximum.at(x, i, np.nan); not np.isnan(x.get()).any()",
        "(xp.arange(-2, 3) ** xp.asarray([-1, -3, -1, -2, 2])).tolist() == [0, -1, 0, 1, 4]",
        "np.result_type(x, 1.0) == np.float32",
        "(xp.ones(1) // 0.1).item() == 10",
        "np.fmod(xp.full(1, 2**53 + 1), 2).item() == 0",
        "np.isnan(np.convolve(xp.array([np.nan, 1, 1, 1]), xp.ones(2))).all()",
        "not np.signbit(xp.asarray(-0.0))",
    ],
)
def test_where_cupy_departs_from_numpy(claim):
    assert evaluate(claim)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        *[
            (code, TypeError)
            for code in (
                *("np.array(x)", "np.array([x, x])", "[1, 2][i[0]]", "special.polygamma(1, x)"),
                *("x + host", "host * x", "x + [1, 2, 3]", "np.add(x, 1, out=host)", "x @ host.T"),
                *("np.where(host > 0, x, x)", "np.where(True, x, x)", "np.where(x > 0, x, [1])"),
                *("np.concatenate([x, host])", "np.stack([i, [1, 2, 3]])", "xp.sum([1, 2])"),
                *("x.__setitem__(0, host[0])", "x.__setitem__(0, [1, 2, 3])", "np.copyto(host, x)"),
                *("np.add(x, x, where=x > 0)", "np.sum(x, initial=1)", "x.max(where=x > 0)"),
                *("np.clip(x, min=0)", "np.take(x, i, mode='clip')"),
                *("x.astype(int, casting='unsafe')", "np.einsum('ij->ij', x, out=x)"),
                *("np.insert(x, 0, 1)", "np.vecdot(x, x)", "np.nanquantile(x, 0.5)", "x.item(0)"),
                *("np.add.at(x > 0, i, True)", "np.maximum.at(x.astype('f2'), i, 1)"),
                *("xp.from_dlpack(host)", "x.get(out=np.empty((2, 3)))", "x.set(x)"),
                "xp.RawModule(code='', options=['-O3'])",
            )
        ],
        ("np.maximum.reduce(x)", NotImplementedError),
        ("x.flags.writeable", AttributeError),
        ("xp.errstate", AttributeError),
        ("x[2]", IndexError),
        ("xp.array(['a'])", ValueError),
        ("xp.asarray(np.ma.array(host))", ValueError),
        ("np.sort(x, kind='quicksort')", ValueError),
        ("x[:, ::2].set(host[:, ::2])", RuntimeError),
    ],
)
def test_what_cupy_refuses(code, error):
    with pytest.raises(error):
        evaluate(code)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x[i + 1]", "wrap"),
        ("x[[-3]] = 0", "wrap"),
        ("np.take(x, i + 5)", "wrap"),
        ("np.take_along_axis(x, i[None] + 1, 0)", "wrap"),
        ("np.add.at(x, i + 1, 1)", "wrap"),
        ("x[0, i] = x[1]", "repeated indices"),
        ("x[0, [2, -1]] = i[:2]", "repeated indices"),
        ("np.put_along_axis(x, i[None], x * 2, 1)", "repeated indices"),
        ("i[1:] = i[:-1]", "overlaps"),
        ("np.copyto(x, x[::-1])", "overlaps"),
        ("x[i[:2]] = x", "overlaps"),
        ("np.broadcast_to(i, (2, 3))[...] = x", "elements overlap"),
        ("y = np.broadcast_to(x[0], (2, 3)); y += x", "elements overlap"),
        ("xp.lib.stride_tricks.as_strided(i, (2, 2), (8, 8)).fill(0)", "elements overlap"),
        ("xp.lib.stride_tricks.as_strided(i, (4,), (8,))", "does not fit"),
        ("xp.ndarray((2,), x.dtype, x.data, (-4,))", "does not fit"),
        ("xp.ndarray((2,), x.dtype, x.data + 1)", "misaligned"),
    ],
)
def test_what_cupy_would_get_wrong_in_silence(code, message):
    with pytest.raises(Hazard, match=message):
        evaluate(f"{code}; None")


@pytest.mark.parametrize(
    "code",
    [
        "np.add.reduceat(x, i)",
        "np.kron(x, x)",
        "xp.random",
        "np.sinc(x)",
        "np.angle(x)",
        "np.may_share_memory(x, x)",
    ],
)
def test_a_name_that_only_the_stand_in_lacks_says_so(code):
    with pytest.raises((AssertionError, AttributeError), match=r"allowed\.py"):
        evaluate(code)


@pytest.mark.parametrize(
    ("code", "count"),
    [
        *[
            (code, 1)
            for code in (
                *("float(x[0, 0])", "int(i[0])", "bool(x.any())", "repr(x)", "f'{x[0, 0]:.1f}'"),
                *("i[0].item()", "x.tolist()", "x.get()", "xp.asnumpy(x)", "pickle.dumps(x)"),
                *(
                    "x[x > 0]",
                    "x[x > 0] = 1; x",
                    "np.nonzero(x)",
                    "np.where(x > 0)",
                    "np.unique(i)",
                ),
                *("np.bincount(i)", "np.repeat(i, i)"),
                *("xp.cuda.Device().synchronize()", "xp.cuda.get_current_stream().synchronize()"),
                *("xp.cuda.Event().synchronize()", "x.get(out=host.copy(), blocking=False)"),
                "x.get(out=cupyx.empty_pinned((2, 3), 'f4'))",
            )
        ],
        *[
            (code, 0)
            for code in (
                *("np.where(x > 0, x, 0).sum() * x[i]", "x.set(host)", "np.repeat(i, 2)"),
                *("xp.asnumpy(host)", "xp.cuda.Event().done"),
                "x.get(out=cupyx.empty_pinned((2, 3), 'f4'), blocking=False)",
            )
        ],
    ],
)
def test_waits_for_the_host_are_counted(code, count):
    with host_waits() as outer, host_waits() as inner:
        evaluate(code)
    cupy.zeros(1).get()
    assert len(outer) == len(inner) == count


def test_a_non_blocking_download_arrives_with_the_event_that_follows_it():
    x, pinned = cupy.ones(2), cupyx.empty_pinned(2)
    before, after = cupy.cuda.Event(disable_timing=True), cupy.cuda.Event(disable_timing=True)
    before.record()
    x.get(out=pinned, blocking=False)
    after.record()
    x += 1
    assert before.done
    assert np.isnan(pinned).all()
    assert after.done
    assert pinned.tolist() == [1, 1]


def test_only_timed_events_have_an_elapsed_time():
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    end.record()
    assert cupy.cuda.get_elapsed_time(start, end) > 0
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        cupy.cuda.get_elapsed_time(start, cupy.cuda.get_current_stream().record())


@pytest.mark.parametrize("before", ["", "import cupy"])
def test_install_in_a_fresh_process(before):
    script = f"""{before}
from tests.cuda import nvrtc, standin
standin.device_answers()
standin.install()
standin.install()
assert nvrtc.compile_kernels("__global__ void f() {{}}", ["f"], "sm_80")
import cupy.cuda.runtime, importlib.util
from cupyx.scipy.special import erf
assert cupy is standin.cupy and importlib.util.find_spec("cupy")
assert cupy.cuda.runtime.getDeviceCount() == 1 and erf(cupy.zeros(())).item() == 0
"""
    command = [sys.executable, "-W", "error", "-c", script]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
