"""Sweeps: results for each entry of a line, from the merged states of the entries around it.

A driver merges either a window that rolls along the line, or all the entries so far. It groups the
merges as it likes, but unlike a reduction's driver it keeps them in order: `earlier.merge(later)`.
No state is ever taken out of another, so an entry that has left a window leaves no trace.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ..expression import Expr, Function, as_expr, larger, variable, where
from .folds import Block, State
from .reducers import STATISTICS, DType

LEAST_DECAY = 2.0**-500
"""Over a gap, a variance's weights fall no further. After it, the result is a ratio of two such."""


class Entry(NamedTuple):
    """A place on a line."""

    exists: Expr  # False beyond the ends, where its state must change no other.
    valid: Expr
    position: Expr
    inputs: tuple[Expr, ...]


class Sweep(NamedTuple):
    """The functions that a driver calls. `numbers` are float64, and the same for all entries."""

    start: Function  # (exists, mask, position, *inputs, *numbers) -> state
    merge: Function  # (*earlier, *later) -> state
    finish: Function  # (*state, exists, mask, position, *inputs, *numbers) -> results


def _traced(
    dtypes: tuple[DType, ...],
    count: int,
    start: Callable[..., State],
    finish: Callable[..., tuple[Expr, ...]],
) -> Sweep:
    """Trace `start(entry, *numbers)` and `finish(state, entry, *numbers)` on `count` numbers.

    One more number comes before those: if it is not 0, a NaN in the first input hides an entry.
    """
    given = tuple(map(variable, (bool, bool, np.int64, *dtypes, *[np.float64] * (1 + count))))
    (exists, mask, position), inputs = given[:3], given[3 : 3 + len(dtypes)]
    skips_nan, *numbers = given[3 + len(dtypes) :]
    valid = exists & mask
    if inputs:
        valid = valid & ((inputs[0] == inputs[0]) | (skips_nan == 0))
    inputs = tuple(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs)
    own = start(entry := Entry(exists, valid, position, inputs), *numbers)
    first, second = (tuple(variable(field.dtype) for field in own.fields()) for _ in range(2))
    state = own.with_fields(iter(first))
    merged = state.merge(own.with_fields(iter(second)))
    return Sweep(
        Function(given, tuple(own.fields())),
        Function(first + second, tuple(merged.fields())),
        Function(first + given, finish(state, entry, *numbers)),
    )


def _count(entry: Entry) -> Expr:
    return where(entry.valid, np.float64(1), 0)


class _Alone(Block):
    """A block of one entry, whose rank is its position."""

    def fold(self, combine: str, term: Expr, identity: float) -> Expr:
        return term

    def tally(self, condition: Expr) -> Expr:
        return where(condition, np.float64(1), 0)

    def position(self, rank: Expr) -> Expr:
        return self.rank


class _Total(State):
    """A `Sum` of so few entries that its rounding errors are not worth keeping."""

    total: Expr

    @classmethod
    def of(cls, block: Block) -> Self:
        return cls(block.size(), block.sum(block.x))

    def merge(self, other: Self) -> "_Total":
        return _Total(self.count + other.count, self.total + other.total)

    def value(self) -> Expr:
        return self.total


class _Deviations(State):
    """`Moments` of so few entries that the first can be the centre.

    Then `squares` is at most `count + 1` times the spread, so that no more than that cancels.
    """

    centre: Expr
    drift: Expr
    squares: Expr

    @classmethod
    def of(cls, block: Block) -> Self:
        nothing = as_expr(-0.0, np.float64)  # Adding it takes no instruction.
        return cls(block.size(), block.sum(block.x), nothing, nothing)

    def merge(self, other: Self) -> "_Deviations":
        centre = where(self.count > 0, self.centre, other.centre)
        move = other.centre - centre
        drift = other.drift + other.count * move
        squares = self.squares + other.squares + move * (other.drift + drift)
        return _Deviations(self.count + other.count, centre, self.drift + drift, squares)

    def variance(self, ddof: Expr) -> Expr:
        scaled = larger(self.count * self.squares - self.drift * self.drift, 0)
        return scaled / (self.count * (self.count - ddof))


