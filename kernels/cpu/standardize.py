"""Group normalization and its gradient. A group's passes run back to back, while it is cached."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..interface import Array, Norm
from .control import Local, span
from .jit import launch
from .memory import Pointer, first_lanes
from .runs import claimed_rows, run
from .values import WIDTH, Number, Value, as_value, call, shuffle, smaller, splat, where


def standardize(norm: Norm, x: Array, weight: Array, bias: Array, out: Array) -> None:
    _launch(_standardize, norm, 1, x, weight, bias, out)


def standardize_gradient(
    norm: Norm, x: Array, weight: Array, grad: Array, length: int, sums: Array, out: Array
) -> None:
    _launch(_gradient, norm, length, x, weight, grad, *sums, out)


def _launch(body: Callable[..., None], norm: Norm, length: int, x: Array, *arrays: Array) -> None:
    samples, pixels, channels = x.shape
    sizes = length, samples, None if pixels == 1 else pixels, channels, channels // norm.groups
    workers = threads.threads_for(3 * x.nbytes)
    launch(body, (norm.centred,), workers, x, *arrays, norm.epsilon, *sizes)


class _Column(NamedTuple):
    """Up to 16 neighbouring channels, which make one vector at each pixel."""

    channel: Value
    present: Value | None  # How many there are, or None if 16.

    def load(self, array: Pointer) -> Value:
        return (array + self.channel).load(WIDTH, self.present).to(np.float64)

    def store(self, array: Pointer, value: Value) -> None:
        (array + self.channel).store(value, self.present)


class _Bundle(NamedTuple):
    """One group of one sample, or as many narrow groups as fill the lanes.

    A mean is a float64 vector, in which each lane holds the mean of that lane's group.
    """

    piece: Value  # Which run of `length` samples it is in.
    start: Value  # Of the sample.
    ends: tuple[Value, Value]  # Of its channels.
    pixels: Value | None  # None stands for 1, which needs no loop.
    channels: Value
    width: Value  # Channels in a group.
    team: Value  # How many neighbouring lanes belong to the same group.

    def columns(self) -> Iterator[_Column]:
        return (_Column(*lanes) for lanes in run(*self.ends))

    def rows(self) -> Iterator[Value]:
        if self.pixels is None:
            return iter([self.start])
        return span(self.start, self.start + self.pixels * self.channels, self.channels)

    def means(self, count: int, terms: Callable[[_Column, Value], Sequence[Value]]) -> list[Value]:
        """Return each group's means of the `count` values that `terms(column, row)` gives."""
        totals = [Local(splat(0.0)) for _ in range(count)]
        for column in self.columns():
            for row in self.rows():
                for total, term in zip(totals, terms(column, row), strict=True):
                    if column.present is not None:
                        term = where(first_lanes(column.present), term, 0)
                    total.set(total.get() + term)
        size = self.width if self.pixels is None else self.width * self.pixels
        return [self._within_teams(total.get()) / size for total in totals]

    def _within_teams(self, total: Value) -> Value:
        for distance in (1, 2, 4, 8):
            others = shuffle(total, total, [lane ^ distance for lane in range(WIDTH)])
            total = where(self.team > distance, total + others, total)
        return total

    def centre(self, x: Pointer, centred: bool) -> Number:
        return self.means(1, lambda column, row: [column.load(x + row)])[0] if centred else 0.0


def _bundles(ticket: Pointer, *sizes: Any) -> Iterator[_Bundle]:
    """Loop over this thread's share. It takes all the samples of a piece, in their order."""
    length, samples, pixels, channels, width = sizes
    team = where(as_value(WIDTH) % width == 0, width, WIDTH)
    step = where(team < WIDTH, WIDTH, width)
    # Bundles that interleave in memory stay on one thread.
    reach, depth = (step, length) if pixels is None else (channels, length * pixels)
    across = (channels + reach - 1) // reach
    for task in claimed_rows(ticket, (samples + length - 1) // length * across, reach * depth):
        piece, left = task // across, task % across * reach
        for sample in span(piece * length, smaller((piece + 1) * length, samples)):
            start = sample * (channels if pixels is None else pixels * channels)
            for first in span(left, left + reach, step):
                ends = first, smaller(first + step, channels)
                yield _Bundle(piece, start, ends, pixels, channels, width, team)


def _standardize(
    centred: bool,
    ticket: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    epsilon: Value,
    *sizes: Value | None,
) -> None:
    def write(bundle: _Bundle) -> None:
        mean = bundle.centre(x, centred)

        def squares(column: _Column, row: Value) -> list[Value]:
            deviation = column.load(x + row) - mean
            return [deviation * deviation]

        scale = 1 / call("sqrt", bundle.means(1, squares)[0] + epsilon)
        for column in bundle.columns():
            w, b = column.load(weight), column.load(bias)
            for row in bundle.rows():
                column.store(out + row, (column.load(x + row) - mean) * scale * w + b)

    for bundle in _bundles(ticket, *sizes):
        write(bundle)


def _gradient(
    centred: bool,
    ticket: Pointer,
    x: Pointer,
    weight: Pointer,
    grad: Pointer,
    weight_sums: Pointer,
    bias_sums: Pointer,
    out: Pointer,
    epsilon: Value,
    *sizes: Value | None,
) -> None:
    def write(bundle: _Bundle) -> None:
        mean = bundle.centre(x, centred)

        def moments(column: _Column, row: Value) -> list[Value]:
            deviation = column.load(x + row) - mean
            g = column.load(grad + row) * column.load(weight)
            return [deviation * deviation, g * deviation, g]

        variance, covariance, shift = bundle.means(3, moments)
        scale = 1 / call("sqrt", variance + epsilon)
        mean_gy = covariance * scale
        sums = [array + bundle.piece * bundle.channels for array in (weight_sums, bias_sums)]
        for column in bundle.columns():
            w, totals = column.load(weight), [Local(column.load(array)) for array in sums]
            for row in bundle.rows():
                y, g = (column.load(x + row) - mean) * scale, column.load(grad + row)
                column.store(out + row, scale * (g * w - (shift if centred else 0) - y * mean_gy))
                for total, term in zip(totals, (g * y, g), strict=True):
                    total.set(total.get() + term)
            for array, total in zip(sums, totals, strict=True):
                column.store(array, total.get())

    for bundle in _bundles(ticket, *sizes):
        write(bundle)
