"""Launch shapes for problems that are too big to emulate."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrad.kernels import cuda

from .emulator.arguments import MAX_GRID

MULTIPROCESSORS = 132


def plan_float32(shape, steps, writes=False):
    """Share out a reduction of the last axis, with a mask that is laid out like the values."""
    strides = tuple(4 * step for step in steps)
    operands = strides, steps, None, strides if writes else None
    return cuda.slices.share_out(shape, operands, 1, 4, True, MULTIPROCESSORS)


@pytest.mark.parametrize("writes", [False, True])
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
def test_big_reductions_fill_the_device(shape, steps, across, writes):
    tile, split, *_ = plan_float32(shape, steps, writes)
    blocks = math.prod(split.grid)
    assert tile.across == across
    # Two blocks of the widest kernel fit on a multiprocessor.
    assert blocks >= 0.9 * 2 * MULTIPROCESSORS
    assert split.groups * split.lanes * split.pieces >= 0.9 * blocks * cuda.grids.BLOCK  # Few idle.
    assert split.lanes * split.pieces <= split.tiles


@pytest.mark.parametrize("entries", [2**25, 16_384 * 64, 256 * 512 * 784])
def test_big_sweeps_reach_every_multiprocessor(entries):
    assert cuda.grids.flat_blocks(entries // 4, MULTIPROCESSORS) >= MULTIPROCESSORS


@pytest.mark.parametrize("length", [64, 1000, 4096, 8192])
def test_rows_that_are_read_twice_stay_in_the_cache(length):
    split = plan_float32((10**5, length), (length, 1), writes=True)[1]
    resident_rows = MULTIPROCESSORS * 2 * cuda.grids.BLOCK // split.lanes
    assert split.pieces == 1
    assert resident_rows * length * 5 < 25e6  # Half of an H100's.


@given(st.integers(0, 34), st.integers(0, 40), st.integers(0, 3), st.booleans(), st.booleans())
def test_any_reduction_gets_a_grid_that_can_be_launched(
    slice_bits, entry_bits, odd, across, writes
):
    slices, entries = 2**slice_bits + odd, 2 ** min(entry_bits, 40 - slice_bits) + odd
    split = plan_float32((slices, entries), (1, slices) if across else (entries, 1), writes)[1]
    assert all(1 <= size <= limit for size, limit in zip(split.grid, MAX_GRID, strict=False))
    assert cuda.grids.BLOCK % (split.side * split.lanes) == 0
    assert split.pieces == 1 or slices * split.pieces < 2**20  # Scratch memory stays small.


@pytest.mark.parametrize(
    ("groups", "entries", "columns"),
    [(1, 10**7, 1), (200_000, 10**7, 1), (10**6, 2 * 10**6, 1), (10, 10**5, 300)],
    ids=str,
)
def test_groups_fill_the_device_however_the_entries_fall(groups, entries, columns):
    chunk, teams, mergers = cuda.grids.split_groups(groups, entries, columns, 8)
    assert teams.long_blocks * teams.copies >= 0.9 * MULTIPROCESSORS  # If one group has them all.
    assert chunk / teams.lanes <= 64 * 8  # The most entries that a thread reads in a short group.
    assert entries / chunk / mergers.long_lanes < 100  # The most states that a thread merges.


@given(st.integers(1, 2**26), st.integers(1, 2**33), st.integers(1, 2**10), st.sampled_from([4, 8]))
def test_any_grouping_gets_a_grid_that_can_be_launched(groups, entries, columns, at_once):
    chunk, *both = cuda.grids.split_groups(groups, entries, min(columns, 2**36 // entries), at_once)
    assert chunk.bit_count() == 1
    assert 1 <= both[0].grid[0] <= MAX_GRID[0]
    for teams in both:
        assert cuda.grids.BLOCK % (teams.side * teams.lanes) == 0
        assert cuda.grids.BLOCK % (teams.side * teams.long_lanes) == 0
