"""Reductions and softmax over segments, which are padded to become slices."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..interface import Array, Hidden, Segments, Slices, Statistic
from .reduce import reduce
from .reduce_gradient import reduce_gradient
from .softmax import softmax, softmax_gradient


class _Batch(NamedTuple):
    """Some groups as slices, of shape (groups, columns, padded length)."""

    groups: Array
    entries: Array  # Of shape (groups, padded length).
    real: Array  # Which of those are no padding.

    def gather(self, array: Array) -> Array:
        return array[self.entries].swapaxes(1, 2)

    def slices(self, segments: Segments) -> Slices:
        values = self.gather(segments.values)
        valid = True if isinstance(segments.mask, Hidden) else self.gather(segments.mask)
        return Slices(values, np.broadcast_to(valid & self.real[:, None], values.shape), 2)

    def scatter(self, padded: Array, out: Array) -> None:
        out[self.entries[self.real]] = padded.swapaxes(1, 2)[self.real]


def _batches(segments: Segments) -> Iterator[tuple[_Batch, Slices]]:
    """Yield groups of like length together, so that padding at most doubles them."""
    offsets, order = segments.partition.offsets, segments.partition.order
    lengths = np.diff(offsets)
    bits = np.frexp(lengths)[1]
    for size in np.unique(bits[lengths > 0]):
        groups = np.flatnonzero(bits == size)
        steps = np.arange(lengths[groups].max())
        real = steps < lengths[groups, None]
        entries = offsets[groups, None] + steps * real
        batch = _Batch(groups, entries if order is None else order[entries], real)
        yield batch, batch.slices(segments)


def segment_reduce(
    statistic: Statistic,
    segments: Segments,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    shape = segments.partition.count, segments.values.shape[1]
    results, totals = np.full(shape, fill), np.zeros(shape, np.int64)
    for batch, slices in _batches(segments):
        result, total = results[batch.groups], totals[batch.groups]
        reduce(statistic, slices, result.reshape(-1), total.reshape(-1), fill, ddof)
        if statistic in ("argmax", "argmin"):
            found = np.take_along_axis(batch.entries, np.where(total > 0, result, 0), 1)
            result = np.where(total > 0, found, result)
        results[batch.groups], totals[batch.groups] = result, total
    out[:] = results.reshape(-1)
    if counts is not None:
        counts[:] = totals.reshape(-1)


def segment_reduce_gradient(
    statistic: Statistic, segments: Segments, grad: Array, out: Array, ddof: float
) -> None:
    grad = grad.reshape(segments.partition.count, -1)
    for batch, slices in _batches(segments):
        padded = np.empty_like(slices.values)
        reduce_gradient(statistic, slices, grad[batch.groups].reshape(-1), padded, ddof)
        batch.scatter(padded, out)


def segment_softmax(segments: Segments, out: Array, log: bool, fill: float) -> None:
    for batch, slices in _batches(segments):
        padded = np.empty_like(slices.values)
        softmax(slices, padded, log, fill)
        batch.scatter(padded, out)


def segment_softmax_gradient(segments: Segments, grad: Array, out: Array, log: bool) -> None:
    for batch, slices in _batches(segments):
        padded = np.empty_like(slices.values)
        softmax_gradient(slices, batch.gather(grad), padded, log)
        batch.scatter(padded, out)
