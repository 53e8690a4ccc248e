"""Rolling windows, exponential weights and filled gaps. Each result has the shape of `data`."""

import functools
import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden
from fastgrad.backend.device import checks
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.axes import named_axis
from fastgrad.masked import chunked
from fastgrad.masked.arguments import check_fill, needs_fill, values_and_mask
from fastgrad.ops.series.base import along
from fastgrad.ops.series.ewm import Ewm
from fastgrad.ops.series.gaps import FillGaps
from fastgrad.ops.series.rolling import Rolling


def rolling(
    data: Any,
    window: int,
    op: str,
    *,
    axis: int = -1,
    min_count: int | None = None,
    center: bool = False,
    ddof: float = 0,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
    dim: int | None = None,
) -> Array:
    """Return a statistic of the valid ones among each entry and the `window - 1` before it.

    `op` is "sum", "mean", "var", "std", "min", "max", "median" or "count". A window with fewer than
    `min_count` valid entries, by default `window`, gets `fill`. With `center`, it reaches
    `(window - 1) // 2` entries ahead. Counts, and the results for integers, are float64.
    """
    axis = named_axis(axis, dim, -1)
    if chunked.is_lazy(data):
        data, where = chunked.blocks(data, where)
        options: Any = {"min_count": min_count, "center": center, "ddof": ddof, "fill": fill}
        plan = Rolling(along(data.shape, axis, None), window=window, op=op, **options)
        each = functools.partial(rolling, window=window, op=op, axis=axis, skipna=skipna, **options)
        return chunked.overlapping(each, data, where, plan.axis, plan.window)
    values, mask = values_and_mask(data, where, skipna)
    check_fill(fill, np.dtype(float))
    groups = along(values.shape, axis, mask)
    return Rolling(groups, fill, window, op, min_count, center, ddof).forward(values)


def ewm(
    data: Any,
    alpha: float,
    op: str = "mean",
    *,
    axis: int = -1,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
    dim: int | None = None,
) -> Array:
    """Return the exponentially weighted "mean", or unbiased "var" or "std", up to each entry.

    A valid entry that lies `k` steps back has the weight `(1 - alpha) ** k`, as in pandas. Before
    the first valid entry the result is `fill`, and for "var" and "std" before the second.
    """
    axis = named_axis(axis, dim, -1)
    if chunked.is_lazy(data):
        each = functools.partial(ewm, alpha=alpha, op=op, axis=axis, skipna=skipna, fill=fill)
        return chunked.by_lines(each, data, where, axis)
    values, mask = values_and_mask(data, where, skipna)
    check_fill(fill, np.dtype(float))
    return Ewm(along(values.shape, axis, mask), fill, alpha, op).forward(values)


def fill_gaps(
    data: Any,
    method: str,
    *,
    axis: int = -1,
    limit: int | None = None,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
    dim: int | None = None,
) -> Array:
    """Return `data` with its gaps filled "forward", "backward", or by a "linear" interpolation.

    At most `limit` entries of a gap are filled: its first, or for "backward" its last. The others
    get `fill`, as do those that lack a valid entry on a side that `method` needs.
    """
    axis = named_axis(axis, dim, -1)
    if chunked.is_lazy(data):
        options: Any = {"axis": axis, "limit": limit, "skipna": skipna, "fill": fill}
        each = functools.partial(fill_gaps, method=method, **options)
        return chunked.by_lines(each, data, where, axis)
    values, mask = values_and_mask(data, where, skipna)
    op = FillGaps(along(values.shape, axis, mask), fill, method, limit)
    fits = check_fill(fill, np.dtype(float) if method == "linear" else values.dtype)
    result = op.forward(values)
    if result.dtype.kind == "f" or mask is Hidden.NAN:
        return result
    if fits:
        return select(op.present, result, fill)
    checks.require(op.present.all(), needs_fill)
    return result
