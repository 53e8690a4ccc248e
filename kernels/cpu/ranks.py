"""Order statistics by quickselect.

A thread copies a few columns into its own memory, with the largest possible value for each hidden
entry. It then partitions each only as far as its ranks need: from AVX2 on, a register at a time.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from .. import threads
from ..interface import Array, Columns, Hidden
from .blocks import Across, Along, Operand
from .chunks import claimed
from .columns import Layout
from .control import Local, either, repeat, span, when
from .jit import launch
from .memory import Pointer, first_lanes
from .values import (
    WIDTH,
    WORD,
    Value,
    as_value,
    call_llvm,
    current,
    lane_numbers,
    larger,
    shuffle,
    smaller,
    splat,
    suffix,
    where,
)

_CHUNK = 1 << 14  # The fewest entries that a thread claims at once.
_READS = 64  # In a block.
_MOST_PIVOTS = 64


def order_statistics(columns: Columns, offsets: Array | None, ranks: Array, out: Array) -> None:
    layout, dtype = Layout.of(columns), columns.values.dtype
    offsets = np.array([0, layout.rows]) if offsets is None else offsets
    across = layout.lies_by_rows()
    tile = min(layout.inner, WIDTH) if across else 1
    tasks = (len(offsets) - 1) * layout.outer * -(-layout.inner // tile)
    workers = min(threads.threads_for(8 * columns.values.nbytes), tasks)
    # An odd number of vectors keeps the columns out of each other's cache sets.
    room = (int(np.diff(offsets).max()) // WIDTH + 2 | 1) * WIDTH
    memory = np.empty(workers * (tile + 1) * room, out.dtype)
    form = across, columns.mask is Hidden.NAN and dtype.kind == "f"
    sizes = tile, room, max(_CHUNK * tasks // columns.values.size, 1)
    launch(_kernel, form, workers, offsets, ranks, out, memory, *sizes, *layout)


def _kernel(
    across: bool,
    hides_nan: bool,
    ticket: Pointer,
    offsets: Pointer,
    ranks: Pointer,
    out: Pointer,
    memory: Pointer,
    tile: Value,
    room: Value,
    batch: Value,
    *args: Any,
) -> None:
    layout, own = Layout(*args), memory + ticket[0] * (tile + 1) * room
    top = as_value(math.inf if out.dtype.kind == "f" else np.iinfo(out.dtype).max, out.dtype)
    lines, tiles = (offsets.size() - 1) * layout.outer, (layout.inner + tile - 1) // tile
    for task in claimed(ticket, lines * tiles, batch):
        line, first = task // tiles, task % tiles * tile
        group, width = line // layout.outer, smaller(layout.inner - first, tile)
        begin, length = offsets[group], offsets[group + 1] - offsets[group]
        depth = _READS if across else _READS * WIDTH
        for i in span(0, length, depth):
            sources = layout.sources(hides_nan, across, begin + i, line % layout.outer, first)
            extent = sources, 0, smaller(length - i, depth)
            block = Across(*extent, width) if across else Along(*extent)
            target = Operand(own + i, room, 1) if across else Operand(own + i, 1, WIDTH)
            block.write(target, lambda e: where(e.x == e.x, e.x.to(top.dtype), top), top)
        for j in span(0, width):
            selection = _Selection(own + j * room, own + tile * room, length, top)
            for at in span(line * layout.inner + first + j, out.size(), lines * layout.inner):
                out[at] = top
                with when((ranks[at] >= 0) & (ranks[at] < length)):
                    out[at] = selection.at(ranks[at])


class _Selection:
    """Entries that are sorted bit by bit, from the left, as rising ranks are asked for.

    A stack holds the runs of pivots that are in their final places, the leftmost on top.
    """

    def __init__(self, entries: Pointer, spare: Pointer, length: Value, top: Value) -> None:
        self._entries, self._spare, self._top = entries, spare, top
        self._stack = Pointer.on_stack(np.int64, 2 * _MOST_PIVOTS)
        self._stack[0] = self._stack[1] = length
        self._depth, self._done, self._seed = Local(0), Local(0), Local(1)

    def at(self, rank: Value) -> Value:
        with repeat(lambda: rank >= self._done.get()):
            low, depth = self._done.get(), self._depth.get()
            high = self._stack[2 * depth]
            with either(rank >= high) as (beyond, within):
                with beyond:
                    self._done.set(self._stack[2 * depth + 1])
                    self._depth.set(depth - 1)
                with within, either(high - low <= WIDTH) as (short, long):
                    with short:
                        start = self._entries + low
                        padded = where(first_lanes(high - low), start.load(), self._top)
                        start.store(_sorted(padded), high - low)
                        self._done.set(high)
                    with long:  # A full stack forgets a run, which only costs time.
                        depth = smaller(depth + 1, _MOST_PIVOTS - 1)
                        self._stack[2 * depth], self._stack[2 * depth + 1] = self._split(low, high)
                        self._depth.set(depth)
        return self._entries[rank]

    def _pivot(self, low: Value, high: Value) -> Value:
        """Return the median of three entries, drawn so that no usual order of them is slow."""
        drawn = []
        for _ in range(3):
            self._seed.set(self._seed.get() * 6364136223846793005 + 1442695040888963407)
            drawn.append(self._entries[low + (self._seed.get() >> 24 & 2**40 - 1) % (high - low)])
        a, b, c = drawn
        return larger(smaller(a, b), smaller(larger(a, b), c))

    def _split(self, low: Value, high: Value) -> tuple[Value, Value]:
        """Partition a range about a pivot, and return where the entries equal to that lie."""
        entries, spare, pivot = self._entries, self._spare, self._pivot(low, high)
        register = 64 if current.has_avx512 else 32 if current.has_avx2 else 0
        lanes = register // entries.dtype.itemsize or None
        less, more = Local(low), Local(0)

        def share_out(i: Value, count: Value | None) -> None:
            x = (entries + i).load(lanes)
            for target, size, side in (entries, less, x < pivot), (spare, more, x > pivot):
                side = side if count is None else side & first_lanes(count, lanes or 1)
                packed, found = _compressed(x, side) if lanes else (x, side)
                (target + size.get()).store(packed, count)
                size.set(size.get() + found)

        rest = (high - low) % (lanes or 1)
        for i in span(low, high - rest, lanes or 1):
            share_out(i, None)
        if lanes:
            share_out(high - rest, rest)
        begin, end = less.get(), high - more.get()
        for i in span(begin, end, WIDTH):
            (entries + i).store(splat(pivot), end - i)
        for i in span(end, high, WIDTH):
            (entries + i).store((spare + (i - end)).load(), high - i)
        return begin, end


def _compressed(x: Value, chosen: Value) -> tuple[Value, Value]:
    """Return a register with the chosen lanes first, and how many they are."""
    bits, flags = x.view(f"i{x.dtype.itemsize}"), ir.IntType(x.lanes)
    pattern = Value(current.builder.zext(current.builder.bitcast(chosen.llvm, flags), WORD), "i8")
    if current.has_avx512:
        name = f"x86.avx512.mask.compress.{suffix(bits)}"
        packed = call_llvm(name, bits.llvm.type, bits, bits, chosen)
    else:
        order = (Pointer.to_constant("orders", _orders(x.dtype.itemsize)) + pattern * 8).load(8)
        words = current.builder.bitcast(x.llvm, order.llvm.type)
        packed = call_llvm("x86.avx2.permd", words.type, words, order)
    count = Value(call_llvm("ctpop.i64", WORD, pattern), np.int64)
    return Value(current.builder.bitcast(packed, x.llvm.type), x.dtype), count


def _orders(itemsize: int) -> Array:
    """Return, for each set of an AVX2 register's lanes, its eight words with those lanes' first."""
    lane_of_word = np.arange(8) * 4 // itemsize
    is_chosen = np.arange(2 ** (32 // itemsize))[:, None] >> lane_of_word & 1
    return np.argsort(-is_chosen, kind="stable").astype(np.int32)


def _sorted(x: Value) -> Value:
    """Return the lanes in rising order, by Batcher's bitonic network."""
    for size in 2, 4, 8, 16:
        for flip in size - 1, *(gap for gap in (4, 2, 1) if gap < size // 2):
            other = shuffle(x, x, [lane ^ flip for lane in range(WIDTH)])
            is_lower = lane_numbers() < (lane_numbers() ^ flip)
            x = where(is_lower, smaller(x, other), larger(x, other))
    return x
