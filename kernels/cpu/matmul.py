"""Matrix products on our own threads, after Goto and van de Geijn.

BLAS has no portable way to run one call on one thread, and its workers go on spinning against ours
for milliseconds after a product. A chunk here is a block of the result. For each stretch of terms,
its columns of `b` are packed to stay in the L2 cache, and a few rows of `a` at a time in the L1.
Each sum runs through its terms in order, so the shape of the chunks changes no bit.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..interface import Array
from .chunks import claims
from .control import Local, either, span, subroutine, when
from .jit import launch, scratch
from .memory import Pointer
from .packing import pack
from .values import WIDTH, Number, Value, current, multiply_add, smaller, splat, where

_DEPTH = 400  # The most terms in a stretch.
_PANEL = (_DEPTH + 1) * WIDTH  # The spare row keeps panels out of each other's cache sets.
_UNROLL = 4
_ROW_BYTES = 1024  # The most that a chunk spans of a row.
_ROWS = 12  # A multiple of the rows that are computed together.
_ROOM = _PANEL * _ROW_BYTES // WIDTH  # Bytes for one thread's panels of `b`.
_NO_BIAS = {size: np.empty(0, f"f{size}") for size in (4, 8)}


class _Grid(NamedTuple):
    stack: Any
    height: Any
    width: Any
    terms: Any
    down: Any  # Chunks.
    across: Any
    depth: Any


def matmul(a: Array, b: Array, bias: Array | None, out: Array) -> None:
    terms, size = a.shape[2], out.itemsize
    workers = threads.threads_for(out.nbytes * terms // 16)
    table = _table(out.shape, terms, a.strides + b.strides, size, workers)
    bias = _NO_BIAS[size] if bias is None else bias
    room = scratch(workers * _ROOM + 64)  # The panels are too large for a small stack.
    launch(_matmul, (out.shape[2] <= WIDTH,), workers, room, table, a, b, bias, out)


@functools.lru_cache(maxsize=256)
def _table(
    shape: tuple[int, ...], terms: int, strides: tuple[int, ...], itemsize: int, workers: int
) -> Array:
    """Return the `_Grid`, followed by the strides of `a` and `b` in entries."""
    stack, height, width = shape
    # Each chunk packs its own factors, so the fewer and squarer the better.
    across, down = -(-width * itemsize // _ROW_BYTES), -(-height // 1024)
    while stack * across * down < 8 * workers and stack * across * down % workers:
        if height // down > width // across or width <= across * 2 * WIDTH:
            down += 1
        else:
            across += 1
    stretches = -(-terms // _DEPTH)
    down, depth = min(down, -(-height // _ROWS)), -(-terms // (stretches * 8)) * 8
    grid = _Grid(stack, height, width, terms, down, across, depth)
    return np.array([*grid, *(stride // itemsize for stride in strides)], np.int64)


def _part(number: Value, parts: Value, total: Value, unit: int) -> tuple[Value, Value]:
    """Return the ends of one of `parts` runs of whole units, which differ by a unit at most."""
    units = (total + (unit - 1)) // unit
    return units * number // parts * unit, smaller(units * (number + 1) // parts * unit, total)


class _Factor(NamedTuple):
    """Part of `a` or `b`. Its lanes are the rows of the first, and the columns of the second."""

    start: Pointer
    stride: Value  # From one lane to the next.
    step: Value  # From one term to the next.

    def at(self, lane: Number, term: Number) -> "_Factor":
        return self._replace(start=self.start + self.stride * lane + self.step * term)

    def pack(self, buffer: Pointer, depth: Value, lanes: Value, panels: int) -> None:
        """Copy into a multiple of `panels` panels, each of 16 lanes for every term."""
        for corner in self, self.at(lanes - 1, depth - 1):
            corner.start.check(1)
        padded = (lanes + (panels * WIDTH - 1)) & -(panels * WIDTH)
        _copy(buffer.dtype, buffer.address, self.start.address, *self[1:], depth, lanes, padded)


class _Tile:
    """The part of the result whose sums are in registers, of which they fill three quarters."""

    def __init__(self, dtype: np.dtype[Any], is_narrow: bool) -> None:
        vectors = (1536 if current.has_avx512 else 384) // (WIDTH * dtype.itemsize)
        self.panels = 2 if vectors > _ROWS and not is_narrow else 1
        self.rows = min(vectors, _ROWS)
        self._totals = Pointer.on_stack(dtype, vectors * WIDTH)

    def multiply(self, left: Pointer, right: Pointer, depth: Value, later: _Factor) -> None:
        """Add up a stretch of packed terms, and meanwhile fetch some of what is packed `later`."""
        places = list(itertools.product(range(self.rows), range(self.panels)))
        sums = [Local(splat(left.dtype.type(0))) for _ in places]

        def add(k: Value) -> None:
            lanes = [(right + k * WIDTH + j * _PANEL).load() for j in range(self.panels)]
            for (i, j), total in zip(places, sums, strict=True):
                total.set(multiply_add((left + k * WIDTH)[i], lanes[j], total.get()))

        for turn in span(0, depth // _UNROLL):
            for lane in 0, _ROWS // 2:
                later.at(lane, turn * _UNROLL).start.prefetch(1)
            for k in range(_UNROLL):
                add(turn * _UNROLL + k)
        for rest in span(depth & -_UNROLL, depth):
            add(rest)
        for number, total in enumerate(sums):
            (self._totals + number * WIDTH).store(total.get())

    def write(
        self, out: Pointer, step: Value, height: Value, width: Value, bias: Pointer, is_first: Value
    ) -> None:
        """Add the sums to what is in `out`; for the first stretch, to the bias if there is one."""
        for i in span(0, smaller(height, self.rows)):
            for j in range(0, self.panels * WIDTH, WIDTH):
                target = out + i * step + j
                known = where(is_first & ~bias.holds(1), 0, width - j)
                old = target.unless(is_first, bias + j).load(WIDTH, known)
                target.store(old + (self._totals + i * self.panels * WIDTH + j).load(), width - j)


def _matmul(
    is_narrow: bool,
    ticket: Pointer,
    room: Pointer,
    table: Pointer,
    a: Pointer,
    b: Pointer,
    bias: Pointer,
    out: Pointer,
) -> None:
    sizes = [table[i] for i in range(13)]
    grid, (a_next, a_down, a_along, b_next, b_down, b_along) = _Grid(*sizes[:7]), sizes[7:]
    tile, left = _Tile(out.dtype, is_narrow), Pointer.on_stack(out.dtype, _PANEL)
    right = (room + (-room.address & 63) + ticket[0] * _ROOM).view(out.dtype)
    for chunk in claims(ticket, grid.stack * grid.down * grid.across):
        top, bottom = _part(chunk // grid.across % grid.down, grid.down, grid.height, _ROWS)
        start, end = _part(chunk % grid.across, grid.across, grid.width, 2 * WIDTH)
        matrix, width = chunk // (grid.down * grid.across), end - start
        rows = _Factor(a + matrix * a_next, a_down, a_along)
        columns = _Factor(b + matrix * b_next, b_along, b_down)
        for first in span(0, grid.terms, grid.depth):
            depth = smaller(grid.depth, grid.terms - first)
            columns.at(start, first).pack(right, depth, width, tile.panels)
            for row in span(top, bottom, _ROWS):
                height = smaller(grid.height - row, WIDTH)
                rows.at(row, first).pack(left, depth, height, 1)
                for j in span(0, width, tile.panels * WIDTH):
                    number = j // (tile.panels * WIDTH)
                    later = rows.at(row + _ROWS + number % (_ROWS // 2), first + number % _UNROLL)
                    for i in span(0, smaller(height, _ROWS), tile.rows):
                        target = out + (matrix * grid.height + row + i) * grid.width + start + j
                        for ahead in range(tile.rows):
                            (target + ahead * grid.width).prefetch(tile.panels * WIDTH)
                        tile.multiply(left + i, right + j // WIDTH * _PANEL, depth, later)
                        extent = grid.width, height - i, width - j
                        tile.write(target, *extent, bias + start + j, first == 0)


@subroutine
def _copy(dtype: np.dtype[Any], to: Value, start: Value, *shape: Value) -> None:
    buffer, source = Pointer(to, dtype), Pointer(start, dtype)
    stride, step, depth, width, padded = shape
    with either(stride == 1) as (side_by_side, apart):
        with side_by_side:
            for k in span(0, depth):
                for j in span(0, padded, WIDTH):
                    (source + (k + 8) * step + j).prefetch()
                    lanes = (source + k * step + j).load(WIDTH, width - j)
                    (buffer + j * (_PANEL // WIDTH) + k * WIDTH).store(lanes)
        with apart:
            for j in span(0, padded, WIDTH):
                panel, lanes = buffer + j * (_PANEL // WIDTH), smaller(width - j, WIDTH)
                with when(lanes < WIDTH):  # Stray bits could be subnormal, which is slow.
                    for k in span(0, depth):
                        (panel + k * WIDTH).store(splat(dtype.type(0)))
                first = (source + j * stride).address
                pack(dtype, panel.address, first, stride, step, depth, lanes, lanes)
