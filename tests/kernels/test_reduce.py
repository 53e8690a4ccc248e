"""The backend's reduction kernel against exact arithmetic and against the reference."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrad.backend import Hidden
from fastgrad.backend.reduce import reduce
from tests.support import assert_close, assert_equal, get, put

# Together these take every loop: along and across, short and long, one piece and several.
SHAPES = [
    ((1, 1), (1,)),
    ((37, 5), (1,)),
    ((37, 5), (0,)),
    ((9, 1031), (1,)),
    ((19, 2100), (0,)),
    ((300, 600), (0,)),
    ((300, 600), (1,)),
    ((300, 600), (0, 1)),
    ((70_001, 3), (0,)),
    ((3, 17, 40), (1,)),
    ((6, 5, 300), (0, 2)),
    ((4, 9, 3, 20), (0, 2)),
    ((5, 7), ()),
]


def expected(statistic, values, valid, axes, ddof=0):
    hidden = np.ma.array(values.astype(np.longdouble), mask=~valid)
    count = valid.sum(axes)
    total = hidden.filled(0).sum(axes, keepdims=True)
    with np.errstate(all="ignore"):
        mean = total / valid.sum(axes, keepdims=True)
        variance = np.where(valid, (hidden.data - mean) ** 2, 0).sum(axes) / (count - ddof)
        result = {
            "sum": total.reshape(count.shape),
            "mean": mean.reshape(count.shape),
            "sum_squares": (hidden.filled(0) ** 2).sum(axes),
            "var": variance,
            "std": np.sqrt(variance),
        }[statistic]
    return np.where(count > ddof, result, -1).astype(np.float64), count


@pytest.mark.parametrize(("shape", "axes"), SHAPES, ids=str)
@pytest.mark.parametrize("statistic", ["sum", "mean", "var", "std"])
@pytest.mark.parametrize("source", ["mask", "nan"])
def test_every_loop(rng, shape, axes, statistic, source):
    valid = rng.random(shape) < 0.6
    values = np.where(valid, rng.normal(3, size=shape), np.nan).astype(np.float32)
    mask = put(valid) if source == "mask" else Hidden.NAN
    result, counts = reduce(statistic, put(values), mask, axes, fill=-1, count=True)
    want, want_counts = expected(statistic, values, valid, axes)
    assert result.dtype == np.float32
    assert_close(result, want, rtol=1e-7)
    assert_equal(counts, want_counts)


@pytest.mark.parametrize("axes", [(0,), (1,)])
def test_squares_of_everything_have_the_range_of_float64(rng, axes):
    values = (rng.normal(size=(20, 300)) * 1e30).astype(np.float32)
    result = reduce("sum_squares", put(values), Hidden.NOTHING, axes).values
    assert_close(result, (values.astype(np.float64) ** 2).sum(axes), rtol=1e-14)


@given(st.data())
def test_any_axes_and_strides(data):
    shape = data.draw(st.lists(st.integers(0, 11), max_size=4).map(tuple))
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))

    def scattered(make):
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, 1, -1, 2, 0])) for _ in shape]
        sizes = [n * abs(step) if step else 1 for n, step in zip(shape, steps, strict=True)]
        whole = put(make([sizes[axis] for axis in order])).transpose(np.argsort(order).tolist())
        return np.broadcast_to(whole[(*(slice(None, None, s or 1) for s in steps), ...)], shape)

    values = scattered(lambda size: rng.normal(size=size))
    valid = scattered(lambda size: rng.random(size) < 0.7)
    statistic, ddof = data.draw(st.sampled_from([("sum", 0), ("var", 0), ("var", 1)]))
    result, counts = reduce(statistic, values, valid, axes, fill=-1, ddof=ddof, count=True)
    want, want_counts = expected(statistic, get(values), get(valid), axes, ddof)
    assert_close(result, want, rtol=1e-13, atol=1e-14)
    assert_equal(counts, want_counts)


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