SHORT = 512
"""The longest window that takes those two states, which are twice as fast as the reducers' own."""

_OF_SHORT = {"sum": _Total, "mean": _Total, "var": _Deviations, "std": _Deviations}


@functools.cache
def statistic(name: str, dtype: DType, is_short: bool) -> Sweep:
    """Return a reducer's sweep. Its numbers are the least count, `fill` for fewer, and `ddof`.

    A position is counted from the entry that gets the result.
    """
    reduction: Any = STATISTICS[name].value
    kind: Any = _OF_SHORT.get(name) if is_short else None
    summarize = kind.of if kind else reduction.summarize

    def start(entry: Entry, *numbers: Expr) -> Any:
        (x,) = entry.inputs
        return summarize(_Alone(x, x, entry.valid, entry.position))

    def finish(state: State, entry: Entry, least: Expr, fill: Expr, ddof: Expr) -> tuple[Expr]:
        result = reduction.result(state, ddof)
        result = result - entry.position if name.startswith("arg") else result
        return (where(state.count >= least, result, fill.astype(result.dtype)),)

    return _traced((dtype,), 3, start, finish)


class _Count(State):
    def merge(self, other: Self) -> "_Count":
        return _Count(self.count + other.count)


@functools.cache
def count(*dtypes: DType) -> Sweep:
    """Return the number of valid entries. Its numbers are the least count and `fill` for fewer."""

    def finish(state: State, entry: Entry, least: Expr, fill: Expr) -> tuple[Expr]:
        return (where(state.count >= least, state.count, fill),)

    return _traced(dtypes, 2, lambda entry, *_: _Count(_count(entry)), finish)


class _Weights(State):
    """Weights that decay at each step, as they stand at the last valid entry, whose own is 1."""

    total: Expr
    lead: Expr  # The decay up to the first valid entry,
    inner: Expr  # from there to the last one,
    tail: Expr  # and after that. With no valid entry, `lead` and `tail` are each all of it.

    @classmethod
    def of(cls, entry: Entry, decay: Expr, *rest: Expr) -> Self:
        count, decay = _count(entry), where(entry.exists, decay, 1)
        return cls(count, count, decay, as_expr(1, np.float64), where(entry.valid, 1, decay), *rest)

    def joined(self, other: Self, least_decay: float) -> tuple[list[Expr], Expr]:
        """Return the merged fields of this class, and the part of the weight that is `self`'s."""
        gap = larger(self.tail * other.lead, least_decay)
        has_own, has_later = self.count > 0, other.count > 0
        decay = where(has_later, gap * other.inner, 1)
        total = (own := self.total * decay) + other.total
        lead, tail = where(has_own, self.lead, gap), where(has_later, other.tail, gap)
        inner = where(has_own, self.inner * decay, other.inner)
        return [self.count + other.count, total, lead, inner, tail], own / larger(total, 1)


def _between(a: Expr, b: Expr, part: Expr) -> Expr:
    """Return the point that lies `part` of the way from `a` to `b`. An infinite end prevails."""
    apart = a * (1 - part) + b * larger(part, 2.0**-1022)  # Also if only `b - a` overflows.
    return where(abs(b - a) < math.inf, a + (b - a) * part, apart)


class _WeightedMean(_Weights):
    mean: Expr

    def merge(self, other: Self) -> "_WeightedMean":
        weights, own = self.joined(other, 0)
        return _WeightedMean(*[*weights, _between(other.mean, self.mean, own)])


class _WeightedMoments(_Weights):
    last: Expr  # The last valid entry. Measured from there, data far from zero loses nothing.
    offset: Expr  # The mean, less that.
    spread: Expr  # The mean squared deviation.
    pairs: Expr  # The chance that two draws are of different entries, which corrects the bias.

    def merge(self, other: Self) -> "_WeightedMoments":
        weights, own = self.joined(other, LEAST_DECAY)
        gap, later = (self.last - other.last) + (self.offset - other.offset), 1 - own
        last = where(other.count > 0, other.last, self.last)
        offset = where(other.count > 0, other.offset + gap * own, self.offset)
        spread = own * self.spread + (later * other.spread + (own * gap) * (later * gap))
        pairs = own * own * self.pairs + later * (later * other.pairs + 2 * own)
        return _WeightedMoments(*[*weights, last, offset, spread, pairs])


