"""Masked reductions."""

import functools
from typing import NamedTuple

import cupy
import numpy as np

from ..interface import Array, Hidden, Slices, Statistic
from . import grids, loader

_REDUCERS: dict[Statistic, tuple[str, bool]] = {
    "sum": ("Sum", False),
    "mean": ("Sum", True),
    "var": ("Moments", False),
    "std": ("Moments", True),
    "sum_squares": ("Squares", False),
}
"""Each statistic's struct in reducers.cuh, and the variant for its `finish`."""

# These mirror reduce.cu. A `Layout` is nothing but int64s: nine, then three for each axis.
_STATE_BYTES = 64
_LAYOUT = np.dtype([("words", np.int64, 9 + 3 * 64)])
_OUTPUT = np.dtype(
    [
        ("results", np.uintp),
        ("counts", np.uintp),
        ("fill", np.int64),
        ("ddof", np.float64),
        ("is_float32", np.int32),
        ("variant", np.int32),
    ]
)

# A shorter run has too few whole packs to pay for a partial one at each end.
_PACKS_WORTH_ALIGNING = 8


class Plan(NamedTuple):
    tile: grids.Tile
    split: grids.Split
    layout: Array


def reduce(
    statistic: Statistic,
    slices: Slices,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    values, mask, kept = slices
    reducer, variant = ("IntegerSum", False) if out.dtype == np.int64 else _REDUCERS[statistic]
    addresses = out.data.ptr, 0 if counts is None else counts.data.ptr
    fill_bits = fill.view(f"i{out.itemsize}")
    output = np.array([(*addresses, fill_bits, ddof, out.itemsize == 4, variant)], _OUTPUT)
    with values.device:
        tile, split, layout = plan(
            values.shape,
            values.strides,
            (0,) * values.ndim if isinstance(mask, Hidden) else mask.strides,
            kept,
            values.itemsize,
            values.data.ptr % grids.PACK_BYTES == 0,
            loader.multiprocessors(),
        )
        partials = None
        if split.pieces > 1:
            partials = cupy.empty(out.size * split.pieces * _STATE_BYTES, np.uint8).data
        shape = f"{str(tile.across).lower()}, {tile.width}, {tile.rows}"
        name = f"reduce<{loader.c_type(values)}, {reducer}, {shape}>"
        inputs = values.data, None if isinstance(mask, Hidden) else mask.data, mask is Hidden.NAN
        loader.launch("reduce.cu", name, split.grid, *inputs, layout, output, partials)
        if partials is not None:
            lanes = grids.finishing_lanes(split.pieces)
            grid = (grids.ceil_divide(out.size * lanes, grids.BLOCK),)
            sizes = np.int64(out.size), np.int32(split.pieces), np.int32(lanes)
            loader.launch("reduce.cu", f"finish<{reducer}>", grid, partials, *sizes, output)


@functools.lru_cache(maxsize=256)
def plan(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    mask_strides: tuple[int, ...],
    kept: int,
    itemsize: int,
    starts_aligned: bool,
    multiprocessors: int,
) -> Plan:
    """Return how to launch on an array that is laid out like this."""
    steps = [stride // itemsize for stride in strides]
    axes = list(zip(shape, steps, mask_strides, strict=True))
    *outer_kept, inner_kept = axes[:kept]
    *outer_reduced, inner_reduced = axes[kept:]
    tile = grids.choose_tile(inner_kept[:2], inner_reduced[:2], itemsize)

    runs_start_aligned = starts_aligned and all(
        length == 1 or step % tile.width == 0 for length, step, _ in axes[:-1]
    )
    long_and_dense = steps[-1] == 1 and shape[-1] >= _PACKS_WORTH_ALIGNING * tile.width
    aligns_runs = long_and_dense and not runs_start_aligned
    lead = tile.width - 1 if aligns_runs else 0
    split = grids.split(shape[:kept], shape[kept:], tile, lead, multiprocessors)

    words = [split.groups, split.groups_per_run, split.tiles, split.tiles_per_run]
    words += [split.side, split.lanes, aligns_runs, len(outer_kept), len(axes) - 2]
    for axis in (inner_kept, inner_reduced, *outer_kept[::-1], *outer_reduced[::-1]):
        words += axis
    layout = np.zeros(1, _LAYOUT)
    layout["words"][0, : len(words)] = words
    return Plan(tile, split, layout)
