"""NumPy's nan-functions. They drop NaN entries, whose gradient is exactly zero.

A slice with nothing left gives what NumPy's does, without its warning; in a masked tensor it is
hidden.
"""

from typing import Any, Unpack

from numpy.typing import DTypeLike

from fastgrad.backend.layout.axes import Axis, degrees_of_freedom
from fastgrad.ops.quantiles import Levels
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.reducing import (
    Keywords,
    Options,
    cumulative,
    extreme,
    over,
    quantiles,
    summary,
)

__all__ = [
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
]


def nansum(
    x: Any, axis: Axis = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return `sum` of the entries that are not NaN."""
    return over(summary("sum"), x, axis, dtype=dtype, skip_nan=True, **options)


def nanmean(
    x: Any, axis: Axis = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return `mean` of the entries that are not NaN."""
    return over(summary("mean"), x, axis, dtype=dtype, skip_nan=True, **options)


def nanprod(
    x: Any, axis: Axis = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return `prod` of the entries that are not NaN."""
    return over(summary("prod"), x, axis, dtype=dtype, skip_nan=True, **options)


def nanmax(x: Any, axis: Axis = None, *, initial: Any = None, **options: Unpack[Options]) -> Tensor:
    """Return `max` of the entries that are not NaN."""
    return over(extreme("max", initial), x, axis, skip_nan=True, **options)


def nanmin(x: Any, axis: Axis = None, *, initial: Any = None, **options: Unpack[Options]) -> Tensor:
    """Return `min` of the entries that are not NaN."""
    return over(extreme("min", initial), x, axis, skip_nan=True, **options)


def nanargmax(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return `argmax` of the entries that are not NaN."""
    return over(summary("argmax"), x, axis, skip_nan=True, **options)


def nanargmin(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return `argmin` of the entries that are not NaN."""
    return over(summary("argmin"), x, axis, skip_nan=True, **options)


def nanvar(
    x: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    **options: Unpack[Keywords],
) -> Tensor:
    """Return `var` of the entries that are not NaN."""
    ddof = degrees_of_freedom(ddof, correction)
    return over(summary("var", ddof), x, axis, dtype=dtype, skip_nan=True, **options)


def nanstd(
    x: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    **options: Unpack[Keywords],
) -> Tensor:
    """Return `std` of the entries that are not NaN."""
    ddof = degrees_of_freedom(ddof, correction)
    return over(summary("std", ddof), x, axis, dtype=dtype, skip_nan=True, **options)


def nanmedian(
    x: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    weights: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return `median` of the entries that are not NaN."""
    return quantiles(Levels(0.5, method), weights, x, axis, skip_nan=True, **options)


def nanquantile(
    x: Any,
    q: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    weights: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return `quantile` of the entries that are not NaN."""
    return quantiles(Levels(q, method), weights, x, axis, skip_nan=True, **options)


def nanpercentile(
    x: Any,
    q: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    weights: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return `percentile` of the entries that are not NaN."""
    return quantiles(Levels(q, method, 100), weights, x, axis, skip_nan=True, **options)


def nancumsum(
    x: Any, axis: int | None = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return `cumsum` with NaN counting as 0."""
    return cumulative("cumsum", x, axis, {"dtype": dtype, **options}, skip_nan=True)


def nancumprod(
    x: Any, axis: int | None = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return `cumprod` with NaN counting as 1."""
    return cumulative("cumprod", x, axis, {"dtype": dtype, **options}, skip_nan=True)
