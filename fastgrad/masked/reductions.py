"""Reductions, softmax and running totals of plain arrays."""

import functools
import math
from typing import Any, Literal, Protocol

import numpy as np

from fastgrad.backend import Array, Hidden
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.groups.rescaling import reduce_in_range
from fastgrad.backend.groups.shortcuts import known, remember
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.layout.axes import Axis, degrees_of_freedom, named_axis, reduced_axes
from fastgrad.masked import chunked
from fastgrad.masked.arguments import check_fill, needs_fill, unwrapped, values_and_mask
from fastgrad.ops.scans import Cumulative

_ndarray, _empty = np.ndarray, np.empty


class _Reduction(Protocol):
    def __call__(
        self,
        data: Any,
        axis: Axis = None,
        *,
        where: Any = None,
        skipna: bool = False,
        keepdims: bool = False,
        fill: Any = ...,
        **spellings: Any,
    ) -> Array: ...


def _reduction(name: str, default_fill: float, meaning: str) -> _Reduction:
    def function(
        data: Any,
        axis: Axis = None,
        *,
        where: Any = None,
        skipna: bool = False,
        keepdims: bool = False,
        fill: Any = default_fill,
        **spellings: Any,
    ) -> Array:
        return _statistic(name, data, axis, where, skipna, keepdims, fill, 0, spellings)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {meaning} over `axis`."
    return function


sum = _reduction("sum", 0, "the sum of the valid entries")
mean = _reduction("mean", math.nan, "the mean of the valid entries")
prod = _reduction("prod", 1, "the product of the valid entries")
max = amax = _reduction("max", math.nan, "the largest valid entry")
min = amin = _reduction("min", math.nan, "the smallest valid entry")
argmax = _reduction("argmax", -1, "the position of the first largest valid entry")
argmin = _reduction("argmin", -1, "the position of the first smallest valid entry")
all = _reduction("all", True, "whether every valid entry is true")
any = _reduction("any", False, "whether some valid entry is true")
norm = _reduction("norm", 0, "the Euclidean norm of the valid entries")
logsumexp = _reduction("logsumexp", -math.inf, "`log(sum(exp(x)))` of the valid entries")


def var(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    skipna: bool = False,
    keepdims: bool = False,
    fill: Any = math.nan,
    ddof: float = 0,
    correction: float | None = None,
    **spellings: Any,
) -> Array:
    """Return the variance of the valid entries, or `fill` where there are `ddof` or fewer."""
    ddof = degrees_of_freedom(ddof, correction)
    return _statistic("var", data, axis, where, skipna, keepdims, fill, ddof, spellings)


def std(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    skipna: bool = False,
    keepdims: bool = False,
    fill: Any = math.nan,
    ddof: float = 0,
    correction: float | None = None,
    **spellings: Any,
) -> Array:
    """Return the square root of `var`, or `fill` where `ddof` or fewer entries are valid."""
    ddof = degrees_of_freedom(ddof, correction)
    return _statistic("std", data, axis, where, skipna, keepdims, fill, ddof, spellings)


def count(
    data: Any,
    axis: Axis = None,
    *,
    where: Any = None,
    skipna: bool = False,
    keepdims: bool = False,
    fill: int = 0,
    **spellings: Any,
) -> Array:
    """Return the number of valid entries over `axis`, or `fill` where there are none."""
    if not check_fill(fill, np.dtype(np.int64)):
        raise ValueError("A count is an integer, which cannot hold fill=nan; pass an integer.")
    if chunked.is_lazy(data):
        return chunked.statistic("count", data, axis, where, skipna, keepdims, fill, 0, spellings)
    values, mask = values_and_mask(data, where, skipna)
    axes, keepdims = reduced_axes(values.ndim, axis, keepdims=keepdims, **spellings)
    groups = AxisGroups(values.shape, axes, keepdims, mask)
    counts = library_of(values).asarray(groups.counts(values))
    return unwrapped(np.where(counts > 0, counts, int(fill)) if fill else counts)


def softmax(
    data: Any,
    axis: int | None = None,
    *,
    where: Any = None,
    skipna: bool = False,
    fill: Any = 0,
    **spellings: Any,
) -> Array:
    """Return the softmax along `axis`, by default the last, and `fill` in the hidden places."""
    return _softmax(False, data, axis, where, skipna, fill, spellings)


