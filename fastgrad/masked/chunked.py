"""Dask arrays in, a lazy one out. Dask's own tree reductions and overlaps do the distributing.

Each chunk's function is first tried on a `sample`, so that a bad argument raises at the call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape, imported
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.gate import is_dask, lined_up, unlabelled
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.layout.axes import Axis, named_axis, reduced_axes
from fastgrad.masked import states
from fastgrad.masked.arguments import check_fill, plain, require_fitting_mask, values_and_mask
from fastgrad.ops.quantiles import aligned_weights

Lazy = Any


def is_lazy(data: Any) -> bool:
    """Return whether `data` is a Dask array, or a DataArray that holds one."""
    return type(data) is not np.ndarray and is_dask(unlabelled(data))


def blocks(data: Any, where: Any) -> tuple[Lazy, Lazy | None]:
    """Return the data and its mask as Dask arrays whose chunks pair up."""
    data, where = lined_up(data, where)
    data = as_lazy(data)
    if where is None:
        return data, None
    require_fitting_mask(where := as_lazy(where), data.shape)
    return data, chunked_like(where[(None,) * (data.ndim - where.ndim)], data)


def as_lazy(data: Any) -> Lazy:
    """Return anything as a Dask array whose chunks have known sizes."""
    if not is_dask(data):
        values, valid = plain(data)
        data = to_host(values) if valid is None else np.ma.array(values, mask=~valid)
        return imported("dask.array").from_array(data, asarray=False)
    if math.isnan(data.size):
        raise ValueError("This Dask array's shape is unknown; call its compute_chunk_sizes().")
    return data


def chunked_like(array: Lazy, data: Lazy) -> Lazy:
    """Return `array` in the chunks of `data`, but for the axes along which it broadcasts."""
    lengths = zip(array.shape, data.shape, data.chunks, strict=True)
    return array.rechunk(tuple(chunks if own == n else -1 for own, n, chunks in lengths))


def sample(data: Lazy) -> Array:
    """Return one entry with the rank and the dtype of `data`."""
    return np.ones((1,) * data.ndim, data.dtype)


def statistic(
    name: str,
    data: Any,
    axis: Axis,
    where: Any,
    skipna: bool,
    keepdims: bool,
    fill: Any,
    ddof: float,
    spellings: Any,
) -> Lazy:
    """Return a statistic whose states merge, or the count."""
    data, where = blocks(data, where)
    axes, keepdims = reduced_axes(data.ndim, axis, keepdims=keepdims, **spellings)
    summarize = functools.partial(_summarize, name, axes, skipna)
    chunks = [(1,) * len(c) if i in axes else c for i, c in enumerate(data.chunks)]
    meta = summarize(sample(data), None)
    each = data.map_blocks(summarize, where, chunks=chunks, meta=meta, token=f"masked-{name}")
    return merged(name, each, axes, keepdims, data.dtype, fill, ddof)


def merged(
    name: str, each: Lazy, axes: Shape, keepdims: bool, entries: Any, fill: Any, ddof: float
) -> Lazy:
    """Return the statistic of `entries`, a dtype, from the states of each chunk along `axes`."""
    dtype = states.final_dtype(name, np.dtype(entries.name))
    check_fill(fill, dtype)
    merge = functools.partial(states.merge, name)
    whole = imported("dask.array").reduction(
        each, _as_it_is, merge, axes, True, each.dtype, name=f"merge-{name}", meta=each._meta
    )
    finish = functools.partial(states.finish, name, dtype, fill, ddof)
    result = whole.map_blocks(finish, meta=np.empty((0,) * each.ndim, dtype), token=name)
    return result if keepdims else result.squeeze(axes)


def _as_it_is(chunk: Array, **_: Any) -> Array:
    return chunk


def _summarize(
    name: str, axes: Shape, skipna: bool, data: Any, where: Any, block_info: Any = None
) -> Array:
    values, mask = values_and_mask(data, where, skipna)
    groups = AxisGroups(values.shape, axes, True, mask)
    return states.summarize(name, groups, values, functools.partial(located, block_info, axes))


def located(block_info: Any, axes: Shape, positions: Array) -> Array:
    """Turn flat positions over `axes` of a chunk into those over `axes` of the whole array."""
    if block_info is None:
        return positions
    found, stride = np.zeros_like(positions), 1
    for axis in reversed(axes):
        start, stop = block_info[0]["array-location"][axis]
        positions, along = np.divmod(positions, max(stop - start, 1))
        found, stride = found + (start + along) * stride, stride * block_info[0]["shape"][axis]
    return found


def quantile(
    function: Callable[..., Array],
    data: Any,
    axis: Axis,
    where: Any,
    weights: Any,
    keepdims: bool,
    spellings: Any,
) -> Lazy:
    """Return the quantiles that `function` finds in each chunk. Their levels' axes come first."""
    weights = None if weights is None else as_lazy(lined_up(data, weights)[1])
    data, where = blocks(data, where)
    axes, keepdims = reduced_axes(data.ndim, axis, keepdims=keepdims, **spellings)
    require_one_chunk(data, axes)
    if weights is not None:
        weights = aligned_weights(weights, data.shape, named_axis(axis, spellings.get("dim")))
        weights = chunked_like(weights, data)
    function = functools.partial(_quantile, functools.partial(function, axis=axes, keepdims=True))
    meta = function(sample(data), None, None if weights is None else sample(weights))
    levels = meta.shape[: meta.ndim - data.ndim]
    chunks = *levels, *((1,) if i in axes else c for i, c in enumerate(data.chunks))
    first = list(range(len(levels)))
    result = data.map_blocks(function, where, weights, chunks=chunks, new_axis=first, meta=meta)
    return result if keepdims else result.squeeze(tuple(len(levels) + axis for axis in axes))


