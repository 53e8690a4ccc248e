"""How sweeps walk their lines: in *pieces*, several abreast, one in each lane.

Lines that run down columns are neighbours in memory, and are read where they lie. Rows are
transposed into a thread's own room a *leg* at a time, and their results transposed back.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .chunks import claimed
from .control import either, span
from .memory import Pointer
from .values import Number, Value, as_value, larger, smaller, splat, transposed, where

ABREAST = 8
STRIP = 512  # The most columns in one task.
_AHEAD = 4 * ABREAST  # Columns. A leg has more rows than the CPU would prefetch by itself.


class Cut(NamedTuple):
    """How the lines are cut up: numbers, or their stand-ins."""

    outer: Any
    length: Any
    inner: Any
    pieces: Any  # In each line.
    piece: Any  # How many steps a whole one has.
    leg: Any  # How many of those are taken before moving to the next columns.
    back: Any  # How far before a leg its entries are read,
    ahead: Any  # and how far after.
    strip: Any  # The columns in one task.
    batch: Any  # The tasks that a thread claims at once.

    def staged(self) -> Any:
        """Return how many entries of room a leg of rows needs, for each array."""
        return (self.back + self.leg + self.ahead + ABREAST) * ABREAST


class Arrays(NamedTuple):
    """What a sweep reads and writes."""

    mask: Pointer | None
    inputs: Sequence[Pointer]
    outs: Sequence[Pointer]


class Leg(NamedTuple):
    """Some steps of the pieces that are abreast. Step 0 is at the start of `arrays`."""

    arrays: Arrays
    stride: Number  # From one step to the next.
    lanes: int
    stored: Value | None  # How many lanes are in memory, unless all are.
    position: Value  # Of step 0 in its line.
    length: Value  # Of a line.
    steps: Value
    is_first: Value  # Whether no leg of these pieces came before.
    column: Value  # Of the first lane, in its task.
    number: Value  # Of the first lane's piece, in the order (outer, pieces, inner).
    used: Value  # How many lanes have a piece of their own.
    prefetch: Callable[[Value], None]  # Spreads the wait for memory over the steps.

    def entry(self, step: Value) -> list[Value]:
        """Return whether there is an entry, its mask, its position and its inputs."""
        position = self.position + step
        exists = position.view(np.uint64) < self.length.view(np.uint64)
        if self.stored is not None:  # Stay inside the arrays.
            step = larger(smaller(position, self.length - 1), 0) - self.position
        mask = self._read(self.arrays.mask, step) != 0 if self.arrays.mask else as_value(True)
        return [exists, mask, position, *(self._read(x, step) for x in self.arrays.inputs)]

    def write(self, step: Value, results: Sequence[Value]) -> None:
        for out, result in zip(self.arrays.outs, results, strict=True):
            (out + step * self.stride).store(splat(result, self.lanes), self.stored)
        self.prefetch(step)

    def _read(self, array: Pointer, step: Value) -> Value:
        return (array + step * self.stride).load(self.lanes, self.stored)


def _parts(size: Value, leg: Value, reverse: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the legs of a piece: where each starts, its steps, and whether it comes first."""
    for done in span(0, size, leg):
        steps = smaller(leg, size - done)
        yield done + reverse * (size - steps - 2 * done), steps, done == 0


def down_columns(
    ticket: Pointer, cut: Cut, arrays: Arrays, reverse: Value, lanes: int
) -> Iterator[Leg]:
    """Loop over the legs that this thread claims, of lines that lie side by side."""
    strips = (cut.inner + cut.strip - 1) // cut.strip
    for task in claimed(ticket, cut.outer * cut.pieces * strips, cut.batch):
        number, left = task // strips, task % strips * cut.strip
        line, start = number // cut.pieces, number % cut.pieces * cut.piece
        for at, steps, is_first in _parts(smaller(cut.piece, cut.length - start), cut.leg, reverse):
            for column in span(0, smaller(cut.strip, cut.inner - left), lanes):
                first = (line * cut.length + start + at) * cut.inner + left + column
                moved = Arrays(
                    arrays.mask and arrays.mask + first,
                    [x + first for x in arrays.inputs],
                    [out + first for out in arrays.outs],
                )
                count = smaller(cut.inner - left - column, lanes)

                def prefetch(step: Value, moved: Arrays = moved) -> None:
                    """Fetch what a step reads and writes, for columns that come soon."""
                    reads = [
                        (x, step + far) for x in moved.inputs for far in (-cut.back, cut.ahead)
                    ]
                    for array, row in reads + [(out, step) for out in moved.outs]:
                        (array + row * cut.inner + _AHEAD).prefetch(1)

                own = is_first, column, number * cut.inner + left + column, count, prefetch
                yield Leg(moved, cut.inner, lanes, count, start + at, cut.length, steps, *own)


