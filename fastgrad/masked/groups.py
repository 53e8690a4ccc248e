"""Reductions over the entries of a plain array that share a label."""

import functools
import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_host, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.rescaling import reduce_in_range
from fastgrad.backend.groups.scattered import ScatteredGroups, checked_labels
from fastgrad.backend.layout.axes import named_axis
from fastgrad.masked import chunked, states
from fastgrad.masked.arguments import check_fill, needs_fill, plain, values_and_mask
from fastgrad.masked.quantiles import group_quantiles
from fastgrad.masked.states import ends, final_dtype
from fastgrad.ops.grouping import Operation, bare_labels, checked_levels, labelled_axes
from fastgrad.ops.quantiles import Levels

_FILLS = {"sum": 0, "prod": 1, "count": 0, "argmax": -1, "argmin": -1}


def group_reduce(
    data: Any,
    labels: Any,
    op: Operation,
    *,
    num_groups: int | None = None,
    axis: int | tuple[int, ...] = 0,
    ddof: float = 0,
    q: Any = None,
    where: Any = None,
    skipna: bool = False,
    fill: Any = None,
    dim: int | tuple[int, ...] | None = None,
) -> Array:
    """Reduce the valid entries along `axis` that share a label, so that `axis` lists the groups.

    The other arguments are those of `fastgrad.group_reduce`. A group with no valid entry gets
    `fill`: by default 0 for a sum or a count, 1 for a product, -1 for a position, and else NaN.
    """
    levels, fill = checked_levels(op, ddof, q), _FILLS.get(op, math.nan) if fill is None else fill
    axis, (numbers, num_groups) = named_axis(axis, dim, 0), bare_labels(labels, num_groups)
    if chunked.is_lazy(data):
        axes = labelled_axes(data, labels, axis, data.shape, np.shape(numbers))
        return _lazily(op, levels, data, numbers, num_groups, axes, where, skipna, fill, ddof)
    values, mask = values_and_mask(data, where, skipna)
    numbers, known = plain(numbers)
    axes = labelled_axes(data, labels, axis, values.shape, numbers.shape)
    values, groups = _grouped(values, mask, axes, *checked_labels(numbers, known, num_groups))
    if levels:
        result = group_quantiles(levels, groups, values, fill)
    else:
        result = _statistic(op, groups, values, fill, ddof)
    first = result.ndim - values.ndim
    return np.moveaxis(result, first, first + min(axes))


def _grouped(
    values: Array, mask: Array | Hidden, axes: Shape, numbers: Array, count: int
) -> tuple[Array, ScatteredGroups]:
    """Return the values with a row for each label, and their groups."""

    def rows(array: Array) -> Array:
        moved = np.moveaxis(array, axes, range(len(axes)))
        return moved.reshape(len(numbers), *moved.shape[len(axes) :])

    values, mask = rows(values), mask if isinstance(mask, Hidden) else rows(mask)
    if not count:  # Every row is skipped.
        values, numbers = values[:0], numbers[:0]
        mask = Hidden.NOTHING
    labels = to_library(numbers, library_of(values))
    return values, ScatteredGroups(labels, count, mask, values.shape[1:])


def _lazily(
    op: str,
    levels: Levels | None,
    data: Any,
    labels: Any,
    count: int | None,
    axes: Shape,
    where: Any,
    skipna: bool,
    fill: Any,
    ddof: float,
) -> chunked.Lazy:
    """Reduce a Dask array. A chunk's groups get a new first axis, and `axes` keep length 1."""
    data, where = chunked.blocks(data, where)
    if not chunked.is_lazy(labels):
        labels, count = checked_labels(*plain(labels), count)
        labels = labels.reshape([data.shape[axis] for axis in axes])
    elif count is None:
        raise TypeError(
            "The result's shape is unknown while the labels are lazy; pass num_groups=."
        )
    labels = chunked.as_lazy(labels)[(..., *[None] * (data.ndim - len(axes)))]
    labels = chunked.chunked_like(np.moveaxis(labels, range(len(axes)), axes), data)
    if levels:
        chunked.require_one_chunk(data, axes)
    function = functools.partial(_of_chunk, op, levels, count, axes, skipna, fill)
    meta = function(chunked.sample(data), None, np.full((1,) * data.ndim, -1))
    new = meta.shape[: meta.ndim - data.ndim]
    chunks = *new, *((1,) * len(c) if i in axes else c for i, c in enumerate(data.chunks))
    first, spanned = list(range(len(new))), tuple(len(new) + axis for axis in axes)
    each = data.map_blocks(function, where, labels, chunks=chunks, new_axis=first, meta=meta)
    if levels:
        result = each.squeeze(spanned)
    else:
        result = chunked.merged(op, each, spanned, False, data.dtype, fill, ddof)
    return np.moveaxis(result, first[-1], first[-1] + min(axes))


def _of_chunk(
    op: str,
    levels: Levels | None,
    count: int,
    axes: Shape,
    skipna: bool,
    fill: Any,
    data: Any,
    where: Any,
    labels: Any,
    block_info: Any = None,
) -> Array:
    """Return the quantiles of a chunk's groups, or else their states."""
    labels, _ = checked_labels(*plain(np.moveaxis(labels, axes, range(len(axes)))), count)
    values, groups = _grouped(*values_and_mask(data, where, skipna), axes, labels, count)
    if levels:
        found = to_host(group_quantiles(levels, groups, values, fill))
    else:
        locate = functools.partial(chunked.located, block_info, axes)
        found = states.summarize(op, groups, values, locate)
    return np.expand_dims(found, [axis - data.ndim for axis in axes])


def _statistic(op: str, groups: ScatteredGroups, values: Array, fill: Any, ddof: float) -> Array:
    dtype = final_dtype(op, values.dtype)
    if op == "count":
        result = counts = groups.counts(values)
    elif op in ("first", "last"):
        result, _, counts = ends(op, groups, values)
    else:
        fits = check_fill(fill, dtype)
        result, counts, _ = reduce_in_range(op, groups, values, fill if fits else 0, ddof, not fits)
        if fits:
            return result
    if check_fill(fill, dtype):
        return np.where(counts > 0, result, dtype.type(fill))
    checks.require(counts.all(), needs_fill)
    return result
