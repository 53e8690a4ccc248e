"""Softmax and its gradient against their formulas on each compacted slice."""

import numpy as np
import pytest
from hypothesis import given

from fastgrad.backend import Hidden
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.launch.softmax import softmax, softmax_gradient
from tests.kernels.slices import LOOPS, SHAPES, as_rows, layouts, map_slices, sample, special_rows
from tests.support import assert_close, assert_equal, get, put


def check(values, mask, axes, log, tolerance):
    """Check the result and a gradient, to within `tolerance` of the terms that they are made of."""
    host = get(values)
    valid = (host == host) | (mask is Hidden.NOTHING) if isinstance(mask, Hidden) else get(mask)

    def forward(_, x):
        terms = np.exp(x - x.max())
        return x - x.max() - np.log(terms.sum()) if log else terms / terms.sum()

    result = softmax(values, mask, axes, log=log, fill=-7)
    want = map_slices(forward, axes, valid, host, fill=-7.0)
    assert result.dtype == host.dtype
    floor = tolerance if log else np.finfo(host.dtype).smallest_subnormal
    assert_close(as_rows(result, axes), want, tolerance, floor)

    def backward(_, y, g):
        return g - np.exp(y) * g.sum() if log else y * (g - (g * y).sum())

    grad = np.where(valid, np.random.default_rng(1).normal(size=host.shape), np.nan)
    grad, mask = grad.astype(host.dtype), put(valid) if mask is Hidden.NAN else mask
    found = softmax_gradient(result, mask, axes, put(grad), log=log)
    want = map_slices(backward, axes, valid, result, grad)
    scale = 3 if log else np.nanmax(get(result), initial=0)
    assert found.dtype == host.dtype
    assert_close(as_rows(found, axes), want, tolerance, tolerance * scale)
    assert not get(found)[~valid].any()


@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=str)
@pytest.mark.parametrize("log", [False, True])
def test_every_loop(rng, shape, axes, log):
    values, valid = sample(rng, "softmax", shape, np.float32)
    check(put(values), put(valid), axes, log, 2e-6)


@pytest.mark.parametrize(("shape", "axes"), LOOPS, ids=str)
@pytest.mark.parametrize(("dtype", "mask"), [(np.float16, Hidden.NAN), (float, Hidden.NOTHING)])
def test_without_a_mask(rng, shape, axes, dtype, mask):
    values, valid = sample(rng, "softmax", shape, dtype)
    values = values if mask is Hidden.NAN else np.where(valid, values, -5)
    check(put(values), mask, axes, False, 1e-3 if dtype == np.float16 else 1e-14)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("log", [False, True])
def test_special_values(rng, axis, log):
    values, valid = special_rows(rng, axis, [np.nan, np.inf, -np.inf, 0, -0.0, 2, 1e300, -1e300])
    check(put(values), put(valid), (axis,), log, 1e-14)


@pytest.mark.parametrize(("shape", "axis"), [((2, 140_000), 1), ((70_001, 2), 0)], ids=str)
def test_a_long_slice_that_keeps_rising_after_minus_infinity(shape, axis):
    values = np.linspace(-20, 20, np.prod(shape)).reshape(shape)
    (values if axis else values.T)[:, :5000] = -np.inf
    check(put(values), put(np.ones(shape, bool)), (axis,), False, 1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exponential_is_within_a_few_ulp_down_to_underflow(rng, dtype):
    # The gradient of log_softmax is g - exp(y) * sum(g), which this g makes exp(y).
    lowest = np.log(np.finfo(dtype).smallest_subnormal) - 3
    y = np.r_[0, rng.uniform(lowest, 0, 20_000), -np.logspace(-30, 30, 500), 0, -np.inf, np.nan]
    y, g = y.astype(dtype), np.zeros(len(y), dtype)
    g[0] = -1
    found = get(softmax_gradient(put(y), put(np.ones(len(y), bool)), (0,), put(g), log=True))
    want = np.exp(y.astype(np.longdouble))
    if dtype == np.float32 and get_backend() == "cuda":  # CuPy's kernels flush subnormals to zero.
        want[(want < np.finfo(dtype).tiny) & (found == 0)] = 0
    assert (abs(found - want) <= 3 * np.spacing(want.astype(dtype)))[1:-1].all()
    assert_equal(found[-3:], [1, 0, np.nan])


def test_integers_become_float64():
    result = softmax(put([[5, 5, 9, 5, 5]]), put([[True, True, False, True, True]]), (1,))
    assert result.dtype == np.float64
    assert_close(result, [[0.25, 0.25, 0, 0.25, 0.25]], 1e-15, 0)


@given(layouts())
def test_any_axes_and_strides(layout):
    axes, scattered = layout
    values = scattered(lambda rng, size: rng.normal(size=size))
    check(values, scattered(lambda rng, size: rng.random(size) < 0.7), axes, False, 1e-14)
