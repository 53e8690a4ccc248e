"""Launch shapes for problems that are too big to emulate."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrad.kernels import cuda

from .emulator.arguments import MAX_GRID
from .launches import reduce_launcher

MULTIPROCESSORS = 132


def plan_float32(shape, steps):
    """The plan for reducing the last axis, with a mask that is laid out like the values."""
    strides = tuple(4 * step for step in steps)
    return reduce_launcher.plan(shape, strides, steps, 1, 4, True, MULTIPROCESSORS)


@pytest.mark.parametrize(
    ("shape", "steps", "across"),
    [
        pytest.param((1, 10**8), (10**8, 1), False, id="one long sum"),
        pytest.param((10**6, 8), (8, 1), False, id="a million rows of 8"),
        pytest.param((8, 10**6), (1, 8), True, id="down 8 columns"),
        pytest.param((4000, 4100), (4100, 1), False, id="rows of 4000 x 4100"),
        pytest.param((4100, 4000), (1, 4100), True, id="columns of 4000 x 4100"),
        pytest.param((4000, 4099), (4099, 1), False, id="rows of an odd width"),
        pytest.param((4096, 4096), (4096, 1), False, id="rows of 4096 x 4096"),
    ],
)
def test_big_reductions_fill_the_device(shape, steps, across):
    tile, split, _ = plan_float32(shape, steps)
    blocks = math.prod(split.grid)
    assert tile.across == across
    # Two blocks of the widest kernel fit on a multiprocessor.
    assert blocks >= 0.9 * 2 * MULTIPROCESSORS
    assert split.groups * split.lanes * split.pieces >= 0.9 * blocks * cuda.grids.BLOCK  # Few idle.
    assert split.lanes * split.pieces <= split.tiles


@pytest.mark.parametrize("entries", [2**25, 16_384 * 64, 256 * 512 * 784])
def test_big_sweeps_reach_every_multiprocessor(entries):
    assert cuda.grids.flat_blocks(entries // 4, MULTIPROCESSORS) >= MULTIPROCESSORS


@given(st.integers(0, 34), st.integers(0, 40), st.integers(0, 3), st.booleans())
def test_any_reduction_gets_a_grid_that_can_be_launched(slice_bits, entry_bits, odd, across):
    slices, entries = 2**slice_bits + odd, 2 ** min(entry_bits, 40 - slice_bits) + odd
    _, split, _ = plan_float32((slices, entries), (1, slices) if across else (entries, 1))
    assert all(1 <= size <= limit for size, limit in zip(split.grid, MAX_GRID, strict=False))
    assert cuda.grids.BLOCK % (split.side * split.lanes) == 0
    assert split.pieces == 1 or slices * split.pieces < 2**20  # Scratch memory stays small.
