"""Masked reductions on plain arrays: arrays in, an array out, with no graph and no copy.

`where` is the mask, True where valid, and broadcasts. Without it NaN is what is hidden. A
`numpy.ma` array's own mask hides entries too. Each function runs where `data` lives.
"""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden, Statistic
from fastgrad.backend.arrays import split_mask, to_library
from fastgrad.backend.axes import Axis, degrees_of_freedom, reduced_axes
from fastgrad.backend.choice import library_of, on_device
from fastgrad.backend.reduce import reduce, result_dtype
from fastgrad.tensor.dispatch import bare, broadcasts

__all__ = ["count", "mean", "std", "sum", "var"]


def sum(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    keepdims: bool = False,
    fill: Any = 0,
    **spellings: Any,
) -> Array:
    """Return the sum of the valid entries over `axis`, or `fill` where there are none."""
    return _statistic("sum", data, axis, where, fill, 0, keepdims=keepdims, **spellings)


def mean(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    keepdims: bool = False,
    fill: Any = math.nan,
    **spellings: Any,
) -> Array:
    """Return the mean of the valid entries over `axis`, or `fill` where there are none."""
    return _statistic("mean", data, axis, where, fill, 0, keepdims=keepdims, **spellings)


def var(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    keepdims: bool = False,
    fill: Any = math.nan,
    ddof: float = 0,
    correction: float | None = None,
    **spellings: Any,
) -> Array:
    """Return the variance of the valid entries, or `fill` where there are `ddof` or fewer."""
    ddof = degrees_of_freedom(ddof, correction)
    return _statistic("var", data, axis, where, fill, ddof, keepdims=keepdims, **spellings)


def std(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    keepdims: bool = False,
    fill: Any = math.nan,
    ddof: float = 0,
    correction: float | None = None,
    **spellings: Any,
) -> Array:
    """Return the square root of `var`, or `fill` where `ddof` or fewer entries are valid."""
    ddof = degrees_of_freedom(ddof, correction)
    return _statistic("std", data, axis, where, fill, ddof, keepdims=keepdims, **spellings)


def count(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    keepdims: bool = False,
    fill: int = 0,
    **spellings: Any,
) -> Array:
    """Return the number of valid entries over `axis`, or `fill` where there are none."""
    _check_fill(fill, np.dtype(np.int64))
    values, mask = _values_and_mask(data, where)
    axes, keepdims = reduced_axes(values.ndim, axis, keepdims=keepdims, **spellings)
    counts = reduce("sum", values, mask, axes, keepdims=keepdims, count=True).counts
    return _unwrapped(np.where(counts > 0, counts, int(fill)) if fill else counts)


def _statistic(
    name: Statistic, data: Any, axis: Axis, where: Any, fill: Any, ddof: float, **spellings: Any
) -> Array:
    values, mask = _values_and_mask(data, where)
    axes, keepdims = reduced_axes(values.ndim, axis, **spellings)
    _check_fill(fill, result_dtype(name, values.dtype))
    return _unwrapped(
        reduce(name, values, mask, axes, keepdims=keepdims, fill=fill, ddof=ddof).values
    )


def _values_and_mask(data: Any, where: Any) -> tuple[Array, Array | Hidden]:
    data, own_mask = split_mask(data)
    values = bare(data, "A function of fastgrad.masked")
    if where is None:
        return values, Hidden.NAN if own_mask is None else own_mask & (values == values)
    where, known = split_mask(where)
    mask = bare(where, "A function of fastgrad.masked")
    if mask.dtype != bool:
        raise TypeError(f"where must be boolean, True where valid, but is {mask.dtype}.")
    if not broadcasts(mask.shape, values.shape):
        raise ValueError(f"where has shape {mask.shape}, which does not stretch to {values.shape}.")
    xp = library_of(values)
    mask = to_library(mask, xp)
    for other in (known, own_mask):
        mask = mask if other is None else mask & xp.asarray(other)
    return values, mask if mask.shape == values.shape else np.broadcast_to(mask, values.shape)


def _check_fill(fill: Any, dtype: np.dtype[Any]) -> None:
    if not isinstance(fill, int | float | np.integer | np.floating):
        raise TypeError(f"fill must be a number, not {type(fill).__name__}.")
    if dtype.kind != "f" and not (
        np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max and fill % 1 == 0
    ):
        raise ValueError(f"The result is {dtype}, which cannot hold fill={fill}; pass an integer.")


def _unwrapped(result: Array) -> Array:
    """Turn a 0-d host array into a scalar, as NumPy's reductions do."""
    return result if result.ndim or on_device(result) else result[()]
