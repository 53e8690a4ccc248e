"""Which sample's loss reads each entry of an array: the label that per-sample gradients follow.

Owners are a host array of sample numbers with the rank of what they describe, and length 1 along
the axes where they do not change. So they are tiny: (B, 1) for a batch of rows, and (T * B, 1) once
that is merged with time. Where an entry would have two owners, these functions return None.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import to_host

SampleIds: TypeAlias = NDArray[Any]

NO_SAMPLE = -1
"""The owner of an entry that no loss reads."""


def nobody(shape: Shape) -> SampleIds:
    """Return owners of this very shape, with no entry read."""
    return np.full(shape, NO_SAMPLE, np.int32)


def along(axis: int, owners: SampleIds, ndim: int) -> SampleIds:
    """Return the owners of an array in which they change along one axis, as listed."""
    return owners.reshape([-1 if i == axis else 1 for i in range(ndim)])


def varying(owners: SampleIds) -> list[int]:
    """Return the axes along which the owners may change."""
    return [axis for axis, n in enumerate(owners.shape) if n > 1]


def _agree(part: SampleIds, whole: SampleIds) -> bool:
    return bool(((part == whole) | (part == NO_SAMPLE)).all())


def fold(owners: SampleIds, axes: Iterable[int]) -> SampleIds | None:
    """Return the one owner along `axes`, which keep length 1."""
    axes = tuple(axis for axis in axes if owners.shape[axis] > 1)
    if not axes:
        return owners
    folded = owners.max(axes, keepdims=True)
    return folded if _agree(owners, folded) else None


def fold_to(owners: SampleIds | None, shape: Shape) -> SampleIds | None:
    """Undo a broadcast from `shape`."""
    if owners is None:
        return None
    lead = owners.ndim - len(shape)
    folded = fold(owners, (i for i in range(owners.ndim) if i < lead or shape[i - lead] == 1))
    return None if folded is None else folded.reshape((1,) * -lead + folded.shape[max(lead, 0) :])


def merge(a: SampleIds | None, b: SampleIds | None) -> SampleIds | None:
    """Return the owners under two uses of one array."""
    if a is None or b is None or a is b:
        return None if b is None else a
    merged = np.asarray(np.maximum(a, b))
    return tidy(merged) if _agree(a, merged) and _agree(b, merged) else None


def tidy(owners: SampleIds) -> SampleIds:
    """Cut the axes along which the owners do not change to length 1."""
    for axis in reversed(varying(owners)):
        first = owners[(slice(None),) * axis + (slice(1),)]
        if not owners.strides[axis] or (owners == first).all():
            owners = first
    return owners


def by_label(owners: SampleIds, labels: Array, count: int) -> SampleIds | None:
    """Return the owners of `count` rows, where row `labels[i]` is read on behalf of `owners[i]`."""
    labels, found = to_host(labels), nobody((count, *owners.shape[1:]))
    owners = np.broadcast_to(owners, (len(labels), *owners.shape[1:]))
    np.maximum.at(found, labels, owners)
    return found if _agree(owners, found[labels]) else None


def at_labels(owners: SampleIds, shape: Shape, labels: Array) -> SampleIds:
    """Return the owners at some flat positions of an array of `shape`."""
    if owners.size == 1:
        return owners.reshape(1)
    return np.broadcast_to(owners, shape)[np.unravel_index(to_host(labels), shape)]


def reshaped(owners: SampleIds, shape: Shape, new_shape: Shape) -> SampleIds:
    """Return the owners after a reshape in C order."""
    last = max(varying(owners), default=-1) + 1
    sizes, new_sizes = (np.cumprod((1, *lengths)).tolist() for lengths in (shape, new_shape))
    # Past the first boundary that the two shapes have in common, nothing changes.
    cut = next(i for i in range(last, len(sizes)) if sizes[i] in new_sizes)
    new_cut = new_sizes.index(sizes[cut])
    lead = np.broadcast_to(owners.reshape(owners.shape[:cut]), shape[:cut])
    return tidy(lead.reshape(new_shape[:new_cut] + (1,) * (len(new_shape) - new_cut)))
