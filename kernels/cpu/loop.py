"""A function of each entry of arrays with any strides, with several results, some of them summed.

All axes but the last count as rows. Threads claim *tiles* of a few rows and columns, and run along
each row in lanes. A sum that spans several tiles leaves a *piece* for each, and a second launch
adds those pairwise.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..expression import Expr, Function, ancestors, interned, interpret, invariants
from ..formulas.elementary import FORMULAS
from ..interface import Array, Kind, nest_of
from .chunks import claimed
from .control import Local, either, repeat, span
from .jit import compiled, launch, run, scratch
from .memory import Pointer, first_lanes
from .render import emit
from .tiles import copy_strided
from .values import (
    WIDTH,
    Number,
    Value,
    current,
    fold_lanes,
    larger,
    shuffle,
    smaller,
    splat,
    where,
)

_CHUNK = 1 << 13  # Entries that a thread claims at once.
_GATHERED = 256  # The widest tile with a strided array, whose lines must stay cached for a row.
_COLUMN_SUMS = 2048  # How many a tile keeps, in the L1 cache.
_LEAST_ROWS = 32  # In a tile with column sums, or the pieces would be much of the traffic.
_MOST_TERMS = 64  # Added one after another, if no wider type absorbs their rounding.
_SERIES = 24  # What an elementary function costs, in instructions.
_GATHER = 32  # And what it costs to gather or scatter 16 entries.
_NO_PIECES = np.empty(0, np.uint8)


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    function: Function
    ndim: int
    kinds: tuple[Kind, ...]
    is_long: bool  # Whether rows are long, and have a series to compute.

    @property
    def lanes(self) -> int:
        """Each step of a series waits for the last, so it takes several to keep a core busy."""
        if self.is_long and current.has_avx512:
            return 4 * WIDTH
        return 2 * WIDTH if self.is_long and np.float64 not in _series(self.function) else WIDTH

    @property
    def widest(self) -> int:
        """The most columns in a tile."""
        if Kind.STRIDED in self.kinds:
            return _GATHERED
        count = self.kinds.count(Kind.COLUMN_SUM)
        return max(_COLUMN_SUMS // _GATHERED // count, 1) * _GATHERED if count else _CHUNK


class _Grid(NamedTuple):
    """How work is cut up. In memory the shape follows, and each array's steps and first piece."""

    rows: Any
    columns: Any
    down: Any  # How many tiles there are.
    across: Any
    height: Any  # Of a tile.
    width: Any
    batch: Any  # Tiles that are claimed at once.


class _Plan(NamedTuple):
    kernel: Any
    table: Array
    work: int  # For `threads_for`.
    chunks: int
    room: int  # Words for all the pieces.
    merges: list[tuple[int, Array]]  # For each sum in pieces, its array's number and its layout.


def fused_loop(function: Function, inputs: Sequence[Array], outs: Sequence[Array]) -> None:
    arrays = *inputs, *outs
    plan = _plan(function, outs[0].shape, *[array.strides for array in arrays])
    workers = min(threads.threads_for(plan.work), plan.chunks) if plan.chunks > 1 else 1
    pieces = scratch(8 * plan.room) if plan.room else _NO_PIECES
    run(plan.kernel, workers, (plan.table, pieces, *arrays))
    for number, layout in plan.merges:
        launch(_add_pieces, (), 1, pieces, layout, arrays[number])


