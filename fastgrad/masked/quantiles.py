"""Medians and other quantiles of plain arrays."""

import functools
import math
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import as_array, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.gate import lined_up
from fastgrad.backend.groups.dense import AxisGroups, Groups
from fastgrad.backend.layout.axes import Axis, named_axis, reduced_axes
from fastgrad.masked import chunked
from fastgrad.masked.arguments import check_fill, needs_fill, unwrapped, values_and_mask
from fastgrad.ops.quantiles import Levels, Quantile, aligned_weights, brackets


def median(data: Any, axis: Axis = None, **options: Any) -> Array:
    """Return the median of the valid entries over `axis`. The options are those of `quantile`."""
    return quantile(data, 0.5, axis, **options)


def quantile(
    data: Any,
    q: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    weights: Any = None,
    where: Any = None,
    skipna: bool = False,
    keepdims: bool = False,
    fill: Any = math.nan,
    **spellings: Any,
) -> Array:
    """Return the `q`-th quantile of the valid entries. `q`'s axes come first.

    `method` and `weights` are as in `numpy.quantile`.
    """
    if chunked.is_lazy(data):
        function = functools.partial(quantile, q=q, method=method, skipna=skipna, fill=fill)
        return chunked.quantile(function, data, axis, where, weights, keepdims, spellings)
    levels, (values, mask) = Levels(q, method), values_and_mask(data, where, skipna)
    axes, keepdims = reduced_axes(values.ndim, axis, keepdims=keepdims, **spellings)
    if weights is not None:
        weights = to_library(as_array(lined_up(data, weights)[1]), library_of(values))
        weights = aligned_weights(weights, values.shape, named_axis(axis, spellings.get("dim")))
    groups = AxisGroups(values.shape, axes, keepdims, mask)
    return unwrapped(group_quantiles(levels, groups, values, fill, weights))


def group_quantiles(
    levels: Levels, groups: Groups, values: Array, fill: Any, weights: Array | None = None
) -> Array:
    """Return each group's quantiles, with the axes of the levels first."""
    fits = check_fill(fill, dtype := levels.dtype(values.dtype))
    if not (found := brackets(levels, groups, values, weights)):
        return library_of(values).empty(levels.shape + groups.counts(values).shape, dtype)
    if not fits:
        checks.require(found[0].counts.all(), needs_fill)
    results = [Quantile(bracket, groups, fill if fits else 0).forward(values) for bracket in found]
    return np.stack(results).reshape(levels.shape + results[0].shape)
