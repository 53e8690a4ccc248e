"""Rearranging sparse tensors. The results are copies.

Those that would be views of a strided tensor are read-only, so that no write is lost unnoticed.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.gather import take
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern, checked_shape, in_order
from fastgrad.ops.elementwise import cast
from fastgrad.ops.movement import Concatenate
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import is_masked, is_sparse, own_tensor, run
from fastgrad.tensor.layouts.lookup import pattern_of, picked, placed, to_dense


def _read_only_sparse(values: Tensor, pattern: Pattern, source: Tensor) -> Tensor:
    values._read_only = True
    return placed(values, pattern, source.layout)


def reshape(x: Tensor, shape: Shape, order: str = "C") -> Tensor:
    if order == "F":
        return reshape(x.T, shape[::-1]).T
    shape = checked_shape(_placeholder(x.shape).reshape(shape).shape)
    pattern = Pattern.from_positions(shape, pattern_of(x).positions)
    return _read_only_sparse(run(cast(x.dtype, "C"), x), pattern, x)


def _placeholder(shape: Shape, strides: Shape | None = None) -> Array:
    """Return an array to take views of, and never to read."""
    return as_strided(np.zeros(1, bool), shape, strides or (0,) * len(shape))


def rearrange(x: Tensor, function: Callable[[Array], Array]) -> Tensor:
    """Apply a NumPy view that reorders, reverses, adds or removes axes."""
    # Each axis gets its number for a stride, so the view's strides say what became of it.
    seen = function(_placeholder(x.shape, tuple(range(2, x.ndim + 2))))
    moved = [(abs(s) - 2, s < 0) for s, n in zip(seen.strides, seen.shape, strict=True) if n > 1]
    pattern, axes = pattern_of(x), tuple(axis for axis, _ in moved)
    if not pattern.nnz or moved == [(axis, False) for axis in sorted(axes)]:
        return reshape(x, seen.shape)
    if len(axes) == seen.ndim == x.ndim and not any(backwards for _, backwards in moved):
        pattern, order = pattern.transposed(axes)
        return _read_only_sparse(picked(x, order, unique=True), pattern, x)
    positions = library().zeros(pattern.nnz, np.int64)
    for axis, backwards in moved:
        along, n = pattern.coordinates(axis), x.shape[axis]
        positions = positions * n + (n - 1 - along if backwards else along)
    pattern, order = in_order(seen.shape, positions)
    return _read_only_sparse(picked(x, order, unique=True), pattern, x)


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if not broadcasts(x.shape, checked_shape(shape)):
        raise ValueError(f"The shape {x.shape} cannot be broadcast to {shape}.")
    pattern, entries = pattern_of(x).stretched(shape)
    return _read_only_sparse(picked(x, entries, unique=False), pattern, x)


def concatenate(parts: Sequence[Any], axis: int) -> Tensor:
    """Join tensors of which one at least is sparse. Mixed kinds give a dense result."""
    parts = list(map(own_tensor, parts))
    if not all(map(is_sparse, parts)) or len(set(map(is_masked, parts))) > 1:
        return run(Concatenate(axis, (x.shape for x in parts)), *map(to_dense, parts))
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    if any(x.shape != (*before, *x.shape[axis : axis + 1], *after) for x in parts):
        shapes = ", ".join(str(x.shape) for x in parts)
        raise ValueError(f"The shapes {shapes} must match, except along axis {axis}.")
    starts = [0, *itertools.accumulate(x.shape[axis] for x in parts)]
    shape, inner = checked_shape((*before, starts[-1], *after)), math.prod(after)
    moved = []
    for x, start in zip(parts, starts, strict=False):
        own, block = pattern_of(x).positions.astype(np.int64), max(x.shape[axis] * inner, 1)
        moved.append((own // block * starts[-1] + start) * inner + own % block)
    pattern, order = in_order(shape, np.concatenate(moved))
    joined = run(Concatenate(0, (x._array.shape for x in parts)), *parts)
    return placed(picked(joined, order, unique=True), pattern, parts[0].layout)


def entries_of(groups: Partition, wanted: Array) -> tuple[Array, Array]:
    """Return arrays `i, j` of all pairs with `wanted[i] == groups.labels[j]`, which is sorted."""
    xp = library()
    if groups.is_compact or groups.count <= len(wanted):
        starts, ends = groups.offsets[wanted], groups.offsets[1:][wanted]
    else:
        order = np.argsort(wanted)  # Searches in order find their way in the cache.
        starts, ends = xp.empty((2, len(wanted)), np.int64)
        rising = wanted[order].astype(groups.labels.dtype)
        starts[order] = np.searchsorted(groups.labels, rising)
        ends[order] = np.searchsorted(groups.labels, rising, "right")
    offsets = xp.zeros(len(wanted) + 1, np.int64)
    offsets[1:] = (ends - starts).cumsum()
    places = Partition.from_offsets(offsets, int(offsets[-1])).labels
    return places, xp.arange(len(places)) + take(starts - offsets[:-1], places)
