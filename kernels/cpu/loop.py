"""A function of each entry of arrays with any strides, with several results, some of them summed.

All axes but the last count as rows. Threads claim *tiles* of a few rows and columns, and run along
each row in lanes. A sum that spans several tiles leaves a *piece* for each, and a second launch
adds those pairwise.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..expression import Expr, Function, ancestors, interned, interpret, invariants
from ..formulas.elementary import FORMULAS
from ..interface import Array, Sum, nest_of
from .control import Local, either, repeat, span, when
from .jit import compiled, launch, run
from .memory import Pointer, first_lanes
from .render import emit
from .runs import claimed
from .tiles import copy_strided
from .values import WIDTH, Number, Value, as_value, fold_lanes, smaller, splat, where

_CHUNK = 1 << 13  # Entries that a thread claims at once.
_GATHERED = (
    256  # The widest tile with a strided array, whose cache lines must last to the next row.
)
_COLUMN_SUMS = 2048  # How many a tile keeps, in the L1 cache.
_LEAST_ROWS = 32  # In a tile with column sums, or the pieces would be much of the traffic.
_MOST_TERMS = 64  # Added one after another, if no wider type absorbs their rounding.
_NO_PIECES = np.empty(0, np.int64)

# How an array lies along a row. A scalar is the same in every row too.
_SCALAR, _BROADCAST, _CONTIGUOUS, _STRIDED = "scalar", "broadcast", "contiguous", "strided"


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    function: Function
    ndim: int
    kinds: tuple[str, ...]  # For each input, and then each out.
    sums: tuple[Sum | None, ...]

    @property
    def widest(self) -> int:
        """The most columns in a tile."""
        if _STRIDED in self.kinds:
            return _GATHERED
        count = self.sums.count(Sum.COLUMN)
        return max(_COLUMN_SUMS // (count * WIDTH) * WIDTH, _GATHERED) if count else _CHUNK


class _Grid(NamedTuple):
    """How work is cut up. In memory the shape follows, and each array's steps and first piece."""

    rows: Any
    height: Any  # Of a tile.
    width: Any
    down: Any  # How many tiles there are.
    across: Any
    batch: Any  # Tiles that are claimed at once.

    def pieces(self, kind: Sum, columns: Any) -> tuple[Any, Any]:
        """Return how many pieces a sum has, and the length of each."""
        if kind is Sum.TOTAL:
            return self.down * self.across, 1
        return (self.across, self.rows) if kind is Sum.ROW else (self.down, columns)


class _Plan(NamedTuple):
    kernel: Any
    table: Array
    work: int  # For `threads_for`.
    chunks: int
    room: int  # Words for all the pieces.
    merges: list[tuple[int, int, Array]]  # For each sum in pieces: its out, and `_merge`'s numbers.


def fused_loop(function: Function, inputs: Sequence[Array], outs: Sequence[Array]) -> None:
    arrays = *inputs, *outs
    plan = _plan(function, outs[0].shape, *[array.strides for array in arrays])
    workers = min(threads.threads_for(plan.work), plan.chunks) if plan.chunks > 1 else 1
    pieces = np.empty(plan.room, np.int64) if plan.room else _NO_PIECES
    run(plan.kernel, workers, (plan.table, pieces, *arrays))
    for number, first, layout in plan.merges:
        launch(_merge, (), 1, pieces, first, layout, outs[number])


