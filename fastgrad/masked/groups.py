"""Reductions over the entries of a plain array that share a label."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import plain_input, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.rescaling import reduce_in_range
from fastgrad.backend.groups.scattered import ScatteredGroups, checked_labels
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.layout.axes import named_axis
from fastgrad.masked.arguments import check_fill, needs_fill, values_and_mask
from fastgrad.masked.quantiles import group_quantiles
from fastgrad.ops.grouping import Operation, bare_labels, checked_levels, labelled_axes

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
    values, mask = values_and_mask(data, where, skipna)
    xp, (numbers, num_groups) = library_of(values), bare_labels(labels, num_groups)
    numbers, known = plain_input(numbers, "A function of fastgrad.masked")
    axes = labelled_axes(data, labels, named_axis(axis, dim, 0), values.shape, numbers.shape)
    numbers, count = checked_labels(numbers, known, num_groups)

    def rows(array: Array) -> Array:
        moved = np.moveaxis(array, axes, range(len(axes)))
        return moved.reshape(len(numbers), *moved.shape[len(axes) :])

    values, mask = rows(values), mask if isinstance(mask, Hidden) else rows(mask)
    if not count:  # Every row is skipped.
        values, numbers = values[:0], numbers[:0]
        mask = Hidden.NOTHING
    groups = ScatteredGroups(to_library(numbers, xp), count, mask, values.shape[1:])
    if levels:
        result = group_quantiles(levels, groups, values, fill)
    else:
        result = _statistic(op, groups, values, fill, ddof)
    first = result.ndim - values.ndim
    return np.moveaxis(result, first, first + min(axes))


def _statistic(op: str, groups: ScatteredGroups, values: Array, fill: Any, ddof: float) -> Array:
    if op == "count":
        dtype, counts = np.dtype(np.int64), groups.counts(values)
        result = counts
    elif op in ("first", "last"):
        dtype, (rows, counts) = values.dtype, groups.reduce(f"arg{op}", values, count=True)
        result = np.take_along_axis(values, rows, 0) if values.size else rows.astype(dtype)
    else:
        fits = check_fill(fill, dtype := result_dtype(op, values.dtype))
        result, counts, _ = reduce_in_range(op, groups, values, fill if fits else 0, ddof, not fits)
        if fits:
            return result
    if check_fill(fill, dtype):
        return np.where(counts > 0, result, dtype.type(fill))
    checks.require(counts.all(), needs_fill)
    return result
