"""Entries in groups, known by their labels or by where each group starts."""

import numpy as np

from fastgrad.backend import Array, cached_property
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.gather import index_dtype
from fastgrad.backend.layout.slicing import kernels_by_size


class Partition:
    """Which of `count` groups each of `size` entries belongs to. It never changes.

    `kernels.interface.Partition` describes the arrays, which are derived as they are needed.
    """

    def __init__(self, count: int, labels: Array, *, is_sorted: bool = False) -> None:
        self.count, self.size, self.is_sorted = count, len(labels), is_sorted or count == 1
        self.labels = library_of(labels).ascontiguousarray(labels, index_dtype(count))

    @classmethod
    def from_offsets(cls, offsets: Array, size: int) -> "Partition":
        """Return the sorted partition whose groups start at these int64 offsets."""
        made = cls.__new__(cls)
        made.count, made.size, made.is_sorted = len(offsets) - 1, size, True
        made.offsets = offsets
        return made

    @cached_property
    def labels(self) -> Array:
        labels = library_of(self.offsets).empty(self.size, index_dtype(self.count))
        if self.size:
            kernels_by_size(labels).expand(self.offsets, labels)
        return labels

    @cached_property
    def offsets(self) -> Array:
        if not self.is_sorted:
            return self._sorting[0]
        xp = library_of(self.labels)
        groups = xp.arange(self.count + 1, dtype=self.labels.dtype)
        return xp.searchsorted(self.labels, groups).astype(np.int64, copy=False)

    @cached_property
    def sizes(self) -> Array:
        if self.is_sorted:
            return np.diff(self.offsets)
        return np.bincount(self.labels, minlength=self.count)

    @property
    def order(self) -> Array | None:
        return None if self.is_sorted else self._sorting[1]

    @cached_property
    def _sorting(self) -> tuple[Array, Array]:
        xp = library_of(self.labels)
        offsets = xp.zeros(self.count + 1, np.int64)
        order = xp.empty(self.size, index_dtype(self.size))
        if self.size:
            kernels_by_size(order).sort_labels(self.labels, offsets, order)
        return offsets, order

    @cached_property
    def is_occupied(self) -> Array:
        """Whether each group has an entry."""
        found = library_of(self.labels).zeros(self.count, bool)
        found[self.labels] = True
        return found

    @cached_property
    def occupied(self) -> tuple["Partition", Array]:
        """The partition into the groups that are not empty, and their labels in this one."""
        labels, inverse = np.unique(self.labels, return_inverse=True)
        return Partition(len(labels), inverse, is_sorted=self.is_sorted), labels

    @property
    def is_compact(self) -> bool:
        """Whether a number for each group takes little more room than one for each entry."""
        return self.count <= 4 * self.size + 1024

    def economical(self) -> "Partition":
        """Return the same grouping, without its empty groups if they far outnumber the entries."""
        return self if self.is_compact else self.occupied[0]

    def entries(self, ranks: Array) -> Array:
        """Return the entries that stand at these ranks when they are listed group by group."""
        return ranks if self.order is None else library_of(ranks).asarray(self.order)[ranks]
