"""The gradients of reductions against their formulas on each compacted slice."""

import numpy as np
import pytest
from hypothesis import given

from fastgrad.backend import Hidden
from fastgrad.backend.launch.reduce import reduce_gradient
from tests.kernels.slices import LOOPS, SHAPES, as_rows, layouts, map_slices, sample, special_rows
from tests.support import assert_close, get, put


def _shared(g, x, extreme):
    hits = np.isnan(x) | (x == extreme)
    return np.where(hits, g / hits.sum(), 0)


def _others(x):
    if len(x) > 100:  # Long slices here have no zeros.
        return x.prod() / x
    return np.where(np.eye(len(x), dtype=bool), 1, x).prod(1)


def _softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


FORMULAS = {
    "var": lambda g, x, n: g * 2 * (x - x.mean()) / n if np.isfinite(x).all() else np.nan,
    "std": lambda g, x, n: g * (x - x.mean()) / np.sqrt(x.var() * len(x) * n) if np.ptp(x) else 0,
    "norm": lambda g, x, n: g * x / np.linalg.norm(x) if x.any() else 0,
    "prod": lambda g, x, n: g * _others(x),
    "logsumexp": lambda g, x, n: np.where(x == -np.inf, 0, g * _softmax(x)),
    "max": lambda g, x, n: _shared(g, x, x.max()),
    "min": lambda g, x, n: _shared(g, x, x.min()),
}


def check(statistic, values, mask, axes, rtol, atol, ddof=0, grad=None):
    host = get(values)
    valid = (host == host) | (mask is Hidden.NOTHING) if isinstance(mask, Hidden) else get(mask)
    kept = [n for axis, n in enumerate(host.shape) if axis not in axes]
    grad = np.random.default_rng(1).normal(size=kept) if grad is None else np.full(kept, grad)
    result = reduce_gradient(statistic, values, mask, axes, put(grad), ddof)

    def formula(i, x):
        return FORMULAS[statistic](grad.flat[i], x, len(x) - ddof) if len(x) > ddof else 0

    assert (result.dtype, result.shape) == (host.dtype, host.shape)
    assert_close(as_rows(result, axes), map_slices(formula, axes, valid, host), rtol, atol)
    assert not get(result)[~valid].any()


@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=str)
@pytest.mark.parametrize("statistic", FORMULAS)
def test_every_loop(rng, shape, axes, statistic):
    values, valid = sample(rng, statistic, shape, np.float32)
    check(statistic, put(values), put(valid), axes, rtol=2e-6, atol=1e-11)


@pytest.mark.parametrize(("shape", "axes"), LOOPS, ids=str)
@pytest.mark.parametrize(
    ("statistic", "dtype", "mask"),
    [("std", np.float16, Hidden.NAN), ("max", np.float32, Hidden.NOTHING)],
)
def test_without_a_mask(rng, shape, axes, statistic, dtype, mask):
    values, valid = sample(rng, statistic, shape, dtype)
    values = values if mask is Hidden.NAN else np.where(valid, values, -5)
    check(statistic, put(values), mask, axes, rtol=np.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("statistic", FORMULAS)
def test_special_values(rng, statistic, axis):
    values, valid = special_rows(rng, axis)
    check(statistic, put(values), put(valid), (axis,), rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("statistic", "ddof"), [("var", 2), ("std", 1), ("norm", 0), ("max", 0)])
def test_exact_zeros_survive_a_gradient_of_nan(rng, statistic, ddof, axis):
    values, valid = special_rows(rng, axis, [0.0, 2.0, -1.0])
    check(statistic, put(values), put(valid), (axis,), 0, 0, ddof, grad=np.nan)


@pytest.mark.parametrize(("shape", "axis"), [((2, 140_000), 1), ((70_001, 2), 0)], ids=str)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_ties_far_apart_in_a_long_slice(shape, axis, special):
    values, valid = np.zeros(shape), np.ones(shape, bool)
    rows, flags = (values, valid) if axis else (values.T, valid.T)
    rows[0, 40_000::9000], rows[1], flags[:, :3000] = special, special, False
    check("max", put(values), put(valid), (axis,), rtol=1e-15, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_variance_far_from_zero(rng, axis):
    near = rng.integers(-999, 999, (80, 80)) / 64
    valid = put(np.ones(near.shape, bool))
    result = reduce_gradient("var", put(near + 2.0**40), valid, (axis,), put(np.full(80, 40.0)))
    assert_close(result, near - near.mean(axis, keepdims=True), rtol=0, atol=1e-13)


@given(layouts())
def test_any_axes_and_strides(layout):
    axes, scattered = layout
    values = scattered(lambda rng, size: rng.normal(size=size))
    valid = scattered(lambda rng, size: rng.random(size) < 0.7)
    check("var", values, valid, axes, rtol=1e-12, atol=1e-14, ddof=1)