def _quantile(function: Callable[..., Array], data: Any, where: Any, weights: Any) -> Array:
    weights = None if weights is None else np.broadcast_to(weights, data.shape)
    return np.asarray(to_host(function(data, where=where, weights=weights)))


def require_one_chunk(data: Lazy, axes: Shape) -> None:
    """Raise unless each slice over `axes` lies in one chunk, as a quantile needs."""
    if split := {axis: -1 for axis in axes if data.numblocks[axis] > 1}:
        raise ValueError(
            f"A quantile needs each of its slices in one chunk; pass data.rechunk({split})."
        )


def overlapping(
    function: Callable[..., Array], data: Lazy, where: Lazy | None, axis: int, reach: Shape
) -> Lazy:
    """Apply a `function` whose every result reads `reach` entries back and ahead along `axis`."""
    overlap, n = imported("dask.array.overlap"), data.shape[axis]
    function = functools.partial(_on_chunk, function)
    meta = function(sample(data), None)
    if data.numblocks[axis] == 1:
        return data.map_blocks(function, where, meta=meta)
    depth = {axis: tuple(min(side, n) for side in reach)}
    if where is not None and where.shape[axis] == n:
        where = overlap.overlap(where, depth, "none")
    result = overlap.overlap(data, depth, "none").map_blocks(function, where, meta=meta)
    return overlap.trim_overlap(result, depth, "none")


def by_lines(function: Callable[..., Array], data: Any, where: Any, axis: Any) -> Lazy:
    """Apply a `function` that needs whole lines along `axis`, or with None, the flattened array."""
    data, where = blocks(data, where)
    function = functools.partial(_on_chunk, function)
    meta = function(sample(data), None)
    if axis is None:
        if where is not None:
            where = imported("dask.array").broadcast_to(where, data.shape).rechunk(-1).ravel()
        data, axis = data.rechunk(-1).ravel(), 0
    (axis,), _ = reduced_axes(data.ndim, axis)
    if data.numblocks[axis] > 1:
        others = "auto" if data.size else -1
        data = data.rechunk([-1 if i == axis else others for i in range(data.ndim)])
    return data.map_blocks(
        function, None if where is None else chunked_like(where, data), meta=meta
    )


def _on_chunk(function: Callable[..., Array], data: Any, where: Any) -> Array:
    return to_host(function(data, where=where))