@functools.cache
def weighted(name: str, dtype: DType) -> Sweep:
    """Return the exponentially weighted "mean", or the unbiased "var" or "std".

    Its numbers are the least count, `fill` for fewer, and the weights' decay in one step.
    """

    def start(entry: Entry, least: Expr, fill: Expr, decay: Expr) -> State:
        x, zero = where(entry.valid, entry.inputs[0], 0), as_expr(0, np.float64)
        if name == "mean":
            return _WeightedMean.of(entry, decay, x)
        return _WeightedMoments.of(entry, decay, x, zero, x - x, zero)  # An infinity gives NaN.

    def finish(state: Any, entry: Entry, least: Expr, fill: Expr, decay: Expr) -> tuple[Expr]:
        result = state.mean if name == "mean" else state.spread / state.pairs
        return (where(state.count >= least, np.sqrt(result) if name == "std" else result, fill),)

    return _traced((dtype,), 3, start, finish)


class _Latest(State):
    value: Expr  # Of the last valid entry.
    age: Expr  # How many entries follow that, or with none, how many there are.

    @classmethod
    def of(cls, entry: Entry, *numbers: Expr) -> Self:
        age = where(entry.exists & ~entry.valid, np.float64(1), 0)
        return cls(_count(entry), entry.inputs[0], age)

    def merge(self, other: Self) -> "_Latest":
        is_newer = other.count > 0
        value, age = where(is_newer, other.value, self.value), where(is_newer, 0, self.age)
        return _Latest(self.count + other.count, value, age + other.age)

    def is_within(self, limit: Expr) -> Expr:
        return (self.count > 0) & (self.age <= limit)


@functools.cache
def latest(dtype: DType, with_age: bool = False) -> Sweep:
    """Return the last valid entry, and perhaps how far back it is.

    Its numbers are a limit to that distance, and the `fill` for both beyond it.
    """

    def finish(state: _Latest, entry: Entry, limit: Expr, fill: Expr) -> tuple[Expr, ...]:
        results = (state.value, state.age)[: 1 + with_age]
        return tuple(where(state.is_within(limit), x, fill.astype(x.dtype)) for x in results)

    return _traced((dtype,), 2, _Latest.of, finish)


@functools.cache
def interpolation(dtype: DType) -> Sweep:
    """Return the point on the line from the last valid entry to the next.

    Its further inputs are that next entry and how far ahead it is, or NaN if there is none. Its
    numbers are those of `latest`.
    """

    def finish(state: _Latest, entry: Entry, limit: Expr, fill: Expr) -> tuple[Expr]:
        x, following, ahead = entry.inputs
        point = _between(state.value, following, state.age / (state.age + ahead))
        is_filled = state.is_within(limit) & (ahead < math.inf)
        return (where(entry.valid, x, where(is_filled, point, fill)),)

    return _traced((dtype,) * 3, 2, _Latest.of, finish)


class _Affine(State):
    """The function `y -> factor * y + term`, in which a factor of 0 drops even a NaN."""

    factor: Expr
    term: Expr

    def merge(self, other: Self) -> "_Affine":
        term = where(other.factor == 0, other.term, other.factor * self.term + other.term)
        return _Affine(self.count + other.count, self.factor * other.factor, term)


@functools.cache
def recurrence() -> Sweep:
    """Return `y[i] = terms[i] + factors[i] * y[i - 1]`, from those two float64 inputs."""

    def start(entry: Entry) -> State:
        term, factor = entry.inputs
        return _Affine(_count(entry), where(entry.valid, factor, 1), where(entry.valid, term, 0))

    return _traced((np.dtype(np.float64),) * 2, 0, start, lambda state, _: (state.term,))