@functools.lru_cache(maxsize=1024)
def _plan(function: Function, shape: tuple[int, ...], *strides: tuple[int, ...]) -> _Plan:
    shape, steps, sums = nest_of(function, shape, strides)
    count = len(function.inputs)
    kinds = [_kind(own) for own in steps[:count]]
    for own, kind in zip(steps[count:], sums, strict=True):
        kinds.append(_STRIDED if kind is None and own[-1] not in (0, 1) else _CONTIGUOUS)
    form = _Form(interned(function), len(shape), tuple(kinds), sums)
    grid = _grid(form, math.prod(shape[:-1]), shape[-1])

    room, firsts, merges = 0, [0] * len(steps), []
    for number, kind in enumerate(sums):
        pieces, length = grid.pieces(kind, shape[-1]) if kind else (0, 0)
        if pieces > 1:
            own, firsts[count + number] = steps[count + number], room
            axes = [axis for axis in zip(shape, own, strict=True) if axis[1]]
            merges.append((number, room, np.array([pieces, length, *np.ravel(axes[::-1])], int)))
            room += pieces * length
    table = np.array([*grid, *shape, *np.column_stack([steps, firsts]).flat], np.int64)

    nodes = *function.inputs, *function.outputs
    kernel = compiled(_loop, (form,), (table, _NO_PIECES, *(np.empty(0, x.dtype) for x in nodes)))
    streamed = sum(node.dtype.itemsize for node, own in zip(nodes, steps, strict=True) if own[-1])
    cost = sum(16 if node.op in FORMULAS else 1 for node in ancestors(function.outputs))
    work = grid.rows * max(shape[-1], WIDTH) * (streamed + cost) // 4
    return _Plan(kernel, table, work, -(-grid.down * grid.across // grid.batch), room, merges)


def _kind(steps: tuple[int, ...]) -> str:
    return {0: _BROADCAST, 1: _CONTIGUOUS}.get(steps[-1], _STRIDED) if any(steps) else _SCALAR


def _grid(form: _Form, rows: int, columns: int) -> _Grid:
    outs = zip(form.function.outputs, form.sums, strict=True)
    is_delicate = any(kind and node.dtype == np.float64 for node, kind in outs)
    widest = min(form.widest, _MOST_TERMS * WIDTH) if is_delicate else form.widest
    across = -(-columns // widest)
    width = -(-columns // (across * WIDTH)) * WIDTH
    height = max(_CHUNK // width, _LEAST_ROWS if Sum.COLUMN in form.sums else 1)
    height = min(height, rows, _MOST_TERMS if is_delicate else rows)
    batch = max(_CHUNK // (height * width), 1)
    return _Grid(rows, height, width, -(-rows // height), -(-columns // width), batch)


class _Tile(NamedTuple):
    number: Value
    band: Value  # Its place from the top, among the tiles.
    strip: Value  # And from the left.
    left: Value
    width: Value


class _Operand:
    """An input or an out. `row` is where the current row of the tile starts in it."""

    def __init__(self, node: Expr, kind: str, array: Pointer, steps: list[Value]) -> None:
        self.node, self.kind, self.array, self.steps = node, kind, array, steps
        self.row = array
        self._copy = Pointer.on_stack(array.dtype, _GATHERED) if kind == _STRIDED else None

    def load(self, at: Number, lanes: int | None, count: Value | None = None) -> Value:
        return ((self._copy or self.row) + at).load(lanes, count).to(self.node.dtype)

    def store(self, at: Value, value: Value, count: Value | None) -> None:
        ((self._copy or self.row) + at).store(value, count)

    def start_row(self, tile: _Tile) -> None:
        """For an input, fetch a row that has gaps."""
        if self._copy:
            copy_strided(self._copy, 1, self.row, self.steps[-1], tile.width)

    def end_row(self, tile: _Tile, row: Value) -> None:
        if self._copy:
            copy_strided(self.row, self.steps[-1], self._copy, 1, tile.width)

    def start_tile(self, tile: _Tile) -> None:
        pass

    def end_tile(self, tile: _Tile) -> None:
        pass


class _Sum(_Operand):
    """An out that is summed. If there is only one piece, that goes straight to the array."""

    def __init__(self, operand: _Operand, pieces: Pointer, count: Value, length: Number) -> None:
        super().__init__(operand.node, operand.kind, operand.array, operand.steps)
        self._pieces = pieces.view(_wide(self.node.dtype))
        self._is_whole, self._length = count == 1, length
        self._zeros = splat(self._pieces.dtype.type(0))

    def _terms(self, value: Value, count: Value | None) -> Value:
        terms = value.to(self._pieces.dtype)
        return terms if count is None else where(first_lanes(count), terms, self._zeros)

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
        self._lanes.set(self._lanes.get() + self._terms(value, count))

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
    room: int  # The most columns.

    def start_tile(self, tile: _Tile) -> None:
        self._sums = Pointer.on_stack(self._pieces.dtype, self.room)
        for at in span(0, tile.width, WIDTH):
            (self._sums + at).store(self._zeros)

    def store(self, at: Value, value: Value, count: Value | None) -> None:
        (self._sums + at).store((self._sums + at).load() + self._terms(value, None))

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


_SUMS = {Sum.TOTAL: _Total, Sum.ROW: _RowSum, Sum.COLUMN: _ColumnSum}


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype.kind == "f" else np.int64)


def _loop(form: _Form, ticket: Pointer, table: Pointer, pieces: Pointer, *arrays: Pointer) -> None:
    function, words = form.function, (table[i] for i in range(1 << 30))
    grid = _Grid(*(next(words) for _ in _Grid._fields))
    shape = [next(words) for _ in range(form.ndim)]
    nodes, sums = (*function.inputs, *function.outputs), (None,) * len(function.inputs) + form.sums
    operands = []
    for node, kind, array, summed in zip(nodes, form.kinds, arrays, sums, strict=True):
        operand, first = _Operand(node, kind, array, [next(words) for _ in shape]), next(words)
        if summed:
            operand = _SUMS[summed](operand, pieces + first, *grid.pieces(summed, shape[-1]))
            if isinstance(operand, _ColumnSum):
                operand.room = form.widest
        operands.append(operand)
    inputs, outs = operands[: len(function.inputs)], operands[len(function.inputs) :]
    streams = [x for x in inputs if x.kind in (_CONTIGUOUS, _STRIDED)]

    def hoist(known: dict[Expr, Value], kind: str) -> dict[Expr, Value]:
        """Read the inputs of this kind, and compute all that needs no others."""
        known = known | {x.node: x.load(0, None) for x in inputs if x.kind == kind}
        steady = invariants(function.outputs, set(function.inputs) - set(known), known)
        return known | dict(zip(steady, interpret(steady, known, emit), strict=True))

    everywhere = hoist({}, _SCALAR)
    for number in claimed(ticket, grid.down * grid.across, grid.batch):
        band = number // grid.across
        strip = number - band * grid.across
        left, top = strip * grid.width, band * grid.height
        tile = _Tile(number, band, strip, left, smaller(shape[-1] - left, grid.width))
        for out in outs:
            out.start_tile(tile)
        for row, indices in _rows(shape[:-1], top, smaller(top + grid.height, grid.rows)):
            for x in operands:
                x.row = x.array + sum(map(operator.mul, (*indices, left), x.steps))
            for x in operands:
                if x in inputs or isinstance(x, _Sum):
                    x.start_row(tile)
            _run_row(function, hoist(everywhere, _BROADCAST), streams, outs, tile.width)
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
        for index in span(where(top > first, top - first, 0), smaller(end - first, length)):
            yield first + index, [*indices, index]


def _run_row(
    function: Function,
    known: dict[Expr, Value],
    streams: list[_Operand],
    outs: list[_Operand],
    width: Value,
) -> None:
    """Only the loads and stores have a second form for the row's end, so that compiling is quick."""
    for at in span(0, width, WIDTH):
        loaded = [Local(splat(x.node.dtype.type(0))) for x in streams]
        for count in _whole_and_part(width - at):
            for x, lanes in zip(streams, loaded, strict=True):
                lanes.set(x.load(at, WIDTH, count))
        entries = {x.node: lanes.get() for x, lanes in zip(streams, loaded, strict=True)}
        results = [splat(x) for x in interpret(function.outputs, known | entries, emit)]
        for count in _whole_and_part(width - at):
            for out, result in zip(outs, results, strict=True):
                out.store(at, result, count)


def _whole_and_part(count: Value) -> Iterator[Value | None]:
    with either(count >= WIDTH, likely=True) as (whole, part):
        with whole:
            yield None
        with part:
            yield count


def _merge(ticket: Pointer, room: Pointer, first: Value, layout: Pointer, out: Pointer) -> None:
    """`layout` has the pieces' number and length, then the out's lengths and steps, last first."""
    pieces, left, length = (room + first).view(_wide(out.dtype)), Local(layout[0]), layout[1]
    with repeat(lambda: left.get() > 1):
        size = (left.get() >> 1) * length
        left.set(left.get() + 1 >> 1)
        others = pieces + left.get() * length
        for at in span(0, size, WIDTH):
            terms = [(start + at).load(WIDTH, size - at) for start in (pieces, others)]
            (pieces + at).store(terms[0] + terms[1], size - at)
    for i in span(0, length):
        rest, offset = Local(i), Local(as_value(0))
        for axis in span(2, layout.size(), 2):
            offset.set(offset.get() + rest.get() % layout[axis] * layout[axis + 1])
            rest.set(rest.get() // layout[axis])
        out[offset.get()] = pieces[i].to(out.dtype)
