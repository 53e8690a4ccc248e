"""Sweeps and rolling medians against the reference, at the sizes where lines are cut up."""

import math
from unittest import mock

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend import Hidden
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.launch.series import Lines, Window
from fastgrad.backend.layout import slicing
from tests.support import assert_close, assert_equal, get, put

pytestmark = pytest.mark.skipif(get_backend() == "numpy", reason="that is the reference")

# Each runs along axis 1: rows that are short, in legs and in pieces, and then columns likewise.
SHAPES = [(1, 1, 1), (11, 5, 1), (17, 531, 1), (3, 8101, 1), (2, 70, 523), (2, 4507, 3)]


def with_gaps(rng, shape):
    x = np.where(rng.random(shape) < 0.3, np.nan, rng.normal(size=shape))
    x[:, shape[1] // 3 : shape[1] // 2] = np.nan
    return x


def agrees(call, x):
    with mock.patch.object(slicing, "SMALL", math.inf):
        expected = call(x)
    assert_close(call(put(x)), expected, 1e-10, 1e-11)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("op", "window", "center"),
    [("std", 7, False), ("max", 1, False), ("max", 300, True), ("median", 12, True)],
)
def test_rolling(rng, shape, op, window, center):
    options = {"axis": 1, "center": center, "min_count": min(2, window)}
    agrees(lambda x: fg.masked.rolling(x, window, op, **options), with_gaps(rng, shape))


@pytest.mark.parametrize(("op", "window"), [("var", 600), ("sum", 66_000), ("sum", 10**30)])
def test_long_windows(rng, op, window):
    agrees(lambda x: fg.masked.rolling(x, window, op, min_count=1), with_gaps(rng, (1, 70_001)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_running_in_both_directions(rng, shape):
    x = with_gaps(rng, shape)
    agrees(lambda x: fg.masked.ewm(x, 0.4, "std", axis=1), x)
    agrees(lambda x: fg.masked.fill_gaps(x, "backward", axis=1, limit=700), x)


@pytest.mark.parametrize("shape", SHAPES[2:4], ids=str)
@pytest.mark.parametrize("op", ["max", "median"])
def test_the_sources_of_a_result_hold_it_even_among_ties(rng, shape, op):
    x = with_gaps(rng, shape).round(1)
    lines, window = Lines(put(x), 1, Hidden.NAN), Window(5, 3)
    own = np.arange(shape[1])[:, None]
    held = [np.take_along_axis(x, own + get(a), 1) for a in lines.sources(op, put(x), window, 1)]
    assert_equal(lines.rolling(op, put(x), window, 1, np.nan), np.mean(held, 0))


@pytest.mark.skipif(get_backend() != "cpu", reason="only the CPU's kernels have threads")
@pytest.mark.parametrize("axis", [0, 1])
def test_threads_change_no_bit(rng, axis):
    x, before, results = with_gaps(rng, (300, 700)), fg.get_num_threads(), []
    try:
        for threads in (1, 3):
            fg.set_num_threads(threads)
            rolled = [
                fg.masked.rolling(x, 9, op, axis=axis, min_count=2) for op in ("std", "median")
            ]
            results.append(np.stack([*rolled, fg.masked.ewm(x, 0.1, "std", axis=axis)]))
    finally:
        fg.set_num_threads(before)
    assert_equal(*results)
