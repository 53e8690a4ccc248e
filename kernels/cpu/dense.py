"""The driver of every reduction of dense slices.

Neighbouring slices form a *tile*, and long slices are cut into *pieces*. A thread claims a chunk:
one piece of each slice of a tile. Its blocks follow memory: along one slice, or across the tile a
few entries deep. Short rows are read across too, transposed. With several pieces, one launch
summarises them, one merges their states, and for a result per entry a third writes it.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..formulas.folds import MOST_FIELDS, Reduction, TracedReduction, traced
from ..interface import Array, Hidden, Repeat, Slices
from .blocks import Across, Along, Block, Operand, Sources, most_reads
from .chunks import claimed
from .control import Local, repeat, span, when
from .jit import compiled, run
from .memory import Pointer, working_type
from .states import Results, States
from .values import WIDTH, Value, smaller, where

_CHUNK = 1 << 17  # The most entries in a chunk, if its slices are not cut.
_TILE = 1040  # The most slices in a tile.
_SHORT = 32  # Rows up to this long are transposed.
_DEPTH = 8  # Rows of a wide tile that are streamed at once.
_AHEAD = 1024  # How many entries ahead memory is prefetched.
_MIN_PIECE = 512  # Shorter pieces would make their states a large share of the traffic.
_ENOUGH_CHUNKS = 128  # Slices are cut no further, which bounds the memory for their states.

_SUMMARIZE, _COMBINE, _FINISH = 1, 2, 4
_AT_ONCE = _SUMMARIZE | _FINISH
_NOTHING = np.empty(0, np.int64)


class _Grid(NamedTuple):
    """How work is cut up. In memory a row for each axis follows: its length, and four strides."""

    kept: Any
    ndim: Any
    length: Any  # Of a slice.
    tile: Any
    tiles: Any
    piece: Any
    pieces: Any
    depth: Any  # The most entries of one slice in a block.
    ahead: Any  # In entries of one slice.
    batch: Any  # Chunks claimed at once, since threads would queue for very small ones.


def reduce_slices(
    reduction: Reduction,
    slices: Slices,
    results: Results,
    out: Array | None = None,
    grads: Array | None = None,
) -> Repeat:
    """Write a result for each entry to `out`, or if that is None, for each slice to `results`."""
    values, mask, kept = slices
    arrays = values, None if isinstance(mask, Hidden) else mask, grads, out
    strides = tuple([None if array is None else array.strides for array in arrays])
    across, grid, table = _plan(values.shape, values.dtype, strides, kept, reduction.cost)
    form = traced(reduction, working_type(values.dtype)), across, mask is Hidden.NAN
    kernel = compiled(_kernel, form, (table, 0, _NOTHING, *arrays, *results))
    chunks, ddof = grid.tiles * grid.pieces, results.ddof
    work = grid.tiles * grid.tile * grid.length * values.itemsize * reduction.cost  # All lanes.
    is_whole = grid.pieces == 1 or reduction.summarize is None

    def again(x: Any, mask: Any, grads: Any, out: Any, flat: Any, counts: Any, fill: Any) -> None:
        counts = _NOTHING if counts is None else counts
        args = table, _AT_ONCE, _NOTHING, x, mask, grads, out, flat, counts, fill, ddof
        workers = min(threads.threads_for(work), chunks)
        if is_whole:
            run(kernel, workers, args)
            return
        rest = np.empty(chunks * MOST_FIELDS * (grid.tile + WIDTH), np.int64), *args[3:]
        run(kernel, workers, (table, _SUMMARIZE, *rest))
        run(kernel, 1, (table, _COMBINE | _FINISH * (out is None), *rest))
        if out is not None:
            run(kernel, workers, (table, _FINISH, *rest))

    def alone(x: Any, mask: Any, grads: Any, out: Any, flat: Any, counts: Any, fill: Any) -> None:
        counts = _NOTHING if counts is None else counts
        kernel(1, (table, _AT_ONCE, _NOTHING, x, mask, grads, out, flat, counts, fill, ddof))

    again(*arrays, *results[:3])
    return alone if is_whole and work < threads.SERIAL_BYTES else again


@functools.lru_cache(maxsize=256)
def _plan(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[Any, ...], kept: int, cost: int
) -> tuple[bool, _Grid, Array]:
    sizes = dtype.itemsize, 1, dtype.itemsize, dtype.itemsize
    steps = [np.array(s or strides[0]) // size for s, size in zip(strides, sizes, strict=True)]
    lead = abs(steps[3] if 0 in strides[0] and strides[3] else steps[0])
    width, length = shape[kept - 1], math.prod(shape[kept:])
    in_columns = width > 1 and (shape[-1] == 1 or lead[kept - 1] < lead[-1])
    # Only blocks that go across can transpose, which an array in another order than the rest needs.
    is_mixed = width >= WIDTH and any(step[kept - 1] == 1 < step[-1] for step in steps)
    across = bool(in_columns or is_mixed or (shape[-1] <= _SHORT and width >= shape[-1]))

    chunk = min(max(math.prod(shape) // 16, _CHUNK // 8), _CHUNK)
    tile = _part_size(width, _TILE if in_columns else min(_TILE, max(chunk // length, 1)))
    tile += -tile % WIDTH if across else 0
    tiles = math.prod(shape[: kept - 1]) * -(-width // tile)
    depth = most_reads(dtype) * (1 if across else WIDTH)
    depth = _DEPTH if in_columns and tile > 4 * WIDTH else depth
    piece = _part_size(length, max(chunk // tile, _MIN_PIECE, length * tiles // _ENOUGH_CHUNKS))
    piece += -piece % depth
    ahead = max(_DEPTH, _AHEAD // tile) if in_columns else _AHEAD
    pieces, batch = -(-length // piece), max(_CHUNK // 8 // (tile * min(piece, length) * cost), 1)
    grid = _Grid(kept, len(shape), length, tile, tiles, piece, pieces, depth, ahead, batch)
    return across, grid, np.concatenate([grid, np.transpose([shape, *steps]).ravel()])


def _part_size(total: int, most: int) -> int:
    """Return the size of the fewest equal parts of `total` that are no larger than `most`."""
    return -(-total // -(-total // most))


class _Chunk:
    """Finds a chunk's blocks in the values, the mask, the gradients and the output."""

    def __init__(
        self, across: bool, nan: bool, table: Pointer, grid: _Grid, arrays: Any, number: Value
    ) -> None:
        self._across, self._nan, self._grid, self._arrays = across, nan, grid, arrays
        self._axes = table + len(grid)
        self.piece = number % grid.pieces
        width, tile = self._axis(grid.kept - 1)[0], number // grid.pieces
        in_a_row = (width + grid.tile - 1) // grid.tile
        column = tile % in_a_row * grid.tile
        self.first_slice = tile // in_a_row * width + column
        self._slices = smaller(width - column, grid.tile)

    def groups(self) -> Iterator[tuple[Value, Value | None]]:
        """Loop over the slices that share blocks: the first, and how many if it is not one."""
        for j in span(0, self._slices, WIDTH if self._across else 1):
            yield j, smaller(self._slices - j, WIDTH) if self._across else None

    def blocks(self) -> Iterator[tuple[Value, Any, Value, Block, Any]]:
        """Loop over blocks: their group, whether they are its first, and where they are written."""
        grid = self._grid
        (_, *gaps), (row, *steps) = self._axis(grid.kept - 1), self._axis(grid.ndim - 1)
        origin = self._locate(0, grid.kept, self.first_slice, [0] * 4)
        begin = self.piece * grid.piece
        end, reached = smaller(begin + grid.piece, grid.length), Local(begin)
        with repeat(lambda: reached.get() < end):
            position = reached.get()
            offsets = self._locate(grid.kept, grid.ndim, position, origin)
            size = smaller(end - position, row - position % row)
            for i, j, count in self._in_memory_order(size):
                values, mask, grads, out = (
                    array and self._operand(array + at + i * step + j * gap, step, gap)
                    for array, at, step, gap in zip(self._arrays, offsets, steps, gaps, strict=True)
                )
                sources = Sources(values, math.nan if self._nan else mask, grads)
                extent = sources, position + i, smaller(size - i, grid.depth)
                block = Along(*extent) if count is None else Across(*extent, count)
                yield j, count, position + i == begin, block, out
            reached.set(position + size)

    def _in_memory_order(self, size: Value) -> Iterator[tuple[Value, Value, Value | None]]:
        depth = self._grid.depth
        if self._across:
            return ((i, j, count) for i in span(0, size, depth) for j, count in self.groups())
        return ((i, j, count) for j, count in self.groups() for i in span(0, size, depth))

    def _operand(self, start: Pointer, step: Value, gap: Value) -> Operand:
        ahead = step * self._grid.ahead
        return Operand(start, *((gap, step) if self._across else (step, step * WIDTH)), ahead)

    def _axis(self, axis: Value) -> list[Value]:
        return [self._axes[axis * 5 + field] for field in range(5)]

    def _locate(self, first: Any, last: Value, index: Value, origin: list[Any]) -> list[Value]:
        """Return where the `index`-th entry of axes `first:last` lies, counting from `origin`."""
        rest, offsets = Local(index), list(map(Local, origin))
        for back in span(0, last - first):
            length, *strides = self._axis(last - 1 - back)
            for offset, stride in zip(offsets, strides, strict=True):
                offset.set(offset.get() + rest.get() % length * stride)
            rest.set(rest.get() // length)
        return [offset.get() for offset in offsets]


def _kernel(
    reduction: TracedReduction,
    across: bool,
    nan: bool,
    ticket: Pointer,
    table: Pointer,
    stages: Value,
    shared: Pointer,
    *args: Any,
) -> None:
    arrays, results = args[:4], Results(*args[4:])
    grid = _Grid(*(table[i] for i in range(len(_Grid._fields))))
    own = Pointer.on_stack(np.int64, MOST_FIELDS * (_TILE + WIDTH))
    room = grid.tile + WIDTH  # The padding keeps a state's fields out of each other's cache sets.

    def states_of(chunk: Value) -> States:
        memory = (shared + chunk * room * MOST_FIELDS).unless(~shared.holds(1), own)
        return States(reduction, WIDTH if across else None, memory, room)

    # Combining takes a whole tile at once, and leaves the result in the states of its first piece.
    stride = where(stages & _COMBINE != 0, grid.pieces, 1)
    for claim in claimed(ticket, grid.tiles * grid.pieces // stride, grid.batch):
        number = claim * stride
        chunk = _Chunk(across, nan, table, grid, arrays, number)
        states = states_of(where(stages == _FINISH, number - chunk.piece, number))
        if reduction.summarize.outputs:
            with when(stages & _SUMMARIZE != 0):
                for j, _, is_first, block, _ in chunk.blocks():
                    states.absorb(j, block, is_first)
            for piece in span(1, stride):
                others = states_of(number + piece)
                for j, _ in chunk.groups():
                    states.merge(j, others.get(j))
        with when(stages & _FINISH != 0):
            if arrays[-1] is None:
                for j, count in chunk.groups():
                    results.write_result(reduction, states.get(j), chunk.first_slice + j, count)
            else:
                for j, count, _, block, out in chunk.blocks():
                    index = chunk.first_slice + j
                    results.write_entries(reduction, states.get(j), block, out, index, count)
