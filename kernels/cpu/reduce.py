"""The driver of dense reductions.

A chunk of work is a tile of neighbouring slices times a piece of their length. Its inner loop
follows memory: *along* one slice, or *across* the tile a few entries deep.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple
from numpy.lib.stride_tricks import as_strided

from .. import threads
from ..interface import Array, Hidden, Slices, Statistic
from .blocks import TILE, Block, get_state, new_tile, set_state
from .intrinsics import claim, per_line, readable, store
from .jit import inline, kernel
from .lanes import WIDTH, select, spread
from .reducers import INTEGER_SUM, REDUCERS, Reducer

_CHUNK = 1 << 17  # Entries in a chunk.
_DEPTH = 8  # Entries of each slice that one sweep across a tile takes.
_LONGEST = 64  # Reads in a block, which must still be in the L1 cache for a second pass.
_AHEAD = 128  # How many reads early a sweep along a slice asks for memory.
_MIN_PIECE = 256  # Shorter pieces would make the partial states a large share of the traffic.
_NO_COUNTS = np.empty(0, np.int64)


Pair: TypeAlias = tuple[int, int]
"""A position or a step in the values, and the same in the mask."""


class _Plan(NamedTuple):
    axes: Array  # A row for each axis: length, stride of the values, stride of the mask.
    across: bool
    lane_stride: Pair | None  # None compiles to vector loads, and anything else to gathers.
    length: int
    tile: int
    piece: int
    pieces: int
    chunks: int


def reduce(
    statistic: Statistic,
    slices: Slices,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    values, mask, kept = slices
    reducer, flag = (INTEGER_SUM, False) if out.dtype == np.int64 else REDUCERS[statistic]
    memory, start = _memory(values)
    if isinstance(mask, Hidden):
        mask_strides = None
        mask_memory, mask_start = np.nan if mask is Hidden.NAN else None, 0
    else:
        mask_strides = mask.strides
        mask_memory, mask_start = _memory(mask)
    plan = _plan(values.shape, values.strides, values.itemsize, mask_strides, kept)

    partial = np.empty(
        (plan.pieces, out.size * (plan.pieces > 1), len(reducer.empty)), type(reducer.empty[0])
    )
    source = (memory, mask_memory, plan.lane_stride)
    grid = (
        plan.axes,
        kept,
        (start, mask_start),
        plan.length,
        plan.tile,
        plan.piece,
        plan.pieces,
        plan.chunks,
    )
    target = (out, _NO_COUNTS if counts is None else counts, fill, float(ddof), flag)

    sweep = _sweep_kernel(reducer, plan.across)
    workers = min(threads.threads_for(values.nbytes), plan.chunks)
    threads.run(sweep, workers, source, grid, partial, target)
    if plan.pieces > 1:
        _combine_kernel(reducer)(partial, target)


def _memory(array: Array) -> tuple[Array, int]:
    """Return the stretch of memory that `array` spans, and where its first element lies in it."""
    for dense in (array, array.T):
        if dense.flags.c_contiguous:
            return readable(dense.reshape(-1)), 0
    reach = [(n - 1) * s // array.itemsize for n, s in zip(array.shape, array.strides, strict=True)]
    lowest = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in reach)]
    span = as_strided(lowest, (1 + sum(map(abs, reach)),), (array.itemsize,))
    return readable(span), -sum(step for step in reach if step < 0)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    mask_strides: tuple[int, ...] | None,
    kept: int,
) -> _Plan:
    steps = [stride // itemsize for stride in strides]
    axes = np.array([shape, steps, mask_strides or steps], np.int64).T.copy()
    width, length = shape[kept - 1], math.prod(shape[kept:])
    across = width > 1 and (shape[-1] == 1 or abs(steps[kept - 1]) < abs(steps[-1]))
    _, *inner = axes[kept - 1 if across else -1].tolist()
    lane_stride = None if inner == [1, 1] else (inner[0], inner[1])

    widest = TILE if across else min(TILE, max(_CHUNK // length, 1))
    tile = _share(width, widest)
    tile += -tile % WIDTH if across else 0
    piece = _share(length, max(_CHUNK // tile, _MIN_PIECE))
    piece += -piece % _DEPTH
    pieces = -(-length // piece)
    tiles = math.prod(shape[: kept - 1]) * -(-width // tile)
    return _Plan(axes, across, lane_stride, length, tile, piece, pieces, tiles * pieces)


def _share(total: int, most: int) -> int:
    """Return the size of the fewest equal parts of `total` that are no larger than `most`."""
    return -(-total // -(-total // most))


@inline
def _locate(axes: Array, first: int, last: int, index: int, at: Pair) -> Pair:
    """Return where the `index`-th entry of axes `first:last` lies, counting from `at`."""
    for axis in range(last - 1, first - 1, -1):
        index, position = divmod(index, axes[axis, 0])
        at = _moved(at, position, (axes[axis, 1], axes[axis, 2]))
    return at


@inline
def _moved(at: Pair, times: int, step: Pair) -> Pair:
    return at[0] + times * step[0], at[1] + times * step[1]


@inline
def _known(stride: Pair | None) -> Pair:
    return (1, 1) if stride is None else stride


def _along(reducer: Reducer) -> Callable[..., None]:
    name, empty, summarise, merge, _ = reducer

    def visit(
        source: Any, states: Any, at: Pair, columns: int, gap: Pair, size: int, step: Pair
    ) -> None:
        values, mask, stride = source
        # Float64 has no wider type to absorb rounding, so no lane may run longer than NumPy's do.
        most = 16 if per_line(values) == 8 else _LONGEST
        leap = _moved((0, 0), WIDTH, _known(stride))
        ahead = _moved((0, 0), _AHEAD, leap)
        for j in range(columns):
            state, start, left = get_state(states, j, empty), _moved(at, j, gap), size
            while left > 0:
                reads = min(max(left // WIDTH, 1), most)
                block = Block(values, mask, start, leap, stride, reads, left, ahead)
                state = merge(state, summarise(block, empty[0]))
                start, left = _moved(start, reads, leap), left - reads * WIDTH
            set_state(states, j, state)

    return inline(visit, name)


def _across(reducer: Reducer) -> Callable[..., None]:
    name, empty, summarise, merge, _ = reducer

    def visit(
        source: Any, states: Any, at: Pair, columns: int, gap: Pair, size: int, step: Pair
    ) -> None:
        values, mask, stride = source
        ahead = _moved((0, 0), max(_DEPTH, _AHEAD * WIDTH // columns), step)
        for i in range(0, size, _DEPTH):
            for j in range(0, columns, WIDTH):
                start, reads = _moved(_moved(at, j, _known(stride)), i, step), min(_DEPTH, size - i)
                block = Block(values, mask, start, step, stride, reads, columns - j, ahead)
                state = summarise(block, spread(empty[0]))
                set_state(states, j, merge(get_state(states, j, state), state))

    return inline(visit, name)


@functools.cache
def _sweep_kernel(reducer: Reducer, across: bool) -> Callable[..., None]:
    name, empty, _, _, finish = reducer
    visit = _across(reducer) if across else _along(reducer)

    def sweep(ticket: Array, source: Any, grid: Any, partial: Array, target: Any) -> None:
        axes, kept, start, length, tile_size, piece, pieces, chunks = grid
        out, counts, fill, ddof, flag = target
        width, gap = axes[kept - 1, 0], (axes[kept - 1, 1], axes[kept - 1, 2])
        run, step = axes[-1, 0], (axes[-1, 1], axes[-1, 2])
        states = new_tile(empty)

        chunk = claim(ticket)
        while chunk < chunks:
            row, column = divmod(chunk // pieces, -(-width // tile_size))
            first = row * width + column * tile_size
            columns = min(tile_size, width - column * tile_size)
            origin = _locate(axes, 0, kept, first, start)
            for j in range(min(columns + WIDTH, TILE)):
                set_state(states, j, empty)

            position = chunk % pieces * piece
            end = min(position + piece, length)
            while position < end:
                at = _locate(axes, kept, len(axes), position, origin)
                size = min(end - position, run - position % run)
                visit(source, states, at, columns, gap, size, step)
                position += size

            if pieces > 1:
                for j in range(columns):
                    for field in range(len(empty)):
                        value = get_state(states, j, empty)[field]
                        partial[chunk % pieces, first + j, field] = value
            else:
                for j in range(columns):
                    state = get_state(states, j, empty)
                    store(out, first + j, select(state[0] > ddof, finish(state, ddof, flag), fill))
                for j in range(min(columns, len(counts))):
                    store(counts, first + j, get_state(states, j, empty)[0])
            chunk = claim(ticket)

    return kernel(sweep, f"{name}_{across}")


@functools.cache
def _combine_kernel(reducer: Reducer) -> Callable[..., None]:
    name, empty, _, merge, finish = reducer
    fields = len(empty)

    def combine(partial: Array, target: Any) -> None:
        out, counts, fill, ddof, flag = target
        for j in range(len(out)):
            state = empty
            for part in range(len(partial)):
                state = merge(state, to_fixed_tuple(partial[part, j], fields))
            store(out, j, select(state[0] > ddof, finish(state, ddof, flag), fill))
            if len(counts):
                store(counts, j, state[0])

    return kernel(combine, name)
