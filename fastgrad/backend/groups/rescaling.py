"""Variances and norms of float64 entries whose squares overflow or underflow.

The kernels square in float64, which is enough for every narrower dtype. Where that has overflowed
or underflowed, the entries are multiplied by a power of two, which is exact, and reduced again.
Looking at a result would mean waiting for a device, so there the kernels rescale as they go.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import STATISTICS, Array, Hidden
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.tracing import recording
from fastgrad.backend.groups.dense import AxisGroups, Groups
from fastgrad.backend.launch.reduce import reduce, reduce_all

_STEP = 2.0**600  # Brings the square of any entry beyond _FAR, or within 1 / _FAR, into range.
_FAR = 2.0**300
LEAST_ROOT = 2.0**-450
"""The root of a sum of squares, above which the squares that underflowed do not matter."""

SERIES_SCALES = 1 / _STEP, _STEP, 2.0**1000
_SERIES_ROOT = 2.0**-250  # Leaves room for the small weights that follow a long gap.


class Rescaled(NamedTuple):
    """A statistic, the counts behind it, and each group's scale if it needed one."""

    values: Array
    counts: Array
    scales: Array | None


def may_leave_range(statistic: str, values: Array) -> bool:
    """Return whether a result has to be looked at, for squares that have left the range."""
    has_squares = bool(STATISTICS[statistic].value.degree)
    return has_squares and values.dtype == np.float64 and not on_device(values)


def is_in_range(statistic: str, result: Array) -> bool:
    """Return whether a result shows that no square has left the range."""
    if not result.size:
        return True
    # These find NaN too, and in half the time of `min` and `max`.
    return (
        result.item(result.argmin()) >= _least(statistic)
        and result.item(result.argmax()) < math.inf
    )


def _least(statistic: str) -> float:
    """A variance that underflows is rightly 0."""
    return 0 if STATISTICS[statistic].value.degree == 2 else LEAST_ROOT


def reduce_in_range(
    statistic: str, groups: Groups, values: Array, fill: Any, ddof: float, count: bool
) -> Rescaled:
    """Return `groups.reduce`, right also where squares leave the range."""
    if not may_leave_range(statistic, values):
        return Rescaled(*groups.reduce(statistic, values, fill, ddof, count), None)
    result, counts = groups.reduce(statistic, values, fill, ddof, True)
    degree, scales = STATISTICS[statistic].value.degree, None
    if recording() or not is_in_range(statistic, result):
        scales = _scales(_least(statistic), groups, values, result, counts > ddof)
    if scales is not None:
        with np.errstate(all="ignore"):
            again = groups.reduce(statistic, values * groups.spread(scales), fill, ddof).values
            result = again / scales / (scales if degree == 2 else 1)
    return Rescaled(result, counts, scales)


def gradient_in_range(
    statistic: str, groups: Groups, values: Array, grad: Array, ddof: float, scales: Array | None
) -> Array:
    """Return `groups.reduce_gradient`, given the scales that the statistic needed."""
    if STATISTICS[statistic].vjp is None:
        raise NotImplementedError(f"{statistic} has no gradient; give its `statistic` a vjp.")
    if scales is None:
        return groups.reduce_gradient(statistic, values, grad, ddof)
    scales = groups.spread(scales)
    x_grad = groups.reduce_gradient(statistic, values * scales, grad, ddof)
    return x_grad / scales if STATISTICS[statistic].value.degree == 2 else x_grad


def _scales(
    least: float, groups: Groups, values: Array, result: Array, counted: Array
) -> Array | None:
    large, small = counted & ~(result < math.inf), counted & (result < least)
    if not (large | small).any():
        return None
    peaks = np.maximum(groups.reduce("max", values).values, -groups.reduce("min", values).values)
    large = large & (peaks > _FAR) & (peaks < math.inf)
    small = small & (peaks < 1 / _FAR) & (peaks > 0)
    if not (large | small).any():
        return None
    return np.where(large, 1 / _STEP, np.where(small, _STEP, 1.0))


def series_in_range(
    compute: Callable[[Array], Array], degree: int, values: Array, mask: Array | Hidden
) -> tuple[Array, Array | None]:
    """Return the deviations, or variances, that `compute` finds along a line, and their scales.

    Each result gets a scale of its own, since an outlier must leave no trace in the others.
    """
    first, least = compute(values), _SERIES_ROOT**degree
    if not has_far(values, mask):
        return first, None
    result, scales = first, np.ones_like(first)
    with np.errstate(all="ignore"):
        for scale in SERIES_SCALES:
            again = compute(values * scale)
            # A variance is clipped at 0, which is all that shows if its subtracted term overflows.
            is_lost = ~(result < math.inf) | (result == 0) if scale < 1 else result < least
            is_better = is_lost & (again < math.inf) & (again != first)  # A fill does not change.
            result, scales = np.where(is_better, again, result), np.where(is_better, scale, scales)
        return result / scales / (scales if degree == 2 else 1), scales


def has_far(values: Array, mask: Array | Hidden) -> bool:
    """Return whether some valid entry is so large or small that a series may need scales."""
    if values.dtype != np.float64:
        return False
    return bool(reduce("count_far", values, mask, tuple(range(values.ndim))).values > 0)


def norms(values: Array, axes: tuple[int, ...]) -> Array:
    """Return the Euclidean norms over `axes`, in float64."""
    if values.dtype != np.float64:
        return np.sqrt(reduce_all("sum_squares", values, axes))
    return reduce_in_range("norm", AxisGroups(values.shape, axes), values, 0, 0, False).values