@functools.lru_cache(maxsize=1024)
def _plan(function: Function, shape: tuple[int, ...], *strides: tuple[int, ...]) -> _Plan:
    nest, nodes = nest_of(function, shape, strides), (*function.inputs, *function.outputs)
    streams = [x for x, kind in zip(nodes, nest.kinds, strict=True) if kind in _STREAMS]
    cost = sum(_SERIES if node.op in FORMULAS else 1 for node in ancestors(function.outputs))
    if _is_better_down(nest.shape, cost, len(streams)):
        turned = zip(nodes, nest.steps, strict=True)
        strides = tuple((b * x.dtype.itemsize, a * x.dtype.itemsize) for x, (a, b) in turned)
        nest = nest_of(function, nest.shape[::-1], strides)
    is_long = bool(_series(function)) and nest.shape[-1] >= _GATHERED
    form = _Form(interned(function), len(nest.shape), nest.kinds, is_long)
    grid = _grid(form, math.prod(nest.shape[:-1]), nest.shape[-1])

    room, table, merges = 0, [*grid, *nest.shape], []
    for k, kind in enumerate(nest.kinds):
        table += *nest.steps[k], room
        count, length = kind.pieces(*grid[:4])
        if count > 1:
            axes = np.transpose(nest.axes_of(k))[::-1]
            merges.append((k, np.array([room, count, length, *axes.flat], np.int64)))
            room += count * length
    words, samples = np.array(table, np.int64), (np.empty(0, node.dtype) for node in nodes)
    kernel = compiled(_loop, (form,), (words, _NO_PIECES, *samples))
    work = grid.rows * max(grid.columns, WIDTH) * (sum(x.dtype.itemsize for x in streams) + cost)
    chunks = -(-grid.down * grid.across // grid.batch)
    return _Plan(kernel, words, work // 4, chunks, room, merges)


def _series(function: Function) -> list[np.dtype[Any]]:
    """Return the dtype of each elementary function."""
    return [node.dtype for node in ancestors(function.outputs) if node.op in FORMULAS]


def _is_better_down(shape: tuple[int, ...], cost: int, streams: int) -> bool:
    """Return whether to fill the lanes down short rows, though that gathers entries one by one."""
    if len(shape) > 2 or shape[0] < WIDTH:
        return False
    return shape[1] * (cost + _GATHER * streams) < WIDTH * cost


def _grid(form: _Form, rows: int, columns: int) -> _Grid:
    arrays = zip((*form.function.inputs, *form.function.outputs), form.kinds, strict=True)
    is_delicate = any(kind in _SUMS and node.dtype == np.float64 for node, kind in arrays)
    widest = min(form.widest, _MOST_TERMS * WIDTH) if is_delicate else form.widest
    width = -(-columns // (-(-columns // widest) * WIDTH)) * WIDTH
    height = max(_CHUNK // width, _LEAST_ROWS if Kind.COLUMN_SUM in form.kinds else 1)
    height = min(height, rows, _MOST_TERMS if is_delicate else rows)
    batch = max(_CHUNK // (height * width), 1)
    return _Grid(rows, columns, -(-rows // height), -(-columns // width), height, width, batch)


class _Tile(NamedTuple):
    number: Value
    band: Value  # Its place from the top, among the tiles.
    strip: Value  # And from the left.
    left: Value
    width: Value


class _Operand:
    """An input or an out. `row` is where the current row of the tile starts in it."""

    def __init__(self, node: Expr, kind: Kind, array: Pointer, steps: list[Value]) -> None:
        self.node, self.kind, self.array, self.steps = node, kind, array, steps
        self.row = array
        self._copy = Pointer.on_stack(array.dtype, _GATHERED) if kind is Kind.STRIDED else None

    def start_tile(self, tile: _Tile) -> None:
        pass

    def start_row(self, tile: _Tile) -> None:
        pass

    def store(self, at: Value, value: Value, count: Value | None) -> None:
        ((self._copy or self.row) + at).store(value, count)

    def end_row(self, tile: _Tile, row: Value) -> None:
        pass

    def end_tile(self, tile: _Tile) -> None:
        pass


class _Input(_Operand):
    def start_row(self, tile: _Tile) -> None:
        if self._copy:
            copy_strided(self._copy, 1, self.row, self.steps[-1], tile.width)

    def load(self, at: Number, lanes: int | None, count: Value | None = None) -> Value:
        return ((self._copy or self.row) + at).load(lanes, count).to(self.node.dtype)


class _Out(_Operand):
    def end_row(self, tile: _Tile, row: Value) -> None:
        if self._copy:
            copy_strided(self.row, self.steps[-1], self._copy, 1, tile.width)


class _Sum(_Operand):
    """An out that is summed. If there is only one piece, that goes straight to the array."""

    def __init__(self, form: _Form, grid: _Grid, pieces: Pointer, *operand: Any) -> None:
        super().__init__(*operand)
        self._widest, self._pieces = form.widest, pieces.view(_wide(self.node.dtype))
        count, self._length = self.kind.pieces(*grid[:4])
        self._is_whole, self._zeros = count == 1, splat(self._pieces.dtype.type(0))

    def _deliver(self, lanes: Value, out: Pointer, piece: Value, index: Number) -> None:
        total = fold_lanes(operator.add, lanes)
        with either(self._is_whole) as (whole, part):
            with whole:
                out[0] = total.to(out.dtype)
            with part:
                self._pieces[piece * self._length + index] = total


class _RowSum(_Sum):
    def start_row(self, tile: _Tile) -> None:
        self._lanes = Local(self._zeros)

    def store(self, at: Value, value: Value, count: Value | None) -> None:
        if count is not None:
            value = where(first_lanes(count), value, value.dtype.type(0))
        self._lanes.set(self._lanes.get() + value.to(self._zeros.dtype))

    def end_row(self, tile: _Tile, row: Value) -> None:
        self._deliver(self._lanes.get(), self.row, tile.strip, row)


class _Total(_RowSum):
    def start_tile(self, tile: _Tile) -> None:
        self._rows = Local(self._zeros)

    def end_row(self, tile: _Tile, row: Value) -> None:
        self._rows.set(self._rows.get() + self._lanes.get())

    def end_tile(self, tile: _Tile) -> None:
        self._deliver(self._rows.get(), self.array, tile.number, 0)


class _ColumnSum(_Sum):
    def start_tile(self, tile: _Tile) -> None:
        self._sums = Pointer.on_stack(self._pieces.dtype, self._widest)
        for at in span(0, tile.width, WIDTH):
            (self._sums + at).store(self._zeros)

    def store(self, at: Value, value: Value, count: Value | None) -> None:
        place = self._sums + at  # The sums beyond the tile's width are never read.
        place.store(place.load() + value.to(place.dtype))

    def end_tile(self, tile: _Tile) -> None:
        with either(self._is_whole) as (whole, part):
            with whole:
                for j in span(0, tile.width):
                    total = self._sums[j].to(self.array.dtype)
                    self.array[(tile.left + j) * self.steps[-1]] = total
            with part:
                piece = self._pieces + tile.band * self._length + tile.left
                for at in span(0, tile.width, WIDTH):
                    (piece + at).store((self._sums + at).load(), tile.width - at)


_STREAMS = Kind.CONTIGUOUS, Kind.STRIDED
_SUMS = {Kind.TOTAL: _Total, Kind.ROW_SUM: _RowSum, Kind.COLUMN_SUM: _ColumnSum}


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype.kind == "f" else np.int64)


def _loop(form: _Form, ticket: Pointer, table: Pointer, pieces: Pointer, *arrays: Pointer) -> None:
    function, words = form.function, (table[i] for i in itertools.count())
    grid = _Grid(*itertools.islice(words, len(_Grid._fields)))
    shape = list(itertools.islice(words, form.ndim))
    inputs: list[_Input] = []
    outs: list[_Operand] = []
    for node, kind, array in zip(
        (*function.inputs, *function.outputs), form.kinds, arrays, strict=True
    ):
        *steps, first = itertools.islice(words, form.ndim + 1)
        if len(inputs) < len(function.inputs):
            inputs.append(_Input(node, kind, array, steps))
        elif kind in _SUMS:
            outs.append(_SUMS[kind](form, grid, pieces + 8 * first, node, kind, array, steps))
        else:
            outs.append(_Out(node, kind, array, steps))

    def hoist(known: dict[Expr, Value], kind: Kind) -> dict[Expr, Value]:
        """Read the inputs of this kind, and compute all that needs no others."""
        known = known | {x.node: x.load(0, None) for x in inputs if x.kind is kind}
        steady = invariants(function.outputs, set(function.inputs) - set(known), known)
        return known | dict(zip(steady, interpret(steady, known, emit), strict=True))

    everywhere = hoist({}, Kind.SCALAR)
    for number in claimed(ticket, grid.down * grid.across, grid.batch):
        band, strip = number // grid.across, number % grid.across
        left, top = strip * grid.width, band * grid.height
        tile = _Tile(number, band, strip, left, smaller(grid.columns - left, grid.width))
        for out in outs:
            out.start_tile(tile)
        for row, indices in _rows(shape[:-1], top, smaller(top + grid.height, grid.rows)):
            for x in (*inputs, *outs):
                x.row = x.array + sum(map(operator.mul, (*indices, left), x.steps))
                x.start_row(tile)
            _run_row(form, hoist(everywhere, Kind.BROADCAST), inputs, outs, tile.width)
            for out in outs:
                out.end_row(tile, row)
        for out in outs:
            out.end_tile(tile)


def _rows(shape: list[Value], top: Value, end: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Loop over some rows: the number of each, and its index on every axis."""
    if len(shape) == 1:
        yield from ((row, [row]) for row in span(top, end))
        return
    length = shape[-1]
    for plane, indices in _rows(shape[:-1], top // length, (end + length - 1) // length):
        first = plane * length
        for index in span(larger(top - first, 0), smaller(end - first, length)):
            yield first + index, [*indices, index]


def _run_row(
    form: _Form,
    known: dict[Expr, Value],
    inputs: list[_Input],
    outs: list[_Operand],
    width: Value,
) -> None:
    """Only loads and stores have a second form for the row's end, which keeps compiling quick."""
    streams, lanes = [x for x in inputs if x.kind in _STREAMS], form.lanes
    for at in span(0, width, lanes):
        loaded = {x.node: Local(splat(x.node.dtype.type(0), lanes)) for x in streams}
        for count in _whole_and_part(width - at, lanes):
            for x in streams:
                loaded[x.node].set(x.load(at, lanes, count))
        entries = {node: value.get() for node, value in loaded.items()}
        results = [splat(x, lanes) for x in interpret(form.function.outputs, known | entries, emit)]
        for count in _whole_and_part(width - at, lanes):
            for out, result in zip(outs, results, strict=True):
                for i in range(0, lanes, WIDTH):
                    part = shuffle(result, result, range(i, i + WIDTH))
                    out.store(at + i, part, None if count is None else count - i)


def _whole_and_part(count: Value, lanes: int) -> Iterator[Value | None]:
    with either(count >= lanes, likely=True) as (whole, part):
        with whole:
            yield None
        with part:
            yield count


def _add_pieces(ticket: Pointer, room: Pointer, layout: Pointer, out: Pointer) -> None:
    """`layout` has the pieces' start, number and length, and then the out's axes, last first."""
    pieces, left, length = room.view(_wide(out.dtype)) + layout[0], Local(layout[1]), layout[2]
    with repeat(lambda: left.get() > 1):
        size = (left.get() >> 1) * length
        left.set(left.get() + 1 >> 1)
        others = pieces + left.get() * length
        for at in span(0, size, WIDTH):
            terms = [(start + at).load(WIDTH, size - at) for start in (pieces, others)]
            (pieces + at).store(terms[0] + terms[1], size - at)
    width, step = layout[3], layout[4]
    for row in span(0, length // width):
        rest, offset = Local(row), Local(0)
        for axis in span(5, layout.size(), 2):
            offset.set(offset.get() + rest.get() % layout[axis] * layout[axis + 1])
            rest.set(rest.get() // layout[axis])
        for j in span(0, width):
            out[offset.get() + j * step] = pieces[row * width + j].to(out.dtype)
