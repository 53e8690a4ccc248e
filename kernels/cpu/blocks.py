"""A block is a few vector loads (*reads*) of 16 lanes, small enough to stay in the L1 cache.

Its lanes run `Along` one slice, or `Across` 16 neighbouring ones. Reducers see no difference,
except that what they fold comes to a scalar in the first case and to lanes in the second.
"""

import abc
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..expression import Expr, Function
from ..formulas.folds import Terms, run_passes
from .control import Local, span, when
from .memory import Pointer, first_lanes, working_type
from .packing import SQUARE, pack, unpack
from .render import emit
from .values import (
    WIDTH,
    Number,
    Value,
    as_value,
    current,
    fence,
    fold_lanes,
    lane_numbers,
    larger,
    opaque,
    smaller,
    splat,
    where,
)

_MOST_READS = 64
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "max": larger,
    "min": smaller,
}


def most_reads(dtype: np.dtype[Any]) -> int:
    """Return a block's length. A float64 sum has no wider type to absorb rounding, so is short."""
    return 16 if dtype.itemsize == 8 else _MOST_READS


def _is_tally(fold: Expr) -> bool:
    (term,) = fold.args
    return fold.value[0] == "add" and term.op == "cast" and term.args[0].dtype == bool


def _count(total: Value, flags: Value) -> Value:
    """Add zeros and ones. AVX-512 takes one masked addition, if LLVM cannot see the 1."""
    if not current.has_avx512:
        return total + flags
    return where(flags != 0, total + opaque(1, total.dtype), total)


class Entries(NamedTuple):
    """The lanes of one read, as `formulas/folds.py` describes them."""

    x: Value
    grad: Any  # A value, if the kernel has a gradient for each entry.
    valid: Value
    rank: Value


class Operand(NamedTuple):
    """Where a block lies in an array. Distances count elements."""

    start: Pointer
    stride: Number  # From one lane to the next.
    step: Number  # From one read to the next.
    ahead: Number = 0  # From a read to the memory that is prefetched meanwhile.


class Sources(NamedTuple):
    """What a block is read from. The mask may be NaN, to hide NaN, or None."""

    values: Operand
    mask: Operand | float | None
    grads: Operand | None


