"""What tests share in order to run unchanged on every backend."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fastgrad.autograd.mode import no_grad
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import library

ROOT = Path(__file__).parent.parent


def _needs_emulation():
    if os.environ.get("FASTGRAD_BACKEND") != "cuda":
        return False
    from tests.cuda.standin import device_answers

    return not device_answers()


EMULATED = _needs_emulation()


def start_backend():
    if EMULATED:
        from tests.cuda.standin import install

        install()


CONVERSIONS = {
    "strided": lambda tensor: tensor.to_dense(),
    "sparse_coo": lambda tensor: tensor.to_sparse(),
    "sparse_csr": lambda tensor: tensor.to_sparse_csr(),
}


def layouts_for(rank):
    return [layout for layout in CONVERSIONS if rank == 2 or layout != "sparse_csr"]


def in_layout(layout, values, valid=None, stored=None, requires_grad=False):
    """Return a leaf in `layout`, or COO if that cannot hold it, masked if `valid` is given.

    A sparse one stores the `stored` entries, by default the valid or else the non-zero ones.
    """
    import fastgrad as fg

    tensors = [fg.tensor(array) for array in (values, valid) if array is not None]
    if layout != "strided":
        stored = (values != 0 if valid is None else valid) if stored is None else stored
        places = CONVERSIONS[layout if np.ndim(values) == 2 else "sparse_coo"](fg.tensor(stored))
        tensors = [tensor.sparse_mask(places) for tensor in tensors]
    return (tensors[0] if valid is None else fg.masked_tensor(*tensors)).requires_grad_(
        requires_grad
    )


def values_and_mask(tensor):
    """Return any tensor as dense host arrays, with zeros where it is hidden."""
    dense = tensor.detach().to_dense()
    if not hasattr(dense, "get_mask"):
        return get(dense), np.ones(dense.shape, bool)
    return get(dense.filled(dense.dtype.type(0))), get(dense.get_mask())


def put(array):
    """Copy a host array to where the backend's kernels run, keeping its memory order."""
    return library().asarray(np.array(array, order="K"))


def get(value):
    """Return a tensor, or an array from either side, as a host array."""
    with no_grad():
        return to_host(value)


def assert_close(actual, expected, rtol=1e-9, atol=1e-12):
    actual, expected = get(actual), get(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def assert_equal(actual, expected):
    actual, expected = get(actual), get(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual, expected)


def gradients_one_by_one(losses, params):
    """Return each parameter's per-sample gradients, from one backward pass for each loss."""
    rows = [np.zeros((len(losses), *param.shape)) for param in params]
    for sample, seed in enumerate(np.eye(len(losses))):
        losses.backward(seed, retain_graph=True)
        for row, param in zip(rows, params, strict=True):
            row[sample] = 0 if param.grad is None else param.gradient()
            param.grad = None
    return rows


def assert_per_sample(grads, losses, params, rtol=1e-9, atol=1e-11):
    """Check all that per-sample gradients offer against one backward pass for each loss."""
    expected = gradients_one_by_one(losses, params)
    flat = np.concatenate([rows.reshape(len(rows), -1) for rows in expected], 1)
    weights = np.cos(np.arange(len(losses)))
    assert_close(grads.norms(), np.linalg.norm(flat, axis=1), rtol, atol)
    assert_close(grads.gram(), flat @ flat.T, rtol, atol)
    each = np.stack([np.linalg.norm(rows.reshape(len(rows), -1), axis=1) for rows in expected], 1)
    assert_close(grads.norms(per_parameter=True), each, rtol, atol)
    results = zip(params, grads.weighted_sum(weights), grads.variance(), expected, strict=True)
    for param, total, variance, rows in results:
        assert_close(grads[param], rows, rtol, atol)
        assert_close(total, np.tensordot(weights, rows, 1), rtol, atol)
        assert_close(variance, rows.var(0), rtol, atol)


def assert_second_derivatives(f, arrays):
    """Check a Hessian-vector product against differences of gradients, and the traced gradient."""
    import fastgrad as fg

    def scalar(args):
        result = f(*args).to_dense()
        result = result.filled(0) if isinstance(result, fg.MaskedTensor) else result
        return np.sin(result + 1).sum()

    rng, step, arrays = np.random.default_rng(1), 1e-6, list(arrays)
    steps = [rng.normal(size=array.shape) for array in arrays]
    above, below = (
        fg.grad(scalar)([x + sign * step * v for x, v in zip(arrays, steps, strict=True)])
        for sign in (1, -1)
    )
    traced = fg.grad(scalar)([fg.tensor(array, requires_grad=True) for array in arrays])
    for actual, expected in zip(traced, fg.grad(scalar)(arrays), strict=True):
        assert_close(actual, expected)
    for product, high, low in zip(fg.hvp(scalar)(arrays, steps), above, below, strict=True):
        assert_close(product, (high - low) / (2 * step), 1e-5, 1e-6)


@contextlib.contextmanager
def raises_by_next_download(error, match):
    """Like `pytest.raises`, for the errors that a device reports late."""
    with pytest.raises(error, match=match):  # noqa: PT012
        yield
        checks.settle()


def start_python(code, cwd=ROOT, **variables):
    """Start `code` in a new interpreter on the default backend, with these variables set."""
    ours = ("FASTGRAD_", "OMP_NUM_THREADS")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env={**inherited, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out.strip()


def run_python(code, cwd=ROOT, **variables):
    return output_of(start_python(code, cwd, **variables))
