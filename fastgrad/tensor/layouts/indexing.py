"""Indexing sparse tensors, with NumPy's meaning.

One part of the key looks its entries up, in the pattern sorted by that part's axes. The other parts
only narrow that list. Each adds its share to the entries' flat positions in the result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.gather import take
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern, checked_shape, flat_positions, in_order
from fastgrad.ops.indexing import Key
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.layouts.lookup import FEW, pattern_of, picked, placed
from fastgrad.tensor.layouts.movement import entries_of, reshape


class _Listed(NamedTuple):
    """Wanted flat positions along some axes, and what each adds to a position in the result."""

    axes: Shape
    labels: Array
    offsets: Array


class _Sliced(NamedTuple):
    """The wanted positions along one axis, and the step from each to the next in the result."""

    axis: int
    chosen: range
    stride: int


def indexed(x: Tensor, key: tuple[Any, ...], is_basic: bool) -> Tensor:
    """Return `x[key]`: a copy, which is read-only where a strided tensor gives a view."""
    pattern = pattern_of(x)
    parts = tuple(np.asarray(part) if type(part) is int else part for part in key)
    shape, lists, slices = _taken_apart(Key(parts, x.shape), x.shape)
    if is_basic and not lists and all(s.chosen == range(x.shape[s.axis]) for s in slices):
        return reshape(x, shape)
    if math.prod(shape) and pattern.nnz:
        entries, positions = _found(pattern, lists, slices)
    else:
        entries = positions = library().zeros(0, np.int64)
    if (positions[1:] > positions[:-1]).all():
        pattern = Pattern.from_positions(shape, positions)
    else:
        pattern, order = in_order(shape, positions)
        entries = take(entries, order)
    result = placed(picked(x, entries, unique=is_basic), pattern, x.layout)
    result._read_only = is_basic
    return result


def _taken_apart(key: Key, shape: Shape) -> tuple[Shape, list[_Listed], list[_Sliced]]:
    """Return the result's shape, and what the key asks of each axis."""
    parts = list(key.basic[:-1])
    parts += [slice(None)] * (len(shape) - sum(part is not None for part in parts))
    sources = iter(range(len(shape)))
    axes = [None if part is None else next(sources) for part in parts]
    chosen: list[tuple[int | None, range]] = [
        (axis, range(1) if axis is None else _chosen(shape[axis], part))
        for i, (axis, part) in enumerate(zip(axes, parts, strict=True))
        if i not in key.axes
    ]
    chosen[key.position : key.position] = [(None, range(n)) for n in key.picked]
    result = checked_shape(tuple(len(places) for _, places in chosen))
    strides = [math.prod(result[i + 1 :]) for i in range(len(result))]
    slices = [
        _Sliced(axis, places, stride)
        for (axis, places), stride in zip(chosen, strides, strict=True)
        if axis is not None
    ]
    arrays = {
        axis: to_library(index, library())
        for i, index in zip(key.axes, key.indices, strict=True)
        if (axis := axes[i]) is not None
    }
    # Arrays that run along different axes, as those of `np.ix_` do, are not multiplied out.
    sizes = [index.size for index in arrays.values()]
    is_outer = math.prod(sizes) == math.prod(key.picked) > max(sizes, default=0)
    together = [{axis: index} for axis, index in arrays.items()] if is_outer else [arrays]
    stride = math.prod(result[key.position + len(key.picked) :])
    return result, [_listed(each, shape, key.picked, stride) for each in together if each], slices


def _chosen(n: int, part: Any) -> range:
    """Return the positions that a slice picks, with a step that int64 can hold."""
    chosen = range(n)[part]
    return chosen if len(chosen) > 1 else range(chosen.start, chosen.start + len(chosen))


