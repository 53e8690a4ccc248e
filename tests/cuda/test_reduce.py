"""What is particular to reductions on CUDA: alignment, accuracy and repeatability."""

import math
from fractions import Fraction

import numpy as np
import pytest

from fastgrad.backend import Hidden
from fastgrad.backend.launch.reduce import reduce
from fastgrad.kernels import cuda
from tests.kernels.test_reduce import check
from tests.support import assert_close, assert_equal, get, put

from .launches import on_cuda

pytestmark = on_cuda


def masked_normal(rng, shape, dtype=np.float32):
    valid = rng.random(shape) < 0.5
    return put(np.where(valid, rng.normal(3, size=shape), np.nan).astype(dtype)), put(valid)


@pytest.mark.parametrize("statistic", ["sum", "var"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 600_000), (1,)), ((200, 260), (0,)), ((1000, 300), (0,))], ids=str
)
def test_many_blocks_and_many_pieces(rng, statistic, shape, axes):
    check(statistic, *masked_normal(rng, shape), axes, rtol=1e-7)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "f8"])
def test_values_and_mask_may_each_start_anywhere(rng, dtype, axis):
    values = put(rng.integers(-9, 9, 8 * 144 + 16).astype(dtype))
    valid = put(rng.random(values.size) < 0.5)
    for start, mask_start in [(0, 0), (1, 1), (3, 0), (0, 2), (15, 7)]:
        for width in (4, 12, 137, 144):
            data = values[start : start + 8 * width].reshape(8, width)
            mask = valid[mask_start : mask_start + 8 * width].reshape(8, width)
            check("sum", data, mask, (axis,), rtol=0)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", cuda.loader.C_TYPES)
def test_every_dtype_is_read_with_its_sign_and_width(rng, dtype, axis):
    bits = rng.integers(0, 2 if dtype == "b1" else 256, (20, 48 * int(dtype[1])), np.uint8)
    values = bits.view(dtype) if dtype[0] != "f" else rng.normal(size=(20, 48)).astype(dtype)
    valid = rng.random(values.shape) < 0.5
    result = reduce("sum_squares", put(values), put(valid), (axis,)).values
    assert_close(result, (values.astype(float) ** 2).sum(axis, where=valid), rtol=1e-14)


def test_any_byte_but_zero_is_true():
    mask = put(np.arange(256, dtype=np.uint8)).view(bool)
    assert_equal(reduce("sum", put(np.ones(256, np.float32)), mask, (0,)).values, 255)


def test_many_axes_that_cannot_be_merged(rng):
    values, valid = masked_normal(rng, (3, 2) * 4)
    check("var", values[::-1], valid, (0, 2, 4, 6), rtol=1e-7)
    check("var", values, valid[:, ::-1], (1, 3, 5, 7), rtol=1e-7)


@pytest.mark.parametrize("place", [0, 7, 40_000])
def test_an_outlier_costs_the_variance_no_digits(rng, place):
    values = rng.normal(size=40_001)
    values[place] = 1e6
    mean = Fraction(math.fsum(values)) / len(values)
    variance = math.fsum(float((Fraction(x) - mean) ** 2) for x in values) / len(values)
    assert_close(reduce("var", put(values), Hidden.NOTHING, (0,)).values, variance, 4e-15, 0)


@pytest.mark.parametrize("size", [2, 5000])
def test_a_variance_that_overflows_is_infinite(size):
    values = put(np.resize([1e200, -1e200], size))
    assert_equal(reduce("var", values, Hidden.NOTHING, (0,)).values, np.inf)


@pytest.mark.parametrize("statistic", ["sum", "var"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 60_000), 1), ((30_000, 4), 0)])
def test_results_repeat_bit_for_bit(rng, statistic, shape, axis):
    # The terms cancel, so even a compensated sum shows the order in which they were added.
    half = rng.normal(size=shape) * 10.0 ** rng.integers(-20, 20, shape)
    values = put(np.concatenate([half, -rng.permuted(half, axis=axis)], axis))
    results = set()
    for launches_between in range(4):
        results.add(get(reduce(statistic, values, Hidden.NAN, (axis,)).values).tobytes())
        for _ in range(launches_between):  # The emulator reverses its blocks at every launch.
            reduce(statistic, values[:2, :2], Hidden.NAN, (axis,))
    assert len(results) == 1
