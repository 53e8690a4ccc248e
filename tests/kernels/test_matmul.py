"""The dense product, against NumPy's."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from fastgrad.backend.device.arrays import to_backend, to_host
from fastgrad.backend.device.choice import kernels_for
from fastgrad.backend.launch import products
from tests.support import run_python

LAYOUTS = {
    "C": lambda x: x,
    "transposed": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "gaps": lambda x: x.repeat(2, -1)[..., ::2],
    "backwards": lambda x: x[..., ::-1, ::-1].copy()[..., ::-1, ::-1],
}
SIZES = [(1, 1, 1), (2, 3, 5), (12, 400, 32), (13, 401, 33), (37, 830, 300), (1100, 9, 17)]


def whole(rng, *shape, dtype=np.float32):
    """Small integers, whose products add up exactly in any order."""
    return rng.integers(-8, 9, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("height", "terms", "width"), SIZES)
def test_every_size_and_layout(rng, height, terms, width, dtype):
    a, b = whole(rng, 2, height, terms, dtype=dtype), whole(rng, 2, terms, width, dtype=dtype)
    bias = whole(rng, width, dtype=dtype)
    for left in LAYOUTS.values():
        for right, added in zip(LAYOUTS.values(), [None, bias] * 2, strict=True):
            out = to_backend(np.full((2, height, width), np.nan, dtype))
            given = to_backend(left(a)), to_backend(right(b))
            kernels_for(out).matmul(*given, added if added is None else to_backend(added), out)
            np.testing.assert_array_equal(to_host(out), a @ b + (0 if added is None else added))


@pytest.mark.parametrize(
    ("left", "right"),
    [((), ()), ((3,), ()), ((), (3,)), ((2, 1), (3,)), ((2, 3), (2, 3)), ((0,), (1,))],
)
def test_stacks_broadcast_and_dtypes_promote(rng, monkeypatch, left, right):
    monkeypatch.setattr(products, "LARGE", 1)
    a, b = whole(rng, *left, 5, 7), whole(rng, *right, 7, 4, dtype="f8")
    bias = np.arange(4.0)
    for x, y in (a, b), (a, b.astype("f4")):
        found, expected = products.matmul(x, y, bias[::-1]), x @ y + bias[::-1]
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(1, 1), (9, 8), (5, 4103), (4103, 21), (70_001, 9)])
def test_a_matrix_and_a_vector_in_either_order(rng, monkeypatch, shape, dtype):
    monkeypatch.setattr(products, "LARGE", 1)
    matrix = whole(rng, *shape, dtype=dtype)
    left, right = (whole(rng, n, dtype="f4") for n in shape)
    for a in (*(layout(matrix) for layout in LAYOUTS.values()), matrix[::-1], matrix.astype("f4")):
        for x, y in (a, right[::-1]), (a, right[:, None].astype(dtype)), (left, a), (left[None], a):
            np.testing.assert_array_equal(products.matmul(x, y), x @ y, strict=True)
    out = to_backend(np.empty(shape[0], dtype))
    kernels_for(out).matvec(to_backend(matrix), to_backend(right.astype(dtype)), out)
    np.testing.assert_array_equal(to_host(out), matrix @ right)


def test_stacks_that_broadcast_are_not_copied():
    a, b = np.ones((20, 1, 4, 5000)), np.ones((1, 20, 5000, 4))
    for x, y in (a, b), (np.broadcast_to(a, (20, 20, 4, 5000)), b[0, 0]), (a, b[0]):
        assert (products.matmul(x, y) == 5000).all()
        assert peak_bytes(partial(products.matmul, x, y)) < a.nbytes


def test_large_stacks_of_heads_in_either_order(rng):
    a, b = (whole(rng, 6, 50, 9, 52).swapaxes(1, 2) for _ in range(2))
    for x, y in (a, b.mT), (a.mT, b[::-1]), (a.copy(), b[0, 0].T):
        np.testing.assert_array_equal(products.matmul(x, y), x @ y)


def test_a_stack_with_a_new_axis_stays_off_the_threads_of_blas(rng, monkeypatch):
    a = whole(rng, 4, 64, 200)[:, None]  # Its stride is 0, as if it were broadcast.
    monkeypatch.setattr(kernels_for(a), "matmul", kernel := Mock(wraps=kernels_for(a).matmul))
    np.testing.assert_array_equal(products.matmul(a, a.mT), a @ a.mT)
    kernel.assert_called_once()


@pytest.mark.own_process
def test_threads_with_small_stacks():
    code = """
        import threading
        import numpy as np, fastgrad as fg

        a = fg.ones((300, 300))
        fg.set_num_threads(2)
        a @ a  # The compiler needs more.
        threading.stack_size(128 * 1024)
        fg.set_num_threads(4)
        least = lambda: print({(a @ a).numpy().min().item() for _ in range(50)})
        threading.Thread(target=least).start()
    """
    assert run_python(code) == "{300.0}"


def test_what_is_not_finite_reaches_only_its_own_row_or_column(rng):
    a, b = whole(rng, 101, 99), whole(rng, 99, 103)
    a[100, 98], b[0, 102] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(products.matmul(a, b), a @ b)


def test_long_sums_are_as_accurate_as_blas(rng):
    a, b = rng.random((20, 50_000), np.float32), rng.random((50_000, 20), np.float32)
    np.testing.assert_allclose(products.matmul(a, b), a.astype(float) @ b, rtol=2e-6)


def test_gradients_of_large_products(rng):
    arrays = whole(rng, 2, 90, 100), whole(rng, 80, 100), whole(rng, 80), whole(rng, 2, 80, 90)
    x, weight, bias, other = (fg.tensor(array, requires_grad=True) for array in arrays)
    (fg.nn.functional.linear(x, weight, bias) @ other).sum().backward()
    hidden = np.broadcast_to(arrays[3].sum(2)[:, None], (2, 90, 80))
    np.testing.assert_array_equal(x.grad.numpy(), hidden @ arrays[1])
    np.testing.assert_array_equal(weight.grad.numpy(), np.einsum("bio,bik->ok", hidden, arrays[0]))
    np.testing.assert_array_equal(bias.grad.numpy(), hidden.sum((0, 1)))


@pytest.mark.own_process
@pytest.mark.parametrize("cpu", ["haswell", "generic"])
@pytest.mark.thorough
def test_the_tiles_for_narrower_registers(cpu):
    code = """
        import numpy as np
        from tests.kernels import test_matmul
        for dtype in "f4", "f8":
            test_matmul.test_every_size_and_layout(np.random.default_rng(0), 37, 830, 300, dtype)
        print("equal")
    """
    assert run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="") == "equal"