class Block(abc.ABC):
    def __init__(self, sources: Sources, first: Number, reads: Value, lanes: Value, last: Value):
        self.dtype = working_type(sources.values.start.dtype)
        self._flag_type = np.dtype(np.int64 if self.dtype.itemsize == 8 else np.int32)
        self._first = first  # The position in its slice of the first entry.
        self._reads, self._lanes, self._last = reads, lanes, last
        self._sources = sources
        self._packed = [self._readable(s) if isinstance(s, Operand) else None for s in sources]

    def summarize(self, function: Function) -> list[Value]:
        """Return the block's state, with a number or a lane for each slice in each field."""

        def emit_here(node: Expr, *args: Value) -> Value:
            if node.op == "position":
                return args[0].to(np.int64) + self._first
            return emit(node, *args)

        state = run_passes(function, emit_here, self._fold)
        return list(map(splat, state)) if isinstance(self, Across) else state

    def _fold(self, folds: list[Expr], terms: Terms[Value]) -> list[Value]:
        # Counting in lanes as wide as the values saves repacking the conditions.
        kinds = [self._flag_type if fold.dtype == np.int32 else fold.dtype for fold in folds]
        ways = [_COMBINE[fold.value[0]] for fold in folds]
        steps = [_count if _is_tally(f) else way for f, way in zip(folds, ways, strict=True)]
        running = [Local(splat(k.type(f.value[1]))) for f, k in zip(folds, kinds, strict=True)]
        for _, entries, _ in self._pass():
            for step, kind, total, term in zip(steps, kinds, running, terms(entries), strict=True):
                total.set(step(total.get(), term.to(kind)))
        ends = zip(folds, ways, running, strict=True)
        return [self._per_slice(way, total.get()).to(fold.dtype) for fold, way, total in ends]

    def write(self, out: Operand, formula: Callable[[Entries], Value], fill: Value) -> None:
        """Write `formula` of the valid entries to `out`, and `fill` for the others."""
        dtype, in_place = working_type(out.start.dtype), as_value(out.stride) == 1
        buffer = Pointer.on_stack(out.start.dtype, _MOST_READS * WIDTH)
        target = buffer.unless(in_place, out.start)
        step = where(in_place, out.step, WIDTH)
        for i, entries, count in self._pass():
            result = where(entries.valid, formula(entries).to(dtype), fill.to(dtype))
            (target + i * step).store(result, count)
        with when(~in_place):
            self._copy(unpack, buffer, out, self._reads)

    @abc.abstractmethod
    def _pass(self) -> Iterator[tuple[Value, Entries, Value | None]]:
        """Loop over the reads: the number of each, its entries, and how many, if maybe not 16."""

    @abc.abstractmethod
    def _per_slice(self, combine: Callable[[Value, Value], Value], lanes: Value) -> Value:
        """Return a fold's total for each slice, given its running total in each lane."""

    def _readable(self, source: Operand) -> tuple[Pointer, Value]:
        """Return where whole lanes of `source` can be read, and the step between them there.

        Lanes may run on past the block, as long as they stay inside the array.
        """
        start, stride, step, _ = source
        reach = larger((self._reads - 1) * step, 0) + WIDTH
        in_place = (as_value(stride) == 1) & start.holds(reach)
        buffer = Pointer.on_stack(start.dtype, _MOST_READS * WIDTH)
        with when(~in_place):
            squares = (self._reads + (SQUARE - 1)) & -SQUARE
            room = start.holds(larger((self._lanes - 1) * stride, 0) + squares)
            reads = where((as_value(step) == 1) & room, squares, self._reads)
            self._copy(pack, buffer, source, reads)
        return buffer.unless(in_place, start), where(in_place, step, WIDTH)

    def _copy(self, copy: Any, buffer: Pointer, operand: Operand, reads: Value) -> None:
        start, stride, step, _ = operand
        for row, lanes in (0, where(reads > 1, self._lanes, self._last)), (reads - 1, self._last):
            for lane in 0, lanes - 1:
                corner = start + as_value(step) * row + as_value(stride) * lane
                corner.check(smaller(lanes * reads, 1))
        bits = np.dtype(f"u{start.dtype.itemsize}")
        copy(bits, buffer.address, start.address, stride, step, reads, self._lanes, self._last)

    def _read(self, i: Value, rank: Value, count: Value | None = None) -> Entries:
        """Return the `i`-th read. With a `count`, the lanes after so many are hidden."""
        x, flags, grad = (p and (p[0] + i * p[1]).load() for p in self._packed)
        assert x is not None
        if self._sources.values.start.dtype == bool:
            x = smaller(x, 1)  # Any byte but 0 means True.
        if flags is not None:
            floor = opaque(0, self._flag_type)
            if count is not None:
                floor = larger(lane_numbers() + 1 - count.to(np.int32) << 8, floor)
            valid = flags.to(self._flag_type) > floor
        elif self._sources.mask is None or self.dtype.kind != "f":
            valid = splat(True) if count is None else first_lanes(count)
        else:
            x = x if count is None else fence(where(first_lanes(count), x, np.nan))
            valid = x == x
        for source in self._sources:  # The hardware's own prefetch stops at each page.
            if isinstance(source, Operand):
                pace = where(as_value(source.step) == 1, WIDTH, source.step)  # As if transposed.
                (source.start + source.ahead + i * pace).prefetch()
        return Entries(x, grad, valid, rank)


class Along(Block):
    """`size` entries of one slice, which may be none. A step is 16 strides."""

    def __init__(self, sources: Sources, first: Number, size: Value) -> None:
        whole = (size - 1) // WIDTH
        super().__init__(sources, first, whole + 1, as_value(WIDTH), size - whole * WIDTH)

    def _pass(self) -> Iterator[tuple[Value, Entries, Value | None]]:
        def read(i: Value, count: Value | None) -> tuple[Value, Entries, Value | None]:
            return i, self._read(i, lane_numbers() + i.to(np.int32) * WIDTH, count), count

        for i in span(0, self._reads - 1):
            yield read(i, None)
        yield read(self._reads - 1, self._last)

    def _per_slice(self, combine: Callable[[Value, Value], Value], lanes: Value) -> Value:
        return fold_lanes(combine, lanes)


class Across(Block):
    """`size` entries of each of `slices` slices. Lanes beyond those hold anything."""

    def __init__(self, sources: Sources, first: Number, size: Value, slices: Value) -> None:
        super().__init__(sources, first, size, slices, slices)

    def _pass(self) -> Iterator[tuple[Value, Entries, Value | None]]:
        for i in span(0, self._reads):
            yield i, self._read(i, splat(i.to(np.int32))), self._lanes

    def _per_slice(self, combine: Callable[[Value, Value], Value], lanes: Value) -> Value:
        return lanes
