"""How a kernel that walks the slices of dense arrays is launched."""

import functools
import math

from ..interface import Array, Hidden, Slices, address
from . import grids, loader
from .plans import LaunchPlan, Pieces, struct

_Strides = tuple[tuple[int, ...] | None, ...]

# These mirror slices.cuh. A `SliceLayout` has nine words, then five for each axis.
_VALUES, _GRADS, _OUT = 0, 2, 3
_LAYOUT_WORDS = 9 + 5 * 64

# A shorter run has too few whole packs to pay for a partial one at each end.
_PACKS_WORTH_ALIGNING = 8


def plan_slices(slices: Slices, grads: Array | None = None, out: Array | None = None) -> LaunchPlan:
    """Plan for the current device. Packs are aligned in `out` if given, else in the values."""
    values, mask, kept = slices
    operands = values, None if isinstance(mask, Hidden) else mask, grads, out
    strides = tuple([None if array is None else array.strides for array in operands])
    aligned = address(values if out is None else out) % grids.PACK_BYTES == 0
    return plan(values.shape, strides, kept, values.itemsize, aligned, loader.multiprocessors())


@functools.lru_cache(maxsize=256)
def plan(
    shape: tuple[int, ...],
    strides: _Strides,
    kept: int,
    itemsize: int,
    aligned: bool,
    multiprocessors: int,
) -> LaunchPlan:
    """Return how to launch on values, a mask, gradients and an output that have these strides."""
    tile, split, aligns_runs = share_out(shape, strides, kept, itemsize, aligned, multiprocessors)
    axes = list(zip(shape, *_steps(shape, strides, itemsize), strict=True))
    *outer_kept, inner_kept = axes[:kept]
    *outer_reduced, inner_reduced = axes[kept:]
    words = [split.groups, split.groups_per_run, split.tiles, split.tiles_per_run]
    words += [split.side, split.lanes, aligns_runs, len(outer_kept), len(axes) - 2]
    for axis in (inner_kept, inner_reduced, *outer_kept[::-1], *outer_reduced[::-1]):
        words += axis
    layout = struct(*words, *[0] * (_LAYOUT_WORDS - len(words)))

    pieces = None
    if split.pieces > 1:
        slices, lanes = math.prod(shape[:kept]), grids.finishing_lanes(split.pieces)
        grid = (grids.ceil_divide(slices * lanes, grids.BLOCK),)
        merging = struct(slices, split.pieces, lanes)
        pieces = Pieces("SlicePieces", grid, merging, slices * split.pieces, split.grid)
    walk = f"SliceWalk<{{entry}}, {str(tile.across).lower()}, {tile.width}, {tile.rows}>"
    return LaunchPlan(walk, split.grid, layout, pieces)


def share_out(
    shape: tuple[int, ...],
    strides: _Strides,
    kept: int,
    itemsize: int,
    aligned: bool,
    multiprocessors: int,
) -> tuple[grids.Tile, grids.Split, bool]:
    """Return the tile, the split, and whether packs start at aligned addresses, not at runs."""
    writes = strides[_OUT] is not None
    steps = _steps(shape, strides, itemsize)[_OUT if writes else _VALUES]
    guide = list(zip(shape, steps, strict=True))
    reads = 1 if strides[_GRADS] is None else 2
    tile = grids.choose_tile(guide[kept - 1], guide[-1], itemsize, reads)

    runs_start_aligned = aligned and all(
        length == 1 or step % tile.width == 0 for length, step in guide[:-1]
    )
    long_and_dense = guide[-1][1] == 1 and shape[-1] >= _PACKS_WORTH_ALIGNING * tile.width
    aligns_runs = long_and_dense and not runs_start_aligned
    lead = tile.width - 1 if aligns_runs else 0
    split = grids.split(shape[:kept], shape[kept:], tile, lead, multiprocessors, rereads=writes)
    return tile, split, aligns_runs


def _steps(shape: tuple[int, ...], strides: _Strides, itemsize: int) -> list[list[int]]:
    return [
        [stride // size for stride in of_operand or (0,) * len(shape)]
        for of_operand, size in zip(strides, (itemsize, 1, itemsize, itemsize), strict=True)
    ]
