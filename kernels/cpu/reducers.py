"""The statistics that plug into the reduction driver.

A reducer summarises a block as a state, merges two states, and turns the last one into a result.
A state is a tuple of one type whose first field counts the valid entries. `zero` has that type: a
scalar when the lanes run along one slice, and lanes when each belongs to a slice of its own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..interface import Statistic
from .blocks import Block, look_ahead, read
from .jit import inline
from .lanes import select, settle, spread

State: TypeAlias = tuple[Any, ...]


class Reducer(NamedTuple):
    name: str
    empty: State
    summarise: Callable[[Block, Any], State]
    merge: Callable[[State, State], State]
    finish: Callable[[State, float, bool], Any]


@inline
def _add_exactly(a: Any, b: Any) -> tuple[Any, Any]:
    """Return `a + b` and its rounding error (Knuth's two-sum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


@inline
def _corrected(total: Any, error: Any) -> Any:
    # An infinite total has a NaN for its error.
    return select(error == error, total + error, total)


# Sums: (count, total, the total's rounding error).


@inline
def _add_up(block: Block, zero: Any, square: bool, last_pass: bool) -> State:
    counts, totals = spread(np.int32(0)), spread(zero)
    for i in range(block.reads):
        values, valid = read(block, i, zero)
        counts = select(valid, counts + 1, counts)
        totals = select(valid, totals + (values * values if square else values), totals)
        if last_pass:
            look_ahead(block, i)
    return settle(counts, zero), settle(totals, zero), zero


@inline
def _sum_values(block: Block, zero: Any) -> State:
    return _add_up(block, zero, False, True)


@inline
def _sum_squares(block: Block, zero: Any) -> State:
    return _add_up(block, zero, True, True)


@inline
def _merge_sums(a: State, b: State) -> State:
    total, error = _add_exactly(a[1], b[1])
    return a[0] + b[0], total, a[2] + b[2] + error


@inline
def _finish_sum(state: State, ddof: float, average: bool) -> Any:
    count, total, error = state
    total = _corrected(total, error)
    return select(average, total / count, total)


# Moments: (count, shift, offset, squared deviations, their rounding error). The mean is kept as
# shift + offset, so that data far from zero loses nothing when two means are subtracted.


@inline
def _moments(block: Block, zero: Any) -> State:
    count, total, _ = _add_up(block, zero, False, False)
    divisor = select(count > 0, count, 1.0)
    shift = total / divisor
    drifts = squares = spread(zero)
    for i in range(block.reads):  # The block is still in the cache.
        values, valid = read(block, i, zero)
        deviations = select(valid, values - shift, 0.0)
        drifts, squares = drifts + deviations, squares + deviations * deviations
        look_ahead(block, i)
    drift = settle(drifts, zero)
    offset = drift / divisor
    return count, shift, offset, settle(squares, zero) - drift * offset, zero


@inline
def _merge_moments(a: State, b: State) -> State:
    """Chan, Golub and LeVeque's update."""
    count = a[0] + b[0]
    shift = select(a[0] > 0, a[1], b[1])
    gap = select(b[0] > 0, (b[1] - shift) + (b[2] - a[2]), 0.0)
    move = gap * (b[0] / select(count > 0, count, 1.0))
    squares, error = _add_exactly(a[3], b[3] + a[0] * move * gap)
    return count, shift, a[2] + move, squares, a[4] + b[4] + error


@inline
def _finish_moments(state: State, ddof: float, root: bool) -> Any:
    variance = _corrected(state[3], state[4]) / (state[0] - ddof)
    variance = select(variance < 0, 0.0, variance)
    return math.sqrt(variance) if root else variance


INTEGER_SUM = Reducer("integer_sum", (0,) * 3, _sum_values, _merge_sums, _finish_sum)
_SUM = Reducer("sum", (0.0,) * 3, _sum_values, _merge_sums, _finish_sum)
_SQUARES = Reducer("squares", (0.0,) * 3, _sum_squares, _merge_sums, _finish_sum)
_MOMENTS = Reducer("moments", (0.0,) * 5, _moments, _merge_moments, _finish_moments)

REDUCERS: dict[Statistic, tuple[Reducer, bool]] = {
    "sum": (_SUM, False),
    "mean": (_SUM, True),
    "var": (_MOMENTS, False),
    "std": (_MOMENTS, True),
    "sum_squares": (_SQUARES, False),
}
"""Each statistic's reducer and the flag for its `finish`, which lets two share compiled code."""
