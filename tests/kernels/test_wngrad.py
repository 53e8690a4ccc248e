"""The backend's WNGrad kernels against the reference."""

import numpy as np
import pytest

from fastgrad.backend.choice import kernels_for
from fastgrad.kernels import interface, reference
from tests.support import assert_close, assert_equal, put

DTYPES = [("f2", "f2"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]


def steps(b_dtype="f8", lr_array=False):
    b = np.array([1.5], b_dtype)
    lr = put([-0.3]) if lr_array else -0.3
    return interface.Step(put(b), lr, 0.25), interface.Step(b, -0.3, 0.25)


def assert_same_step(actual, expected):
    # A device may fuse the multiplication into the addition, which moves the last bit.
    eps = np.finfo(expected.dtype).eps
    assert_close(actual, expected, rtol=eps, atol=eps)


@pytest.mark.parametrize("size", [1, 7, 1030, 300_001])
@pytest.mark.parametrize(("dtype", "grad_dtype"), DTYPES)
@pytest.mark.parametrize("name", ["wngrad", "wngrad with update", "paper_wngrad"])
def test_dense(rng, name, dtype, grad_dtype, size):
    param, grad = rng.normal(size=size).astype(dtype), rng.normal(size=size).astype(grad_dtype)
    ours, update = put(param), np.zeros_like(param)
    our_update = put(update)
    our_step, step = steps()
    kernels = kernels_for(ours)
    if name == "paper_wngrad":
        kernels.paper_wngrad(ours, put(grad), our_step)
        reference.paper_wngrad(param, grad, step)
    else:
        recorded = name != "wngrad"
        kernels.wngrad(ours, put(grad), our_step, our_update if recorded else None)
        reference.wngrad(param, grad, step, update if recorded else None)
    assert_same_step(ours, param)
    assert_same_step(our_update, update)
    assert_close(our_step.b, step.b, rtol=1e-13)


@pytest.mark.parametrize(("param_start", "grad_start"), [(1, 0), (0, 3), (2, 2)])
def test_dense_slices_start_anywhere_and_leave_their_neighbours(rng, param_start, grad_start):
    param, grad = rng.normal(size=(2, 110)).astype(np.float32)
    ours = put(param)
    inside, source = slice(param_start, param_start + 101), slice(grad_start, grad_start + 101)
    our_step, step = steps("f4", lr_array=True)
    kernels_for(ours).wngrad(ours[inside], put(grad)[source], our_step, None)
    reference.wngrad(param[inside], grad[source], step, None)
    assert_same_step(ours, param)
    assert_close(our_step.b, step.b, rtol=2e-7)


@pytest.mark.parametrize(("count", "width"), [(1, 1), (40, 3), (60, 64), (9, 1100), (2000, 40)])
@pytest.mark.parametrize(("dtype", "grad_dtype"), DTYPES)
def test_sparse_rows_take_repeated_steps_in_order(rng, dtype, grad_dtype, count, width):
    param = rng.normal(size=(count // 2 + 1, width)).astype(dtype)
    rows = rng.integers(len(param), size=count)
    grad = rng.normal(size=(count, width)).astype(grad_dtype)
    ours = put(param)
    our_step, step = steps()
    kernels_for(ours).sparse_wngrad(ours, put(rows), put(grad), our_step)
    reference.sparse_wngrad(param, rows, grad, step)
    assert_close(ours, param, rtol=0, atol=8 * np.finfo(dtype).eps)
    assert_close(our_step.b, step.b, rtol=1e-13)


def test_float16_rounds_once_to_nearest_even():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    grad = np.concatenate([halves, ties, -np.nextafter(ties, 0), [np.inf, np.nan]], dtype="f4")
    param = put(np.zeros(grad.size, np.float16))
    kernels_for(param).wngrad(param, put(grad), interface.Step(put([1.0]), 1.0, 0.0), None)
    with np.errstate(over="ignore"):
        assert_equal(param, grad.astype(np.float16))
