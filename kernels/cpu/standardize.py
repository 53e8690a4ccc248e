"""Group normalization and its gradient. A group's passes run back to back, while it is cached.

Float32 is computed in float32, from the deviations from a first estimate of the mean. A group whose
moments show that this lacks the range or the digits is done again in float64.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import threads
from ..interface import Array, Norm
from .chunks import claimed_rows
from .control import Local, span, when
from .jit import launch
from .memory import Pointer, first_lanes
from .runs import run
from .values import (
    WIDTH,
    Value,
    as_value,
    call,
    current,
    fold_lanes,
    shuffle,
    smaller,
    splat,
    where,
)

T = TypeVar("T")

_PAIR = 2 * WIDTH
_BLOCK = 16  # Terms that a lane adds up before it hands them to a float64 total.
# Between these, float32 holds the products of a deviation, a gradient and a scale.
_VARIANCES, _GRADIENTS = (2.0**-40, 2.0**40), (2.0**-70, 2.0**40)


def standardize(norm: Norm, x: Array, weight: Array, bias: Array, out: Array) -> None:
    _launch(_standardize, norm, 1, x, weight, bias, out)


def standardize_gradient(
    norm: Norm, x: Array, weight: Array, grad: Array, length: int, sums: Array, out: Array
) -> None:
    _launch(_gradient, norm, length, x, weight, grad, *sums, out)


def _launch(body: Callable[..., None], norm: Norm, length: int, x: Array, *arrays: Array) -> None:
    samples, pixels, channels = x.shape
    width = channels // norm.groups
    sizes = length, samples, None if pixels == 1 else pixels, channels, width
    workers = threads.threads_for(3 * x.nbytes)
    # Down the pixels, the hardware fetches cache lines in pairs, so it pays to use both.
    is_paired = pixels > 1 and channels >= _PAIR and (width > _PAIR or _PAIR % width == 0)
    launch(
        body,
        (norm.centred, is_paired and x.itemsize == 4),
        workers,
        x,
        *arrays,
        norm.epsilon,
        *sizes,
    )


class _Column(NamedTuple):
    """Neighbouring channels, which make one vector at each pixel."""

    channel: Value
    present: Value | None  # How many there are, or None if they fill the lanes.
    dtype: np.dtype[Any]
    lanes: int

    def load(self, array: Pointer) -> Value:
        return (array + self.channel).load(self.lanes, self.present).to(self.dtype)

    def store(self, array: Pointer, value: Value) -> None:
        (array + self.channel).store(value, self.present)

    def prefetch(self, array: Pointer) -> None:
        """Start a fetch for a later pass, so that memory stays busy while this one computes."""
        if self.lanes == WIDTH:  # The hardware does better with pairs of lines.
            (array + self.channel).prefetch()


class _Bundle(NamedTuple):
    """One group of one sample, or as many narrow groups as fill the lanes.

    A mean is a vector, in which each lane holds the mean of that lane's group.
    """

    dtype: np.dtype[Any]  # Of the arithmetic.
    lanes: int
    piece: Value  # Which run of `length` samples it is in.
    start: Value  # Of the sample.
    ends: tuple[Value, Value]  # Of its channels.
    pixels: Value | None  # None stands for 1, which needs no loop.
    channels: Value
    width: Value  # Channels in a group.
    team: Value  # How many neighbouring lanes belong to the same group.

    def columns(self, first: Value, last: Value) -> Iterator[_Column]:
        return (_Column(*place, self.dtype, self.lanes) for place in run(first, last, self.lanes))

    def later(self, row: Value) -> Value:
        """Return the same row of the next bundle, which may be the next sample's first."""
        size = self.channels if self.pixels is None else self.pixels * self.channels
        return row + (where(self.ends[1] < self.channels, self.ends[1], size) - self.ends[0])

    def down(self, count: int, terms: Callable[[Value], Sequence[Value]]) -> Sequence[Value]:
        """Return the sums over the pixels of the `count` values that `terms(row)` gives."""
        if self.pixels is None:
            return terms(self.start)
        ends = self.start, self.start + self.pixels * self.channels
        rows = functools.partial(span, step=self.channels)
        return self._sums(count, terms, rows, ends, self.channels)

    def means(self, count: int, terms: Callable[[_Column, Value], Sequence[Value]]) -> list[Value]:
        """Return each group's means of the `count` values that `terms(column, row)` gives."""

        def of_column(column: _Column) -> Sequence[Value]:
            sums = self.down(count, functools.partial(terms, column))
            if column.present is None:
                return sums
            return [where(first_lanes(column.present, self.lanes), total, 0) for total in sums]

        totals = self._sums(count, of_column, self.columns, self.ends, as_value(self.lanes))
        size = self.width if self.pixels is None else self.width * self.pixels
        return [self._within_teams(total) / size.to(self.dtype) for total in totals]

    def _sums(
        self,
        count: int,
        terms: Callable[[T], Sequence[Value]],
        loop: Callable[[Value, Value], Iterator[T]],
        ends: tuple[Value, Value],
        step: Value,
    ) -> list[Value]:
        """Sum over `loop(*ends)` by blocks, so that the error does not grow with the length."""
        totals = [Local(splat(0.0, self.lanes)) for _ in range(count)]
        for first in span(*ends, _BLOCK * step):
            parts = [Local(splat(self.dtype.type(0), self.lanes)) for _ in totals]
            for place in loop(first, smaller(first + _BLOCK * step, ends[1])):
                for part, term in zip(parts, terms(place), strict=True):
                    part.set(part.get() + term)
            for total, part in zip(totals, parts, strict=True):
                total.set(total.get() + part.get())
        return [total.get().to(self.dtype) for total in totals]

    def _within_teams(self, total: Value) -> Value:
        for distance in (1 << bit for bit in range(self.lanes.bit_length() - 1)):
            others = shuffle(total, total, [lane ^ distance for lane in range(self.lanes)])
            total = where(self.team > distance, total + others, total)
        return total

    def estimate(self, x: Pointer, centred: bool) -> Value:
        """Return the mean, to rounding, or 0 unless `centred`."""
        if not centred:
            return splat(self.dtype.type(0), self.lanes)
        return self.means(1, lambda column, row: [column.load(x + row)])[0]

    def write(self, attempt: "_Attempt") -> None:
        """Finish `attempt` in this dtype if every group is sound, or else redo it in float64."""
        sound, finish = attempt(self)
        if self.dtype == np.float64:
            finish()
            return
        absent = ~first_lanes(smaller(self.ends[1] - self.ends[0], self.lanes), self.lanes)
        all_sound = fold_lanes(operator.and_, sound | absent)
        with when(all_sound, likely=True):
            finish()
        with when(~all_sound, likely=False):
            self._replace(dtype=np.dtype(np.float64)).write(attempt)


