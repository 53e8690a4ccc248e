"""The statistics that plug into the reduction driver.

A reducer summarises a block of entries as a state, merges two states, and turns the last one
into a result. A state is a tuple of one type whose first field counts the valid entries.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ..interface import Array, Statistic
from .intrinsics import is_valid, load, select, use_widest_vectors
from .jit import inline, inline_sum

State: TypeAlias = tuple[Any, ...]
Block: TypeAlias = tuple[Array, Any, int, int, int, int]
"""The values and the mask, then the position of the first entry in each, then the step in each."""


class Reducer(NamedTuple):
    name: str
    empty: State
    summarise: Callable[[Block, int, Any], State]
    merge: Callable[[State, State], State]
    finish: Callable[[State, float, bool], Any]


@inline
def _entry(block: Block, i: int) -> tuple[Any, bool]:
    values, mask, at, mask_at, step, mask_step = block
    value = load(values, at + i * step)
    return value, is_valid(mask, mask_at + i * mask_step, value)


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


@inline_sum
def _sum_values(block: Block, size: int, zero: Any) -> State:
    use_widest_vectors()
    count = total = zero
    for i in range(size):
        value, valid = _entry(block, i)
        count += select(valid, 1, zero)
        total += select(valid, value, zero)
    return count, total, zero


@inline_sum
def _sum_squares(block: Block, size: int, zero: Any) -> State:
    use_widest_vectors()
    count = total = zero
    for i in range(size):
        value, valid = _entry(block, i)
        count += select(valid, 1, zero)
        total += select(valid, value, zero) ** 2
    return count, total, zero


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


@inline_sum
def _moments(block: Block, size: int, zero: Any) -> State:
    use_widest_vectors()
    count, total, _ = _sum_values(block, size, zero)
    divisor = max(count, 1.0)
    shift = total / divisor
    drift = squares = zero
    for i in range(size):  # The block is still in the cache.
        deviation = _deviation(block, i, shift)
        drift += deviation
        squares += deviation * deviation
    offset = drift / divisor
    return count, shift, offset, squares - drift * offset, zero


@inline
def _deviation(block: Block, i: int, shift: float) -> Any:
    """Compiled apart from the sum, whose regrouping must not reach this subtraction."""
    value, valid = _entry(block, i)
    return select(valid, value - shift, 0.0)


@inline
def _merge_moments(a: State, b: State) -> State:
    """Chan, Golub and LeVeque's update."""
    count = a[0] + b[0]
    shift = select(a[0] > 0, a[1], b[1])
    gap = select(b[0] > 0, (b[1] - shift) + (b[2] - a[2]), 0.0)
    move = gap * (b[0] / max(count, 1.0))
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
