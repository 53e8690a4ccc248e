"""What a slice is boiled down to, on the way to a statistic, a gradient or a softmax.

A reducer summarises a block as a state, and merges a state with that of the entries after it. A
state is a tuple whose first field counts the valid entries, as a float64.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import maths
from .blocks import Block, Entries, Fold
from .values import Value, fence, larger, opaque, smaller, where, zeros_like

State: TypeAlias = tuple[Value, ...]

MOST_FIELDS = 6


class Reducer(NamedTuple):
    summarise: Callable[[Block], State]
    merge: Callable[[State, State], State]


def _tally(test: Callable[[Entries], Value]) -> Fold:
    return Fold(test, np.int32(0))


def _total(term: Callable[[Entries], Value]) -> Fold:
    return Fold(lambda e: where(e.valid, term(e), 0), np.float64(0))


def _real(entries: Entries) -> Value:
    return entries.x if entries.x.dtype.kind == "f" else entries.x.to(np.float64)


def _real_type(block: Block) -> np.dtype[Any]:
    return block.dtype if block.dtype.kind == "f" else np.dtype(np.float64)


def square(x: Value) -> Value:
    return x * x


def _counted(block: Block, *folds: Fold) -> State:
    count, *others = block.fold(_tally(lambda e: e.valid), *folds)
    return count.to(np.float64), *others


def add_exactly(a: Value, b: Value) -> tuple[Value, Value]:
    """Return `a + b` and its rounding error (Knuth's two-sum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def corrected(total: Value, error: Value) -> Value:
    """Add to a total its rounding error, which is NaN if the total is infinite."""
    return where(error == error, total + error, total)


def sum_of(term: Callable[[Entries], Value]) -> Reducer:
    """(count, total, the total's rounding error)."""

    def summarise(block: Block) -> State:
        count, total = _counted(block, _total(term))
        return count, total, zeros_like(total)

    def merge(a: State, b: State) -> State:
        total, error = add_exactly(a[1], b[1])
        return a[0] + b[0], total, a[2] + b[2] + error

    return Reducer(summarise, merge)


def integers(term: Callable[[Entries], Value], identity: int, combine: Any) -> Reducer:
    """(count, the terms combined as int64, which wraps)."""
    fold = Fold(lambda e: where(e.valid, term(e), identity), np.int64(identity), combine)
    return Reducer(
        lambda block: _counted(block, fold), lambda a, b: (a[0] + b[0], combine(a[1], b[1]))
    )


def _moments(block: Block) -> State:
    # Any shift near the mean will do, so this sum may be rough. It is scaled so as not to overflow.
    real = _real_type(block)
    rough = Fold(lambda e: where(e.valid, _real(e), 0) * 2.0**-10, real.type(0))
    count, total = _counted(block, rough)
    shift = (total / larger(count, 1) * 2.0**10).to(real)

    def deviation(entries: Entries) -> Value:
        return where(entries.valid, _real(entries), shift).to(np.float64) - shift

    zero = np.float64(0)
    drift, squares = block.fold(Fold(deviation, zero), Fold(lambda e: square(deviation(e)), zero))
    offset = drift / larger(count, 1)
    return count, shift.to(np.float64), offset, squares - drift * offset, zeros_like(count)


def _merge_moments(a: State, b: State) -> State:
    """Chan, Golub and LeVeque's update."""
    count = a[0] + b[0]
    shift = where(a[0] > 0, a[1], b[1])
    gap = where(b[0] > 0, (b[1] - shift) + (b[2] - a[2]), 0)
    move = gap * (b[0] / larger(count, 1))
    squares, error = add_exactly(a[3], b[3] + a[0] * move * gap)
    return count, shift, a[2] + move, squares, a[4] + b[4] + error


MOMENTS = Reducer(_moments, _merge_moments)
"""(count, shift, offset, squared deviations, their rounding error).

The mean is shift + offset, so that data far from zero loses nothing when two means are subtracted.
"""


def squared_deviations(moments: State) -> Value:
    return larger(corrected(*moments[3:]), 0)


def _extreme(block: Block, largest: bool, as_real: bool = False) -> State:
    """Return the count and the extreme, which is NaN if a valid entry is."""
    dtype = _real_type(block) if as_real else block.dtype
    ends = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    worst = dtype.type(ends[not largest])

    def candidate(entries: Entries) -> Value:
        return fence(where(entries.valid, entries.x.to(dtype), worst))

    best = Fold(candidate, worst, larger if largest else smaller)
    if dtype.kind != "f":
        return _counted(block, best)
    count, extreme, nans = _counted(block, best, _tally(lambda e: candidate(e) != candidate(e)))
    return count, where(nans > 0, math.nan, extreme)


def _beats(a: Value, b: Value, largest: bool) -> Value:
    """Return whether `a` is more extreme than `b`. NaN is the most extreme of all."""
    return (b == b) & ~(a <= b if largest else a >= b)


def holds(entries: Entries, extreme: Value) -> Value:
    """Return which of the valid entries are a slice's extreme."""
    return (entries.x == extreme) | (entries.x != entries.x)


def extremes(largest: bool) -> Reducer:
    """(count, extreme)."""
    return Reducer(
        lambda block: _extreme(block, largest),
        lambda a, b: (a[0] + b[0], where(_beats(b[1], a[1], largest), b[1], a[1])),
    )


def positions(largest: bool) -> Reducer:
    """(count, extreme, where it first is)."""

    def summarise(block: Block) -> State:
        count, extreme = _extreme(block, largest)
        nowhere = np.int32(2**31 - 1)
        (first,) = block.fold(
            Fold(
                lambda e: where(
                    e.valid, where(holds(e, extreme), e.position, nowhere - 1), nowhere
                ),
                nowhere,
                smaller,
            )
        )
        return count, extreme, first.to(np.int64) + block.first

    def merge(a: State, b: State) -> State:
        later = (a[0] == 0) | _beats(b[1], a[1], largest)
        return a[0] + b[0], where(later, b[1], a[1]), where(later, b[2], a[2])

    return Reducer(summarise, merge)


def ties(largest: bool) -> Reducer:
    """(count, extreme, how many entries hold it)."""

    def summarise(block: Block) -> State:
        count, extreme = _extreme(block, largest)
        (tied,) = block.fold(
            _tally(lambda e: where(e.valid, holds(e, extreme), opaque(0, np.int32)))
        )
        return count, extreme, tied.to(np.float64)

    def merge(a: State, b: State) -> State:
        earlier, later = _beats(a[1], b[1], largest), _beats(b[1], a[1], largest)
        tied = where(later, 0, a[2]) + where(earlier, 0, b[2])
        return a[0] + b[0], where(later, b[1], a[1]), tied

    return Reducer(summarise, merge)


def _shift(peak: Value) -> Value:
    return where(peak == -math.inf, 0, peak)


def _exponentials(block: Block) -> State:
    count, peak = _extreme(block, True, as_real=True)
    shift = _shift(peak)
    (total,) = block.fold(_total(lambda e: maths.exp(_real(e) - shift)))
    return count, peak, total


def _merge_exponentials(a: State, b: State) -> State:
    later = _beats(b[1], a[1], True)
    peak, other = where(later, b[1], a[1]), where(later, a[1], b[1])
    scale = maths.exp(other.to(np.float64) - _shift(peak))
    return a[0] + b[0], peak, where(later, a[2] * scale + b[2], a[2] + b[2] * scale)


EXPONENTIALS = Reducer(_exponentials, _merge_exponentials)
"""(count, largest value, sum of exp(x - largest))."""


SPECIAL_FACTORS: list[Callable[[Value], Value]] = [
    lambda x: x == 0,
    lambda x: abs(x) == math.inf,
    lambda x: x != x,
]


def _factor(entries: Entries) -> Value:
    return fence(where(entries.valid, entries.x, 1))


def _factors(block: Block) -> State:
    def parts(entries: Entries) -> tuple[Value, Value]:
        return maths.split(_factor(entries).to(np.float64))

    def special(test: Callable[[Value], Value]) -> Fold:
        return _tally(lambda e: test(_factor(e)))

    count, fraction, exponent, *specials = _counted(
        block,
        Fold(lambda e: parts(e)[0], np.float64(1), operator.mul),
        Fold(lambda e: parts(e)[1], np.int32(0)),
        *map(special, SPECIAL_FACTORS),
    )
    fraction, carry = maths.split(fraction)
    return count, fraction, *(n.to(np.int64) for n in (exponent + carry, *specials))


def _merge_factors(a: State, b: State) -> State:
    fraction, carry = maths.split(a[1] * b[1])
    return a[0] + b[0], fraction, a[2] + b[2] + carry, *map(operator.add, a[3:], b[3:])


FACTORS = Reducer(_factors, _merge_factors)
"""(count, fraction, exponent, zeros, infinities, NaNs) of a product.

Plain lanes would not do: one might overflow while another holds a zero, and make NaN.
"""


def product(fraction: Value, exponent: Value, zeros: Value, infs: Value, nans: Value) -> Value:
    """Put a product together from the fields of `FACTORS`."""
    size = where(zeros > 0, 0.0, 1.0) * where(infs > 0, math.inf, 1.0)
    ordinary = where(zeros + infs > 0, fraction * size, maths.join(fraction, exponent))
    return where(nans > 0, math.nan, ordinary)