def along_rows(
    ticket: Pointer, cut: Cut, arrays: Arrays, reverse: Value, room: Pointer
) -> Iterator[Leg]:
    """The same for contiguous lines. `room` has `cut.staged()` words for each array."""
    total, sources = cut.outer * cut.pieces, [*filter(None, [arrays.mask]), *arrays.inputs]
    stages = [
        (room + i * cut.staged()).view(array.dtype)
        for i, array in enumerate([*sources, *arrays.outs])
    ]
    staged = [stage + cut.back * ABREAST for stage in stages[: len(sources)]]
    mask = staged.pop(0) if arrays.mask else None
    moved = Arrays(mask, staged, stages[len(sources) :])
    starts, firsts = (Pointer.on_stack(np.int64, ABREAST) for _ in range(2))
    for group in claimed(ticket, (total + ABREAST - 1) // ABREAST, cut.batch):
        number = group * ABREAST
        for i in span(0, ABREAST):  # The last group fills up with repeats of its last piece.
            own = smaller(number + i, total - 1)
            starts[i] = start = own % cut.pieces * cut.piece
            firsts[i] = own // cut.pieces * cut.length + start
        for at, steps, is_first in _parts(cut.piece, cut.leg, reverse):
            places = [firsts[lane] + at for lane in range(ABREAST)]
            for source, stage in zip(sources, stages, strict=False):
                early = [place - cut.back for place in places]
                _stage(source, cut.outer * cut.length, early, cut.back + steps + cut.ahead, stage)
            position, used = starts.load(ABREAST) + at, smaller(total - number, ABREAST)

            def prefetch(step: Value, at: Value = at) -> None:
                """Fetch one row's next entries: those that this leg writes, and the next reads."""
                place = firsts[step & ABREAST - 1] + at + (step & -ABREAST)
                for out in arrays.outs:
                    (out + place).prefetch(1)
                for x in arrays.inputs:
                    (x + place + cut.leg * (1 - 2 * reverse)).prefetch(1)

            rest = steps, is_first, as_value(0), number, used, prefetch
            yield Leg(moved, ABREAST, ABREAST, None, position, cut.length, *rest)
            left = [where(used > k, cut.length - starts[k] - at, 0) for k in range(ABREAST)]
            counts = [smaller(steps, count) for count in left]
            for out, stage in zip(arrays.outs, moved.outs, strict=True):
                _unstage(stage, steps, out, places, counts)


def _stage(source: Pointer, size: Value, places: list[Value], steps: Value, to: Pointer) -> None:
    """Transpose what follows these rising places. Beyond a line's ends, any entry will do."""
    for i in span(0, steps, ABREAST):
        is_inside = (places[0] + i >= 0) & (places[-1] + i + ABREAST <= size)
        with either(is_inside, likely=True) as (inside, outside):
            with inside:
                rows = [(source + place + i).load(ABREAST) for place in places]
                for k, lanes in enumerate(transposed(rows)):
                    (to + (i + k) * ABREAST).store(lanes)
            with outside:
                for j in span(i, i + ABREAST):
                    for lane, place in enumerate(places):
                        to[j * ABREAST + lane] = source[larger(smaller(place + j, size - 1), 0)]


def _unstage(
    stage: Pointer, steps: Value, out: Pointer, places: list[Value], counts: list[Value]
) -> None:
    for i in span(0, steps, ABREAST):
        rows = transposed([(stage + (i + k) * ABREAST).load(ABREAST) for k in range(ABREAST)])
        for row, place, count in zip(rows, places, counts, strict=True):
            (out + place + i).store(row, larger(count - i, 0))
