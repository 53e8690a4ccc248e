"""Sums and maxima over the pixels that a table lists."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..interface import Array
from .chunks import claims
from .control import Local, span, when
from .jit import launch
from .memory import Pointer
from .values import WIDTH, Value, as_value, smaller, splat, where

_ROWS_PER_CHUNK = 2048


class _Form(NamedTuple):
    """Compile-time constants. They remove loops, whose overhead would dominate short rows."""

    lanes: int
    whole: bool  # A row's width is a multiple of `lanes`.
    narrow: bool  # A row fits in one vector.
    single: bool  # There is one tap.


class _Place(NamedTuple):
    """One vector of one row of the output."""

    row: Value
    source: Value  # Its offset in `images`, for the sample's first pixel.
    target: Value  # Its offset in `out`.
    present: Value | None  # Its number of entries, or None if it is full.


def window_sum(images: Array, table: Array, winners: Array | None, out: Array) -> None:
    _launch(_sum, images, table, winners, out)


def window_max(images: Array, table: Array, winners: Array, out: Array) -> None:
    _launch(_max, images, table, winners, out)


def _launch(body: Callable[..., None], images: Array, table: Array, *results: Any) -> None:
    out, taps = results[-1], table.shape[1]
    width = out.shape[2]
    lanes = WIDTH if width > WIDTH // 2 else WIDTH // 2 if width > WIDTH // 4 else WIDTH // 4
    lanes = 1 if width == 1 and body is _sum else lanes  # In one lane, a maximum would branch.
    form = _Form(lanes, width % lanes == 0, width <= lanes, taps == 1)
    workers = threads.threads_for(out.nbytes * taps // 4)  # Most pixels come from a cache.
    launch(body, (form,), workers, images, table, *results, taps, *images.shape, *out.shape[1:])


def _places(form: _Form, ticket: Pointer, *sizes: Value) -> Iterator[_Place]:
    samples, pixels, channels, rows, width = sizes
    pieces = (rows + (_ROWS_PER_CHUNK - 1)) // _ROWS_PER_CHUNK
    for chunk in claims(ticket, samples * pieces):
        sample, first = chunk // pieces, chunk % pieces * _ROWS_PER_CHUNK
        for row in span(first, smaller(first + _ROWS_PER_CHUNK, rows)):
            for column in [as_value(0)] if form.narrow else span(0, width, form.lanes):
                source, target = sample * pixels * channels, (sample * rows + row) * width
                count = None if form.whole else width - column
                yield _Place(row, source + column, target + column, count)


def _pixels(
    form: _Form, table: Pointer, row: Value, taps: Value, backwards: bool = False
) -> Iterator[Value]:
    for tap in [as_value(0)] if form.single else span(0, taps):
        pixel = table[row * taps + (taps - 1 - tap if backwards else tap)]
        with when(pixel >= 0, likely=True):
            yield pixel


def _sum(
    form: _Form,
    ticket: Pointer,
    images: Pointer,
    table: Pointer,
    winners: Pointer | None,
    out: Pointer,
    taps: Value,
    *sizes: Value,
) -> None:
    for row, source, target, count in _places(form, ticket, *sizes):
        total = Local(splat(out.dtype.type(0), form.lanes))
        for pixel in _pixels(form, table, row, taps):
            at = source + pixel * sizes[2]
            term = (images + at).load(form.lanes, count)
            if winners is not None:
                term = where((winners + at).load(form.lanes, count) == row.to(np.int32), term, 0)
            total.set(total.get() + term)
        (out + target).store(total.get(), count)


def _max(
    form: _Form,
    ticket: Pointer,
    images: Pointer,
    table: Pointer,
    winners: Pointer,
    out: Pointer,
    taps: Value,
    *sizes: Value,
) -> None:
    for row, source, target, count in _places(form, ticket, *sizes):
        best = Local(splat(out.dtype.type(-math.inf), form.lanes))
        winner = Local(splat(np.int32(-1), form.lanes))
        # Backwards, two comparisons find the first of equals or the last NaN.
        for pixel in _pixels(form, table, row, taps, backwards=True):
            value = (images + source + pixel * sizes[2]).load(form.lanes, count)
            wins = ~(value < best.get()) & (best.get() == best.get())
            best.set(where(wins, value, best.get()))
            winner.set(where(wins, pixel, winner.get()))
        (out + target).store(best.get(), count)
        (winners + target).store(winner.get(), count)