def _listed(arrays: dict[int, Array], shape: Shape, picked: Shape, stride: int) -> _Listed:
    """Return what index arrays ask for together. `stride` is that of the last axis of `picked`."""
    xp, own = library(), np.broadcast_shapes(*(index.shape for index in arrays.values()))
    indices = [np.broadcast_to(index, own).reshape(-1) for index in arrays.values()]
    offsets = xp.zeros(1, np.int64)
    for axis, n in enumerate(own, len(picked) - len(own)):
        offsets = (offsets[:, None] + xp.arange(n) * stride * math.prod(picked[axis + 1 :])).ravel()
    return _Listed(tuple(arrays), flat_positions(indices, [shape[i] for i in arrays]), offsets)


def _found(pattern: Pattern, lists: list[_Listed], slices: list[_Sliced]) -> tuple[Array, Array]:
    """Return the entries that are picked, some perhaps many times, and their new positions."""
    xp = library()
    if not lists and (lead := next((s for s in slices if _is_short(s, pattern)), None)):
        steps = xp.arange(len(lead.chosen))
        labels = xp.arange(lead.chosen.start, lead.chosen.stop, lead.chosen.step, np.int64)
        lists = [_Listed((lead.axis,), labels, steps * lead.stride)]
        slices = [other for other in slices if other is not lead]
    # The narrowest slice goes first, and leaves the others least to do.
    slices = sorted(slices, key=lambda s: len(s.chosen) / pattern.shape[s.axis])
    if lists:
        places, entries = _looked_up(pattern, lists[0])
        positions = take(lists[0].offsets, places)
    elif slices:
        (axis, chosen, stride), *slices = slices
        entries = _inside(pattern.coordinates(axis), chosen)
        positions = _offsets(take(pattern.coordinates(axis), entries), chosen, stride)
    else:
        entries, positions = xp.arange(pattern.nnz), xp.zeros(pattern.nnz, np.int64)
    for axes, labels, offsets in lists[1:]:
        order, own = np.argsort(labels), pattern.by(axes)
        wanted = Partition(own.count, labels[order], is_sorted=True)
        hits, places = entries_of(wanted, take(own.labels, entries))
        entries, positions = take(entries, hits), take(positions, hits) + offsets[order][places]
    for axis, chosen, stride in slices:
        along = take(pattern.coordinates(axis), entries)
        if len(chosen) < pattern.shape[axis]:
            hits = _inside(along, chosen)
            entries, positions, along = (take(x, hits) for x in (entries, positions, along))
        positions += _offsets(along, chosen, stride)
    return entries, positions


def _inside(coordinates: Array, chosen: range) -> Array:
    """Return which of the coordinates a slice picks, by number."""
    low, high = sorted((chosen[0], chosen[-1]))
    inside = (coordinates >= low) & (coordinates <= high)
    if abs(chosen.step) > 1:
        inside &= (coordinates - low) % abs(chosen.step) == 0
    return np.flatnonzero(inside)


def _offsets(coordinates: Array, chosen: range, stride: int) -> Array:
    """Return what coordinates that a slice picks add to positions in the result."""
    steps = coordinates - chosen.start if chosen.start else coordinates
    return np.multiply(steps if chosen.step == 1 else steps // chosen.step, stride, dtype=np.int64)


def _is_short(sliced: _Sliced, pattern: Pattern) -> bool:
    """Return whether to look a slice's positions up, rather than test every entry."""
    count, n = len(sliced.chosen), pattern.shape[sliced.axis]
    return count <= pattern.nnz and (count * FEW <= n if sliced.axis else count < n)


def _looked_up(pattern: Pattern, wanted: _Listed) -> tuple[Array, Array]:
    """Return arrays `i, j` of all the pairs in which entry `j` has the `i`-th wanted label."""
    first = tuple(range(len(wanted.axes)))
    if wanted.axes == first:
        return entries_of(pattern.by(first), wanted.labels)
    others = (axis for axis in range(len(pattern.shape)) if axis not in wanted.axes)
    moved, order = pattern.transposed((*wanted.axes, *others))
    places, entries = entries_of(moved.by(first), wanted.labels)
    return places, take(order, entries)
