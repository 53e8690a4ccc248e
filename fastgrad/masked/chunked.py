"""Dask arrays in, a lazy one out. Dask's own tree reductions and overlaps do the distributing.

Each function here is first tried on a `sample`, so that a bad argument raises at the call.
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
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.layout.axes import Axis, reduced_axes
from fastgrad.masked import states
from fastgrad.masked.arguments import check_fill, plain, require_fitting_mask, values_and_mask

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
    dtype = np.dtype(np.int64) if name == "count" else result_dtype(name, np.dtype(entries.name))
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
    keepdims: bool,
    spellings: Any,
) -> Lazy:
    """Return `function(data, axis=, where=, keepdims=)`, whose result may have new axes first."""
    data, where = blocks(data, where)
    axes, keepdims = reduced_axes(data.ndim, axis, keepdims=keepdims, **spellings)
    require_one_chunk(data, axes)
    function = functools.partial(function, axis=axes, keepdims=True)
    meta = np.asarray(function(sample(data)))
    levels = meta.shape[: meta.ndim - data.ndim]
    chunks = *((n,) for n in levels), *((1,) if i in axes else c for i, c in enumerate(data.chunks))
    result = imported("dask.array").map_blocks(
        functools.partial(_on_chunk, function),
        data,
        where,
        chunks=chunks,
        new_axis=list(range(len(levels))),
        meta=meta,
        token="masked-quantile",
    )
    return result if keepdims else result.squeeze(tuple(len(levels) + axis for axis in axes))


def require_one_chunk(data: Lazy, axes: Shape) -> None:
    """Raise unless each slice over `axes` lies in one chunk, as a quantile needs."""
    if split := {axis: -1 for axis in axes if data.numblocks[axis] > 1}:
        raise ValueError(
            f"A quantile needs each of its slices in one chunk; pass data.rechunk({split})."
        )


def _on_chunk(function: Callable[..., Array], data: Any, where: Any) -> Array:
    return np.asarray(to_host(function(data, where=where)))