_Attempt = Callable[[_Bundle], tuple[Value, Callable[[], None]]]
"""Takes the moments. Returns in which lanes float32 would do, and a call that writes the result."""


class _Scaling(NamedTuple):
    """How a group is standardised. Its mean is `estimate + rest`, which one float may not hold."""

    estimate: Value
    rest: Value
    scale: Value
    sound: Value

    @staticmethod
    def of(estimate: Value, rest: Value, square: Value, epsilon: Value) -> "_Scaling":
        """`rest` and `square` are the means of the deviations from `estimate` and their squares."""
        variance = square - rest * rest
        variance = where(variance < 0, 0, variance)
        padded = variance + epsilon.to(variance.dtype)
        sound = _within(variance, _VARIANCES) & _within(padded, _VARIANCES)
        return _Scaling(estimate, rest, 1 / call("sqrt", padded), sound & (rest * rest <= variance))

    def __call__(self, x: Value) -> Value:
        return (x - self.estimate - self.rest) * self.scale


def _within(value: Value, limits: tuple[float, float]) -> Value:
    return (value >= limits[0]) & (value <= limits[1])


def _bundles(
    ticket: Pointer, dtype: np.dtype[Any], is_paired: bool, *sizes: Any
) -> Iterator[_Bundle]:
    """Loop over this thread's share. It takes all the samples of a piece, in their order."""
    length, samples, pixels, channels, width = sizes
    lanes = _PAIR if is_paired and current.has_avx512 else WIDTH  # Else registers run out.
    team = where(as_value(lanes) % width == 0, width, lanes)
    step = where(team < lanes, lanes, width)
    # Bundles that interleave in memory stay on one thread.
    reach, depth = (step, length) if pixels is None else (channels, length * pixels)
    across = (channels + reach - 1) // reach
    for task in claimed_rows(ticket, (samples + length - 1) // length * across, reach * depth):
        piece, left = task // across, task % across * reach
        for sample in span(piece * length, smaller((piece + 1) * length, samples)):
            start = sample * (channels if pixels is None else pixels * channels)
            for first in span(left, left + reach, step):
                ends = first, smaller(first + step, channels)
                yield _Bundle(dtype, lanes, piece, start, ends, pixels, channels, width, team)


def _standardize(
    centred: bool,
    is_paired: bool,
    ticket: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    epsilon: Value,
    *sizes: Value | None,
) -> None:
    def attempt(bundle: _Bundle) -> tuple[Value, Callable[[], None]]:
        estimate = bundle.estimate(x, centred)

        def moments(column: _Column, row: Value) -> list[Value]:
            column.prefetch(out + row)
            deviation = column.load(x + row) - estimate
            return [deviation, deviation * deviation]

        rest, square = bundle.means(2, moments)
        scaling = _Scaling.of(estimate, rest if centred else estimate, square, epsilon)

        def entries(column: _Column, row: Value) -> list[Value]:
            column.prefetch(x + bundle.later(row))
            y = scaling(column.load(x + row))
            column.store(out + row, y * column.load(weight) + column.load(bias))
            return []

        def finish() -> None:
            for column in bundle.columns(*bundle.ends):
                bundle.down(0, functools.partial(entries, column))

        return scaling.sound, finish

    for bundle in _bundles(ticket, x.dtype, is_paired, *sizes):
        bundle.write(attempt)


def _gradient(
    centred: bool,
    is_paired: bool,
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
    def attempt(bundle: _Bundle) -> tuple[Value, Callable[[], None]]:
        estimate = bundle.estimate(x, centred)

        def moments(column: _Column, row: Value) -> list[Value]:
            column.prefetch(out + row)
            deviation = column.load(x + row) - estimate
            g = column.load(grad + row) * column.load(weight)
            return [deviation, g, deviation * deviation, g * deviation, abs(g)]

        rest, shift, square, product, size = bundle.means(5, moments)
        rest, shift = (rest, shift) if centred else (estimate, estimate)
        scaling = _Scaling.of(estimate, rest, square, epsilon)
        slope = (product - rest * shift) * scaling.scale

        def entries(column: _Column, row: Value) -> list[Value]:
            column.prefetch(x + bundle.later(row))
            column.prefetch(grad + bundle.later(row))
            y, g = scaling(column.load(x + row)), column.load(grad + row)
            column.store(out + row, scaling.scale * (g * column.load(weight) - shift - y * slope))
            return [g * y, g]

        def finish() -> None:
            sums = [array + bundle.piece * bundle.channels for array in (weight_sums, bias_sums)]
            for column in bundle.columns(*bundle.ends):
                totals = bundle.down(2, functools.partial(entries, column))
                for array, total in zip(sums, totals, strict=True):
                    column.store(array, column.load(array) + total)

        return scaling.sound & (_within(size, _GRADIENTS) | (size == 0)), finish

    for bundle in _bundles(ticket, x.dtype, is_paired, *sizes):
        bundle.write(attempt)