def log_softmax(
    data: Any,
    axis: int | None = None,
    *,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
    **spellings: Any,
) -> Array:
    """Return the logarithm of `softmax`, and `fill` in the hidden places."""
    return _softmax(True, data, axis, where, skipna, fill, spellings)


def cumsum(
    data: Any,
    axis: int | None = None,
    *,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
    **spellings: Any,
) -> Array:
    """Return the running sum along `axis` or else flattened, and `fill` where hidden."""
    return _cumulative("cumsum", data, axis, where, skipna, fill, spellings)


def cumprod(
    data: Any,
    axis: int | None = None,
    *,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
    **spellings: Any,
) -> Array:
    """Return the running product along `axis` or else flattened, and `fill` where hidden."""
    return _cumulative("cumprod", data, axis, where, skipna, fill, spellings)


def _statistic(
    name: str,
    data: Any,
    axis: Axis,
    where: Any,
    skipna: bool,
    keepdims: bool,
    fill: Any,
    ddof: float,
    spellings: Any,
) -> Array:
    key: Any = None
    if type(data) is _ndarray and (type(axis) is int or axis is None) and not spellings:
        key = name, data.shape, data.strides, data.dtype, axis, not keepdims, id(fill), ddof
        if where is not None:
            is_plain = type(where) is _ndarray and not skipna
            key = (key, where.shape, where.strides, where.dtype) if is_plain else None
        if shortcut := known.get(key):  # This is spelled out, as one more call would show.
            call, size, dtype, written, finish, _ = shortcut
            call.run(data, where, None, None, out := _empty(size, dtype), None, written)
            if finish is None or (out := finish(out)) is not None:
                return out
    if chunked.is_lazy(data):
        return chunked.statistic(name, data, axis, where, skipna, keepdims, fill, ddof, spellings)
    values, mask = values_and_mask(data, where, skipna)
    axes, keepdims = reduced_axes(values.ndim, axis, keepdims=keepdims, **spellings)
    fits = check_fill(fill, result_dtype(name, values.dtype))
    groups = AxisGroups(values.shape, axes, keepdims, mask)
    if key and fits and values is data and (where is None or mask is where):
        remember(key, name, groups, values, fill, ddof)
    result, counts, _ = reduce_in_range(name, groups, values, fill if fits else 0, ddof, not fits)
    if not fits:
        checks.require(counts.all(), needs_fill)
    return unwrapped(result)


def _softmax(
    log: bool, data: Any, axis: Axis, where: Any, skipna: bool, fill: Any, spellings: Any
) -> Array:
    axis = -1 if axis is None and spellings.get("dim") is None else axis
    if chunked.is_lazy(data):
        return _lazily(functools.partial(_softmax, log), data, axis, where, skipna, fill, spellings)
    values, mask = values_and_mask(data, where, skipna)
    check_fill(fill, np.dtype(float))
    return _along(values, mask, axis, spellings).softmax(values, log, fill)


def _cumulative(
    name: Literal["cumsum", "cumprod"],
    data: Any,
    axis: Axis,
    where: Any,
    skipna: bool,
    fill: Any,
    spellings: Any,
) -> Array:
    if chunked.is_lazy(data):
        each = functools.partial(_cumulative, name)
        return _lazily(each, data, axis, where, skipna, fill, spellings)
    values, mask = values_and_mask(data, where, skipna)
    valid: Any = values == values if mask is Hidden.NAN else mask
    if axis is None and spellings.get("dim") is None:
        values, valid = values.reshape(-1), valid.reshape(-1)
    groups = _along(values, valid, axis, spellings)
    result = Cumulative(name, groups).forward(values)
    if check_fill(fill, result.dtype):
        return groups.filled(result, fill)
    checks.require(valid.all(), needs_fill)
    return result


def _lazily(
    function: Any, data: Any, axis: Axis, where: Any, skipna: bool, fill: Any, spellings: Any
) -> chunked.Lazy:
    each = functools.partial(function, axis=axis, skipna=skipna, fill=fill, spellings=spellings)
    return chunked.by_lines(each, data, where, named_axis(axis, spellings.get("dim")))


def _along(values: Array, mask: Array | Hidden, axis: Axis, spellings: Any) -> AxisGroups:
    axes, _ = reduced_axes(values.ndim, axis, **spellings)
    if len(axes) != 1:
        raise ValueError(f"This function runs along one axis, but got {axes}; reshape first.")
    return AxisGroups(values.shape, axes, mask=mask)
