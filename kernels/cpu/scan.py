"""Running sums.

Each is taken in order, so threads and lanes work on different ones. Where there are too few, they
are cut into pieces: one pass totals those, and a second adds what came before to each piece's sums.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from .. import threads
from ..interface import Array
from .chunks import claimed
from .control import Local, span, when
from .jit import launch
from .memory import Pointer
from .render import any_lane
from .runs import run
from .values import WIDTH, Value, as_value, smaller, splat, transposed

_ABREAST = 8  # Rows that a thread sums together, one in each lane.
_COLUMNS = 1024  # The most that a thread sums together.
_PIECE = 4000  # Entries. At a power of two, pieces would compete for the same lines of the cache.
_NOTHING = np.float64(-0.0)  # Adding it changes nothing, not even the sign of a zero.


class _Cut(NamedTuple):
    """How the sums are cut up: into `total` pieces, of which each line has `pieces`."""

    total: Value
    pieces: Value
    piece: Value  # How many steps a whole one has.
    length: Value
    inner: Value
    step: Value  # From one term to the next, in memory.
    width: Value  # The columns in one task.
    batch: Value  # The tasks that a thread claims at once.

    def locate(self, number: Value) -> tuple[Value, Value, Value]:
        """Return where a piece starts, its steps, and where the sums of those before it are."""
        line = number // self.pieces
        done = (number - line * self.pieces) * self.piece
        first = line * self.length * self.inner + done * self.step
        return first, smaller(self.piece, self.length - done), (number + line) * self.inner


def cumsum(x: Array, reverse: bool, out: Array) -> bool:
    outer, length, inner = x.shape
    is_plenty = outer >= 2 * _ABREAST or outer * inner >= _COLUMNS
    pieces = 1 if is_plenty else -(-length // max(_PIECE // inner, 64))
    piece, workers = -(-length // pieces), threads.threads_for(4 * x.nbytes)
    width = min(_COLUMNS, WIDTH * -(-outer * pieces * inner // (WIDTH * workers)))
    step, batch = -inner if reverse else inner, 1 + _PIECE // (piece * min(width, inner))
    cut = outer * pieces, pieces, piece, length, inner, step, width, batch
    if reverse:
        x, out = x[:, ::-1], out[:, ::-1]
    before, infinite = None, np.zeros(1, bool)
    body, form = (_along, (reverse,)) if inner == 1 else (_across, ())
    if pieces > 1:
        before = np.empty((outer, pieces + 1, inner))
        launch(body, form, workers, x, None, before, infinite, *cut)
        launch(_accumulate, (), 1, before, *before.shape)
    launch(body, form, workers, x, out, before, infinite, *cut)
    return bool(infinite[0])


def _accumulate(ticket: Pointer, before: Pointer, outer: Value, slots: Value, inner: Value) -> None:
    """Turn the total of the piece before each one into that of all the pieces before it."""
    for line in span(0, outer):
        for at in span(0, inner, WIDTH):
            total, first = Local(splat(_NOTHING)), before + line * slots * inner + at
            first.store(total.get(), inner - at)
            for slot in span(1, slots):
                total.set(total.get() + (first + slot * inner).load(WIDTH, inner - at))
                (first + slot * inner).store(total.get(), inner - at)


def _along(
    reverse: bool,
    ticket: Pointer,
    x: Pointer,
    out: Pointer | None,
    before: Pointer | None,
    infinite: Pointer,
    *sizes: Value,
) -> None:
    """Write the sums of rows. With no `out`, write a piece's total to the next one's `before`."""
    cut, totals = _Cut(*sizes), Pointer.on_stack(np.float64, _ABREAST)
    for group in claimed(ticket, (cut.total + _ABREAST - 1) // _ABREAST, cut.batch):
        # The last group fills up with repeats of its last piece.
        numbers = [smaller(group * _ABREAST + k, cut.total - 1) for k in range(_ABREAST)]
        firsts, lengths, slots = zip(*map(cut.locate, numbers), strict=True)
        starts = [before[slot] if before and out else _NOTHING for slot in slots]
        shared = functools.reduce(smaller, lengths) // _ABREAST * _ABREAST
        running = Local(splat(_NOTHING, _ABREAST))
        for i in span(0, shared, _ABREAST):
            places = [first + (1 - _ABREAST - i if reverse else i) for first in firsts]
            square = transposed([(x + place).load(_ABREAST) for place in places])
            for k in range(_ABREAST)[:: -1 if reverse else 1]:
                square[k] = running.get() + square[k]
                running.set(square[k])
            if out:
                for place, sums, start in zip(places, transposed(square), starts, strict=True):
                    _write(out + place, sums + start, None, infinite)
        totals.store(running.get())
        for lane in span(0, smaller(cut.total - group * _ABREAST, _ABREAST)):
            first, length, slot = cut.locate(group * _ABREAST + lane)
            total, start = Local(totals[lane]), before[slot] if before and out else _NOTHING
            for i in span(shared, length):
                total.set(total.get() + x[first + i * cut.step])
                if out:
                    _write(out + first + i * cut.step, total.get() + start, None, infinite)
            if before and not out:
                before[slot + 1] = total.get()


def _across(
    ticket: Pointer,
    x: Pointer,
    out: Pointer | None,
    before: Pointer | None,
    infinite: Pointer,
    *sizes: Value,
) -> None:
    """The same down columns, a strip of them at a time."""
    cut, totals = _Cut(*sizes), Pointer.on_stack(np.float64, _COLUMNS)
    strips, zero = (cut.inner + cut.width - 1) // cut.width, as_value(0)
    for task in claimed(ticket, cut.total * strips, cut.batch):
        left = task % strips * cut.width
        first, length, slot = cut.locate(task // strips)
        columns, slot = smaller(cut.width, cut.inner - left), slot + left
        for at in span(0, columns, WIDTH):
            (totals + at).store(splat(_NOTHING))
        for i in span(0, length):
            row = first + left + i * cut.step
            for at, lanes in run(zero, columns):
                total = (totals + at).load() + (x + row + at).load(WIDTH, lanes)
                (totals + at).store(total)
                if out:
                    start = (before + slot + at).load(WIDTH, lanes) if before else _NOTHING
                    _write(out + row + at, total + start, lanes, infinite)
        if before and not out:
            for at, lanes in run(zero, columns):
                (before + slot + cut.inner + at).store((totals + at).load(), lanes)


def _write(place: Pointer, sums: Value, count: Value | None, infinite: Pointer) -> None:
    place.store(sums := sums.to(place.dtype), count)
    with when(any_lane(abs(sums) == math.inf), likely=False):
        infinite[0] = 1
