"""The backend's reduction kernel against NumPy on each compacted slice, and exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from scipy.special import logsumexp

from fastgrad.backend import Hidden
from fastgrad.backend.launch.reduce import reduce
from tests.kernels.slices import LOOPS, SHAPES, as_rows, layouts, sample, special_rows
from tests.support import assert_close, assert_equal, get, put

FORMULAS = {
    "sum": np.sum,
    "mean": np.mean,
    "var": np.var,
    "std": np.std,
    "sum_squares": lambda x: np.sum(x * x),
    "norm": np.linalg.norm,
    "prod": np.prod,
    "logsumexp": logsumexp,
    "max": np.max,
    "min": np.min,
    "argmax": np.argmax,
    "argmin": np.argmin,
    "all": np.all,
    "any": np.any,
}
EXACT = ("sum", "prod", "max", "min", "argmax", "argmin", "all", "any")  # For integers.


@np.errstate(all="ignore")
def check(statistic, values, mask, axes, rtol, atol=0, ddof=0):
    """Compare with NumPy, and return the result. Empty slices are filled with 1."""
    result, counts = reduce(statistic, values, mask, axes, fill=1, ddof=ddof, count=True)
    values = get(values)
    valid = (values == values) | (mask is Hidden.NOTHING) if isinstance(mask, Hidden) else get(mask)
    exact = values.dtype.kind != "f" and statistic in EXACT
    rows = as_rows(values if exact else values.astype(np.float64), axes)
    want = np.ones(len(rows), result.dtype)
    for i, (row, keep) in enumerate(zip(rows, as_rows(valid, axes), strict=True)):
        if keep.sum() > ddof:
            found = FORMULAS[statistic](row[keep], **({"ddof": ddof} if ddof else {}))
            want[i] = np.flatnonzero(keep)[found] if statistic.startswith("arg") else found
    assert_equal(counts, valid.sum(axes))
    if result.dtype.kind == "f":
        assert_close(result, want.reshape(counts.shape), rtol, atol)
    else:
        assert_equal(result, want.reshape(counts.shape))
    return result


@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=str)
@pytest.mark.parametrize("statistic", FORMULAS)
def test_every_loop(rng, shape, axes, statistic):
    values, valid = sample(rng, statistic, shape, np.float32)
    check(statistic, put(values), put(valid), axes, rtol=3e-7, atol=1e-7)


@pytest.mark.parametrize(("shape", "axes"), LOOPS, ids=str)
@pytest.mark.parametrize(
    ("statistic", "dtype", "mask"),
    [
        ("mean", np.float32, Hidden.NAN),
        ("argmin", np.float16, Hidden.NAN),
        ("logsumexp", np.float16, Hidden.NAN),
        ("max", np.float32, Hidden.NOTHING),
    ],
)
def test_without_a_mask(rng, shape, axes, statistic, dtype, mask):
    values, valid = sample(rng, statistic, shape, dtype)
    values = values if mask is Hidden.NAN else np.where(valid, values, -5)
    result = check(statistic, put(values), mask, axes, rtol=2 * np.finfo(dtype).eps, atol=1e-7)
    assert result.dtype == (np.int64 if statistic == "argmin" else dtype)


@pytest.mark.parametrize(("shape", "axes"), LOOPS, ids=str)
@pytest.mark.parametrize("along", [0, 1])
def test_a_broadcast_mask(rng, shape, axes, along):
    valid = put(rng.random((shape[0], 1) if along else shape[1]) < 0.6)
    check("sum", put(rng.normal(size=shape)), np.broadcast_to(valid, shape), axes, 1e-13, 1e-14)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("statistic", FORMULAS)
def test_special_values(rng, statistic, axis):
    values, valid = special_rows(rng, axis)
    check(statistic, put(values), put(valid), (axis,), rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize(("shape", "axis"), [((2, 140_000), 1), ((70_001, 2), 0)], ids=str)
@pytest.mark.parametrize("statistic", ["argmax", "argmin", "max", "logsumexp"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_special_values_far_apart_in_a_long_slice(shape, axis, statistic, special):
    values, valid = np.zeros(shape), np.ones(shape, bool)
    rows, flags = (values, valid) if axis else (values.T, valid.T)
    rows[0, 40_000::9000], rows[1], rows[1, -1], flags[:, :3000] = special, special, 2, False
    check(statistic, put(values), put(valid), (axis,), rtol=1e-14)


@pytest.mark.parametrize(
    ("statistic", "dtype", "axis"),
    [
        *[(statistic, np.int64, 1) for statistic in ("sum", "prod", "max", "argmin", "var")],
        *[(statistic, np.uint64, 0) for statistic in ("max", "min", "argmax", "norm")],
        *[(statistic, bool, 1) for statistic in ("all", "any", "argmax", "min")],
        ("prod", np.int8, 0),
        ("min", np.int16, 1),
        ("logsumexp", np.uint8, 1),
        ("max", np.uint32, 1),
    ],
)
@pytest.mark.thorough
def test_integers_at_their_limits(rng, statistic, dtype, axis):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    choices = np.array([low, low + 1, 0, 1, high - 1, high], dtype)
    values, valid = special_rows(rng, axis, choices)
    check(statistic, put(values), put(valid), (axis,), rtol=1e-14, atol=1e6 * (statistic == "var"))


@pytest.mark.parametrize("axes", [(0,), (1,)])
def test_squares_of_everything_have_the_range_of_float64(rng, axes):
    values = (rng.normal(size=(20, 300)) * 1e30).astype(np.float32)
    result = reduce("sum_squares", put(values), Hidden.NOTHING, axes).values
    assert_close(result, (values.astype(np.float64) ** 2).sum(axes), rtol=1e-14)


@pytest.mark.parametrize(("statistic", "ddof"), [("var", 1), ("argmax", 0)])
@given(layouts())
def test_any_axes_and_strides(statistic, ddof, layout):
    axes, scattered = layout
    values = scattered(lambda rng, size: rng.normal(size=size).round(1))
    valid = scattered(lambda rng, size: rng.random(size) < 0.7)
    check(statistic, values, valid, axes, rtol=1e-13, atol=1e-14, ddof=ddof)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("statistic", ["var", "argmax"])
@pytest.mark.parametrize("shape", [(37, 150), (19, 9000)], ids=str)
def test_a_mask_in_another_memory_order(rng, shape, statistic, axis):
    values, valid = sample(rng, statistic, shape, np.float32)
    check(statistic, put(values), put(np.asfortranarray(valid)), (axis,), rtol=3e-7, atol=1e-7)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("statistic", ["sum", "var"])
def test_hidden_values_change_nothing_and_valid_ones_propagate(rng, axis, statistic):
    values, valid = rng.normal(size=(70, 70)), rng.random((70, 70)) < 0.5
    clean = get(reduce(statistic, put(values), put(valid), (axis,)).values)
    for poison in (np.nan, np.inf, -1e308):
        dirty = np.where(valid, values, poison)
        assert_equal(reduce(statistic, put(dirty), put(valid), (axis,)).values, clean)
    values[3, 3], values[5, 5], valid[3, 3], valid[5, 5] = np.nan, np.inf, True, True
    clean[3], clean[5] = np.nan, np.inf if statistic == "sum" else np.nan
    assert_equal(reduce(statistic, put(values), put(valid), (axis,)).values, clean)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_million_copies_of_a_tenth(dtype, axis):
    values = put(np.full((10**6, 2) if axis == 0 else (2, 10**6), 0.1, dtype))
    mean = reduce("mean", values, Hidden.NAN, (axis,)).values
    assert_close(mean, np.full(2, 0.1, dtype), rtol=3e-16, atol=0)
    assert_equal(reduce("std", values, Hidden.NAN, (axis,)).values, [0, 0])


@pytest.mark.parametrize("axis", [0, 1])
def test_float64_is_accurate_far_from_zero(rng, axis):
    column = 1e12 + rng.normal(size=5000)
    values = put(np.stack([column, column], 1 - axis))
    exact = list(map(Fraction, column))
    mean = sum(exact) / len(exact)
    variance = float(sum((x - mean) ** 2 for x in exact) / len(exact))
    assert_close(reduce("var", values, Hidden.NAN, (axis,)).values, [variance] * 2, 1e-15, 0)
    assert_close(reduce("sum", values, Hidden.NAN, (axis,)).values, [math.fsum(column)] * 2, 3e-16)


def test_every_float16_is_read_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    result = reduce("sum_squares", put(values), Hidden.NOTHING, ()).values
    with np.errstate(invalid="ignore"):
        assert_equal(result, values.astype(np.float64) ** 2)


def test_float16_accumulates_wide():
    result = reduce("mean", put(np.full(5000, 1000, np.float16)), Hidden.NAN, (0,)).values
    assert result.dtype == np.float16
    assert_equal(result, 1000)


@pytest.mark.parametrize(
    ("dtype", "values", "total"),
    [
        (bool, [True, True, True], 2),
        (np.int8, [-128, 5, -128], -256),
        (np.int32, [2 * 10**9, 5, 2 * 10**9], 4 * 10**9),
        (np.int64, [2**62, 5, 1], 2**62 + 1),
        (np.uint64, [2**63, 5, 2**62 + 1], 2**63 + 2**62 + 1),
    ],
)
def test_integer_sums_are_exact(dtype, values, total):
    values, valid = np.array(values, dtype), put([True, False, True])
    result = reduce("sum", put(values), valid, (0,)).values
    assert (result.dtype, get(result).item()) == (values.sum().dtype, total)
    assert_close(reduce("mean", put(values), valid, (0,)).values, total / 2)
