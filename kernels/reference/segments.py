"""Segments, padded so that they can be treated as slices."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..interface import Array, Hidden, Labelled, Segments, Slices


class Batch(NamedTuple):
    """Some groups as slices, of shape (groups, columns, padded length)."""

    groups: Array
    entries: Array  # Row numbers in `values`, of shape (groups, padded length).
    real: Array  # False where `entries` is padding.
    padded: Array  # Room for a result in the shape of the slices.

    def gather(self, array: Array) -> Array:
        return array[self.entries].swapaxes(1, 2)

    def scatter(self, out: Array) -> None:
        out[self.entries[self.real]] = self.padded.swapaxes(1, 2)[self.real]


def batches(segments: Segments) -> Iterator[tuple[Batch, Slices]]:
    """Yield groups of like length together, so that padding at most doubles them."""
    offsets, order = segments.partition.offsets, segments.partition.order
    lengths = np.diff(offsets)
    bits = np.frexp(lengths)[1]
    for size in np.unique(bits[lengths > 0]):
        groups = np.flatnonzero(bits == size)
        steps = np.arange(lengths[groups].max())
        real = steps < lengths[groups, None]
        entries = offsets[groups, None] + steps * real
        entries = entries if order is None else order[entries]
        values = segments.values[entries].swapaxes(1, 2)
        batch = Batch(groups, entries, real, np.empty_like(values))
        valid = True if isinstance(segments.mask, Hidden) else batch.gather(segments.mask)
        yield batch, Slices(values, np.broadcast_to(valid & real[:, None], values.shape), 2)


def as_segments(source: Labelled) -> Segments:
    """Sort the labels. The rows that they skip are in no group."""
    (values, mask), labels, count = source
    order = np.argsort(labels, kind="stable")
    offsets = np.searchsorted(labels[order], np.arange(count + 1))
    mask = values == values if mask is Hidden.NAN else mask
    mask = mask if isinstance(mask, Hidden) else mask.reshape(len(labels), -1)
    partition = SimpleNamespace(count=count, order=order, offsets=offsets)
    return Segments(values.reshape(len(labels), -1), mask, partition)
