"""Sample ids: for each entry of an array, the number of the one sample whose loss reads it.

Ids are a host array with the rank of the array that they describe, and length 1 along the axes
where they do not change. So they are tiny: [[0], [1], [2]] for a batch of three rows, and of shape
(T * B, 1) once a batch is merged with time. Where two samples would read one entry, the entry is
*shared*, and the functions here return None.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import to_host

SampleIds: TypeAlias = NDArray[Any]

NO_SAMPLE = -1
"""The id of an entry that no loss reads."""


class Cotangent(NamedTuple):
    """The gradient of the summed losses at a node, and the sample that each entry of it is from."""

    grad: Array
    kept: Array | None  # The entries that count towards a loss. None means all.
    sample_ids: SampleIds
    by_chance: bool = False  # The ids came through a lookup in which no samples happened to meet.


def unread(shape: Shape) -> SampleIds:
    """Return ids of exactly this shape that are all `NO_SAMPLE`."""
    return np.full(shape, NO_SAMPLE, np.int32)


def varying_axes(ids: SampleIds) -> list[int]:
    """Return the axes along which the ids may change."""
    return [axis for axis, n in enumerate(ids.shape) if n > 1]


def _agree(part: SampleIds, whole: SampleIds) -> bool:
    return bool(((part == whole) | (part == NO_SAMPLE)).all())


def collapse(ids: SampleIds, axes: Iterable[int]) -> SampleIds | None:
    """Reduce `axes` to length 1, or return None if different samples lie along them."""
    axes = tuple(axis for axis in axes if ids.shape[axis] > 1)
    if not axes:
        return ids
    collapsed = ids.max(axes, keepdims=True)
    return collapsed if _agree(ids, collapsed) else None


def unbroadcast_ids(ids: SampleIds | None, shape: Shape) -> SampleIds | None:
    """Return the ids of an array of `shape`, given those of its broadcast."""
    if ids is None:
        return None
    lead = ids.ndim - len(shape)
    collapsed = collapse(ids, (i for i in range(ids.ndim) if i < lead or shape[i - lead] == 1))
    if collapsed is None:
        return None
    return collapsed.reshape((1,) * -lead + collapsed.shape[max(lead, 0) :])


def merge(a: SampleIds | None, b: SampleIds | None) -> SampleIds | None:
    """Combine the ids from two uses of one array, or return None if they conflict."""
    if a is None or b is None or a is b:
        return None if b is None else a
    merged = np.asarray(np.maximum(a, b))
    return compact(merged) if _agree(a, merged) and _agree(b, merged) else None


def compact(ids: SampleIds) -> SampleIds:
    """Cut the axes along which the ids do not change to length 1."""
    for axis in reversed(varying_axes(ids)):
        first = ids[(slice(None),) * axis + (slice(1),)]
        if not ids.strides[axis] or (ids == first).all():
            ids = first
    return ids


def by_label(ids: SampleIds, labels: Array, count: int) -> SampleIds | None:
    """Return the ids of a table of `count` rows, given the `ids` of `table[labels]`."""
    labels, found = to_host(labels), unread((count, *ids.shape[1:]))
    ids = np.broadcast_to(ids, (len(labels), *ids.shape[1:]))
    np.maximum.at(found, labels, ids)
    return found if _agree(ids, found[labels]) else None


def at_labels(ids: SampleIds, shape: Shape, labels: Array) -> SampleIds:
    """Return the ids of `array.flat[labels]`, given the `ids` and the `shape` of the array."""
    if ids.size == 1:
        return ids.reshape(1)
    return np.broadcast_to(ids, shape)[np.unravel_index(to_host(labels), shape)]


def reshaped(ids: SampleIds, shape: Shape, new_shape: Shape) -> SampleIds:
    """Return the ids after a reshape in C order."""
    last = max(varying_axes(ids), default=-1) + 1
    sizes, new_sizes = (np.cumprod((1, *lengths)).tolist() for lengths in (shape, new_shape))
    # Past the first boundary that the two shapes have in common, nothing changes.
    cut = next(i for i in range(last, len(sizes)) if sizes[i] in new_sizes)
    new_cut = new_sizes.index(sizes[cut])
    lead = np.broadcast_to(ids.reshape(ids.shape[:cut]), shape[:cut])
    return compact(lead.reshape(new_shape[:new_cut] + (1,) * (len(new_shape) - new_cut)))
