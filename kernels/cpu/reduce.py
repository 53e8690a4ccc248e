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
from .intrinsics import (
    TILE,
    claim,
    get_state,
    new_tile,
    prefetch,
    readable,
    select,
    set_state,
    store,
    use_widest_vectors,
)
from .jit import inline, kernel
from .reducers import INTEGER_SUM, REDUCERS, Block, Reducer

_CHUNK = 1 << 17  # Entries in a chunk.
_BLOCK = 256  # Entries summed between exact merges: no lane runs longer than in a pairwise sum.
_AHEAD = 1024  # How many entries early memory is asked for.
_DEPTH = 8  # Entries of each slice that one visit across a tile takes.
_MIN_PIECE = 256  # Shorter pieces would make the partial states a large share of the traffic.
_NO_COUNTS = np.empty(0, np.int64)

Visit: TypeAlias = Callable[[Any, Block, int], int]
"""Merges the next entries of each slice of a tile into its state, and returns how many it took."""


class _Plan(NamedTuple):
    axes: Array  # A row for each axis: length, stride of the values, stride of the mask.
    across: bool
    contiguous: bool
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
    source = (memory, mask_memory, start, mask_start)
    grid = (plan.axes, kept, plan.length, plan.tile, plan.piece, plan.pieces, plan.chunks)
    target = (out, _NO_COUNTS if counts is None else counts, fill, float(ddof), flag)

    sweep = _sweep_kernel(reducer, plan.across, plan.contiguous)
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
    contiguous = bool((axes[kept - 1 if across else -1, 1:] == 1).all())

    widest = TILE if across else min(TILE, max(_CHUNK // length, 1))
    tile = _share(width, widest)
    piece = _share(length, max(_CHUNK // tile, _MIN_PIECE))
    piece += -piece % _DEPTH
    pieces = -(-length // piece)
    tiles = math.prod(shape[: kept - 1]) * -(-width // tile)
    return _Plan(axes, across, contiguous, length, tile, piece, pieces, tiles * pieces)


def _share(total: int, most: int) -> int:
    """Return the size of the fewest equal parts of `total` that are no larger than `most`."""
    return -(-total // -(-total // most))


@inline
def _locate(
    axes: Array, first: int, last: int, index: int, origin: tuple[int, int]
) -> tuple[int, int]:
    """Return where the `index`-th entry of axes `first:last` lies in the values and the mask."""
    at, mask_at = origin
    for axis in range(last - 1, first - 1, -1):
        index, position = divmod(index, axes[axis, 0]) if axis > first else (0, index)
        at += position * axes[axis, 1]
        mask_at += position * axes[axis, 2]
    return at, mask_at


@inline
def _moved(block: Block, times: int, step: int, mask_step: int) -> Block:
    values, mask, at, mask_at, own_step, own_mask_step = block
    return values, mask, at + times * step, mask_at + times * mask_step, own_step, own_mask_step


@inline
def _prefetch_ahead(block: Block, size: int) -> None:
    """The hardware's prefetcher stops at each page, and rests while a block is being reread."""
    values, mask, at, mask_at, step, mask_step = block
    for i in range(0, size, 64 // values.itemsize):
        prefetch(values, at + (_AHEAD + i) * step)
    for i in range(0, size, 64):
        prefetch(mask, mask_at + (_AHEAD + i) * mask_step)


def _along(reducer: Reducer) -> Visit:
    name, empty, summarise, merge, _ = reducer

    def visit(tile: Any, start: Block, size: int) -> int:
        states, columns, gap, mask_gap = tile
        for j in range(columns):
            state = get_state(states, j, empty)
            for i in range(0, size, _BLOCK):
                block = _moved(_moved(start, j, gap, mask_gap), i, start[4], start[5])
                _prefetch_ahead(block, min(_BLOCK, size - i))
                state = merge(state, summarise(block, min(_BLOCK, size - i), empty[0]))
            set_state(states, j, state)
        return size

    return inline(visit, name)


def _across(reducer: Reducer) -> Visit:
    name, empty, summarise, merge, _ = reducer

    def visit(tile: Any, start: Block, size: int) -> int:
        use_widest_vectors()
        states, columns, gap, mask_gap = tile
        # With a constant depth the summary unrolls, and the loop over the tile vectorises.
        if size >= _DEPTH:
            for j in range(columns):
                state = summarise(_moved(start, j, gap, mask_gap), _DEPTH, empty[0])
                set_state(states, j, merge(get_state(states, j, empty), state))
            return _DEPTH
        for j in range(columns):
            state = summarise(_moved(start, j, gap, mask_gap), 1, empty[0])
            set_state(states, j, merge(get_state(states, j, empty), state))
        return 1

    return inline(visit, name)


@functools.cache
def _sweep_kernel(reducer: Reducer, across: bool, contiguous: bool) -> Callable[..., None]:
    name, empty, _, _, finish = reducer
    visit = _across(reducer) if across else _along(reducer)

    def sweep(ticket: Array, source: Any, grid: Any, partial: Array, target: Any) -> None:
        use_widest_vectors()
        values, mask, start, mask_start = source
        axes, kept, length, tile_size, piece, pieces, chunks = grid
        out, counts, fill, ddof, flag = target
        width, gap, mask_gap = axes[kept - 1, 0], axes[kept - 1, 1], axes[kept - 1, 2]
        run, step, mask_step = axes[-1, 0], axes[-1, 1], axes[-1, 2]
        if contiguous and across:  # Known at compile time, these let the inner loop vectorise.
            gap = mask_gap = 1
        elif contiguous:
            step = mask_step = 1
        states = new_tile(empty)

        chunk = claim(ticket)
        while chunk < chunks:
            row, column = divmod(chunk // pieces, -(-width // tile_size))
            first = row * width + column * tile_size
            columns = min(tile_size, width - column * tile_size)
            origin = _locate(axes, 0, kept, first, (start, mask_start))
            for j in range(columns):
                set_state(states, j, empty)

            position = chunk % pieces * piece
            end = min(position + piece, length)
            while position < end:
                at, mask_at = _locate(axes, kept, len(axes), position, origin)
                block = (values, mask, at, mask_at, step, mask_step)
                size = min(end - position, run - position % run)
                position += visit((states, columns, gap, mask_gap), block, size)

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

    return kernel(sweep, f"{name}_{across}_{contiguous}")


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
