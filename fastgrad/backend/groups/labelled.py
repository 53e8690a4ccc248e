"""Groups of entries given by a partition: what a sparse layout or a list of labels reduces."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.dense import Groups
from fastgrad.backend.launch.gather import as_matrix, take
from fastgrad.backend.launch.ranks import order_statistics
from fastgrad.backend.launch.reduce import Reduced, narrowed, result_dtype, written_as
from fastgrad.backend.layout.masks import is_all_true
from fastgrad.backend.layout.slicing import kernels_by_size
from fastgrad.backend.sparse.partition import Partition
from fastgrad.kernels import interface


class LabelGroups(Groups):
    """Entries of shape (n, *rest), grouped along their first axis.

    A result has `shape`, which holds (groups, *rest) in C order.
    """

    def __init__(
        self,
        partition: Partition,
        mask: Array | None = None,
        rest: Shape = (),
        shape: Shape | None = None,
    ) -> None:
        self.partition, self.rest = partition, rest
        self.shape = (partition.count, *rest) if shape is None else shape
        self.mask = Hidden.NOTHING if mask is None or is_all_true(mask) else mask

    def _shown(self, values: Array) -> Array | None:
        return self.valid

    def _segments(self, values: Array) -> interface.Segments:
        mask = Hidden.NOTHING if (valid := self._shown(values)) is None else as_matrix(valid)
        return interface.Segments(as_matrix(values), mask, self.partition)

    def _source(self, values: Array) -> interface.Segments | interface.Labelled:
        return self._segments(values)

    def reduce(
        self, statistic: str, values: Array, fill: Any = 0, ddof: float = 0, count: bool = False
    ) -> Reduced:
        xp, size = library_of(values), math.prod(self.shape)
        dtype = result_dtype(statistic, values.dtype)
        fill = written_as(dtype, fill)
        if values.size:
            out, counts = xp.empty(size, fill.dtype), xp.empty(size, np.int64) if count else None
            kernels = kernels_by_size(values)
            kernels.reduce(statistic, self._source(values), out, counts, fill, ddof)
        else:
            out, counts = xp.full(size, fill, fill.dtype), xp.zeros(size, np.int64)
        result = narrowed(out, dtype).reshape(self.shape)
        return Reduced(result, None if counts is None else counts.reshape(self.shape))

    def reduce_gradient(self, statistic: str, values: Array, grad: Array, ddof: float) -> Array:
        out = _empty_like(values)
        if out.size:
            flat = library_of(values).ascontiguousarray(grad.reshape(-1), np.float64)
            kernels = kernels_by_size(out)
            kernels.reduce_gradient(statistic, self._segments(values), flat, as_matrix(out), ddof)
        return out

    def softmax(self, values: Array, log: bool, fill: float) -> Array:
        values = values.astype(result_dtype("mean", values.dtype), copy=False)
        out = _empty_like(values)
        if out.size:
            kernels = kernels_by_size(out)
            kernels.softmax(self._segments(values), as_matrix(out), log, float(fill))
        return out

    def softmax_gradient(self, result: Array, grad: Array, log: bool) -> Array:
        out = _empty_like(result)
        if out.size:
            kernels = kernels_by_size(out)
            kernels.softmax_gradient(self._segments(result), as_matrix(grad), as_matrix(out), log)
        return out

    def spread(self, result: Array) -> Array:
        result = result.reshape(self.partition.count, *self.rest)
        if len(result) == 1:
            return np.broadcast_to(result, (self.partition.size, *self.rest))
        return take(result, self.partition.labels)

    def rowwise(self, function: Callable[..., Array], *entries: Any, pad: Any = 0) -> Any:
        dtype = function(*(values[:0, None] for values in entries)).dtype
        out = library_of(entries[0]).empty(self.partition.size, dtype)
        for places, real in self.padded():
            rows = (np.where(real, x[places], x.dtype.type(pad)) for x in entries)
            out[places[real]] = function(*rows)[real]
        return out

    def padded(self) -> Iterator[tuple[Array, Array]]:
        """Yield matrices of entries' numbers, a group in each row, and which are not padding."""
        offsets = self.partition.offsets
        lengths = np.diff(offsets)
        # Groups of like length make one matrix, so padding at most doubles them.
        for bits in range(int(lengths.max()).bit_length() if self.partition.size else 0):
            groups = np.flatnonzero(lengths >> bits == 1)
            if len(groups):
                steps = library_of(offsets).arange(int(lengths[groups].max()))
                real = steps < lengths[groups, None]
                yield self.partition.entries(offsets[groups, None] + steps * real), real

    def order_statistics(self, values: Array, ranks: Array) -> Array:
        valid, order = self._shown(values), self.partition.order
        if order is not None:
            values, valid = take(values, order), None if valid is None else take(valid, order)
        mask = Hidden.NOTHING if valid is None else valid
        return order_statistics(values, mask, 1, self.partition.offsets, ranks)


def _empty_like(values: Array) -> Array:
    return pool.empty(library_of(values), values.shape, values.dtype)
