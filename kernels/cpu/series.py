"""The drivers of sweeps.

For a rolling window the line is cut into blocks of that many entries. Each window is then a suffix
of one block and a prefix of the next, so it costs three merges whatever its size.

A running state is taken in order. Where there are too few lines to fill the lanes, they are cut
into pieces: one pass totals those, and a second starts each from the merged totals before it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..formulas.sweeps import Sweep
from ..interface import Array
from .control import Local, span, when
from .jit import launch
from .lines import ABREAST, STRIP, Arrays, Cut, Leg, along_rows, down_columns
from .memory import Pointer
from .render import render
from .room import own_room, room_for
from .values import Number, Value, as_value, smaller, splat, where

_PIECE = 4000  # Steps. At a power of two, pieces would compete for the same lines of the cache.
_ROW_LEG, _COLUMN_LEG = 256, 64  # Steps.
_CARRIED = STRIP + ABREAST  # The room for each field of running states, likewise.
_HUGE = 1 << 16  # A longer window takes a single lane, as eight would multiply its room.


def rolling(
    sweep: Sweep,
    inputs: Sequence[Array],
    mask: Array | None,
    numbers: Sequence[float],
    back: int,
    ahead: int,
    out: Array,
) -> None:
    (_, outer, length, inner), window = out.shape, back + ahead + 1
    pieces = -(-length // (_PIECE if inner == 1 else _PIECE // 16))
    piece = min(-(-length // (pieces * window)) * window, length)
    pieces = -(-length // piece)
    is_lonely = window > _HUGE and inner < ABREAST // 2
    form = _Form(sweep, len(inputs), inner == 1 and not is_lonely, 1 if is_lonely else ABREAST)
    leg = max(form.leg() // window, 1) * window
    cut = outer, length, inner, pieces, piece, leg, back, ahead, STRIP
    suffixes = min(window, piece) * len(sweep.start.outputs) * form.lanes
    _launch(_roll, form, cut, suffixes, False, None, mask, out, inputs, numbers)


def running(
    sweep: Sweep,
    inputs: Sequence[Array],
    mask: Array | None,
    numbers: Sequence[float],
    reverse: bool,
    out: Array,
) -> None:
    (_, outer, length, inner), fields = out.shape, len(sweep.start.outputs)
    is_plenty = outer >= 2 * ABREAST or outer * inner >= 8 * ABREAST
    piece = -(-length // (1 if is_plenty else -(-length // _PIECE)))
    pieces, form = -(-length // piece), _Form(sweep, len(inputs), inner == 1, ABREAST)
    shares = -(-threads.threads_for(4 * out.nbytes) // (outer * pieces))
    strips = -(-inner // (STRIP * shares)) * shares
    strip = -(-inner // (strips * ABREAST)) * ABREAST
    cut = outer, length, inner, pieces, piece, form.leg(), 0, 0, strip
    totals = np.empty(fields * outer * pieces * inner if pieces > 1 else 0, np.int64)
    if pieces > 1:
        _launch(_total, form, cut, fields * _CARRIED, reverse, totals, mask, out, inputs, numbers)
        launch(_accumulate, (sweep,), 1, totals, outer, pieces, inner, int(reverse))
    _launch(_run, form, cut, fields * _CARRIED, reverse, totals, mask, out, inputs, numbers)


class _Form(NamedTuple):
    sweep: Sweep
    inputs: int
    is_along_rows: bool
    lanes: int

    def leg(self) -> int:
        return _ROW_LEG if self.is_along_rows else _COLUMN_LEG


def _launch(
    body: Callable[..., None],
    form: _Form,
    sizes: tuple[int, ...],
    states: int,
    reverse: bool,
    totals: Array | None,
    mask: Array | None,
    out: Array,
    inputs: Sequence[Array],
    numbers: Sequence[float],
) -> None:
    """Run `body`, with room for `states` words of them."""
    cut = Cut(*[*sizes, 1])
    width = ABREAST if form.is_along_rows else min(cut.strip, cut.inner)
    cut = cut._replace(batch=1 + 4 * _PIECE // (cut.piece * width))
    tasks = -(-cut.outer * cut.pieces * cut.inner // width)
    workers = min(threads.threads_for(4 * out.nbytes), tasks)
    words = states + form.is_along_rows * (1 + len(inputs) + len(out)) * cut.staged()
    shared = room_for(workers, words), words, states, int(reverse), totals, mask, out
    launch(body, (form,), workers, *shared, *cut, *inputs, *numbers)


class _States(NamedTuple):
    """States in memory, field by field. Each field has `size` words."""

    sweep: Sweep
    memory: Pointer
    size: Value | int

    def get(self, index: Number, lanes: int | None, count: Value | None = None) -> list[Value]:
        return [place.load(lanes, count) for place in self._places(index)]

    def set(self, index: Number, state: list[Value], count: Value | None = None) -> None:
        for place, field in zip(self._places(index), state, strict=True):
            place.store(field, count)

    def _places(self, index: Number) -> list[Pointer]:
        fields = enumerate(self.sweep.start.outputs)
        return [(self.memory + self.size * i).view(field.dtype) + index for i, field in fields]


class _State:
    """A state in registers, which starts empty."""

    def __init__(self, sweep: Sweep, lanes: int | None) -> None:
        nothing = render(sweep.start, [as_value(0, node.dtype) for node in sweep.start.inputs])
        self._lanes = lanes
        self._fields = [Local(self._widened(field)) for field in nothing]

    def get(self) -> list[Value]:
        return [field.get() for field in self._fields]

    def set(self, state: list[Value]) -> None:
        for field, value in zip(self._fields, state, strict=True):
            field.set(self._widened(value))

    def _widened(self, value: Value) -> Value:
        return splat(value, self._lanes) if self._lanes else value


class _Call:
    """The arguments that `_launch` passes, as a kernel sees them."""

    def __init__(self, form: _Form, ticket: Pointer, *args: Any) -> None:
        self.form, self.ticket = form, ticket
        room, words, self.states, self.reverse, self.totals, self.mask, self.out, *rest = args
        self.room = own_room(ticket, room, words)
        self.cut, rest = Cut(*rest[: len(Cut._fields)]), rest[len(Cut._fields) :]
        self.inputs, self.numbers = rest[: form.inputs], rest[form.inputs :]

    def legs(self, results: int) -> Iterator[Leg]:
        cut = self.cut
        outs = [self.out + i * cut.outer * cut.length * cut.inner for i in range(results)]
        given = self.ticket, cut, Arrays(self.mask, self.inputs, outs), self.reverse
        if self.form.is_along_rows:
            return along_rows(*given, self.room + self.states)
        return down_columns(*given, self.form.lanes)

    def start(self, leg: Leg, step: Value) -> list[Value]:
        return render(self.form.sweep.start, leg.entry(step) + self.numbers)

    def finish(self, leg: Leg, step: Value, state: list[Value]) -> None:
        leg.write(step, render(self.form.sweep.finish, state + leg.entry(step) + self.numbers))


def _roll(form: _Form, *args: Any) -> None:
    call, sweep, lanes = _Call(form, *args), form.sweep, form.lanes
    back, ahead, fields = call.cut.back, call.cut.ahead, len(sweep.start.outputs)
    window, suffixes = back + ahead + 1, _States(sweep, call.room, lanes)
    for leg in call.legs(len(sweep.finish.outputs)):
        for block in span(0, leg.steps, window):
            steps, state = smaller(window, leg.steps - block), _State(sweep, lanes)
            suffixes.set((steps - 1) * fields * lanes, state.get())
            for done in span(1, window):
                i = window - 1 - done
                state.set(render(sweep.merge, call.start(leg, block + i - back) + state.get()))
                suffixes.set(smaller(i, steps - 1) * fields * lanes, state.get())
            state = _State(sweep, lanes)
            for i in span(0, steps):
                state.set(render(sweep.merge, state.get() + call.start(leg, block + i + ahead)))
                whole = render(sweep.merge, suffixes.get(i * fields * lanes, lanes) + state.get())
                call.finish(leg, block + i, whole)


def _run(form: _Form, *args: Any, writes: bool = True) -> None:
    call, sweep, lanes = _Call(form, *args), form.sweep, form.lanes
    cut, carried = call.cut, _States(sweep, call.room, _CARRIED)
    totals = _States(sweep, call.totals, cut.outer * cut.pieces * cut.inner)
    for leg in call.legs(writes * len(sweep.finish.outputs)):
        state = _State(sweep, lanes)
        with when(~leg.is_first):
            state.set(carried.get(leg.column, lanes))
        if writes:
            with when(leg.is_first & (cut.pieces > 1)):
                state.set(totals.get(leg.number, lanes, leg.used))
        for done in span(0, leg.steps):
            i = where(call.reverse != 0, leg.steps - 1 - done, done)
            state.set(render(sweep.merge, state.get() + call.start(leg, i)))
            if writes:
                call.finish(leg, i, state.get())
        carried.set(leg.column, state.get())
        if not writes:
            totals.set(leg.number, state.get(), leg.used)


def _total(form: _Form, *args: Any) -> None:
    _run(form, *args, writes=False)


def _accumulate(sweep: Sweep, ticket: Pointer, memory: Pointer, *sizes: Value) -> None:
    """Replace each piece's total with that of all the pieces before it."""
    outer, pieces, inner, reverse = sizes
    totals = _States(sweep, memory, outer * pieces * inner)
    for line in span(0, outer * inner):
        state = _State(sweep, None)
        for done in span(0, pieces):
            piece = where(reverse != 0, pieces - 1 - done, done)
            number = (line // inner * pieces + piece) * inner + line % inner
            total = totals.get(number, None)
            totals.set(number, state.get())
            state.set(render(sweep.merge, state.get() + total))
