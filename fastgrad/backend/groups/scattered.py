"""Groups given by a user's labels. If they are few, reducing them takes no sort and no copy."""

import operator
from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden, Shape, cached_property
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.gather import index_dtype
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.layout.masks import broadcast_mask, is_all_true, is_surely_full, mask_and
from fastgrad.backend.layout.slicing import as_columns
from fastgrad.backend.sparse.partition import Partition
from fastgrad.kernels import interface

_ROWS_IN_A_GROUP = 4  # With fewer on average, a sorted copy is smaller than the groups' states.
_MANY_LABELS = 1 << 18


class ScatteredGroups(LabelGroups):
    """Entries of shape (n, *rest), with a label below `count` for each row, or -1 to skip it.

    The mask need not hide the rows that are skipped. Gradients need groups that are `settled`.
    """

    _may_skip = True

    def __init__(self, labels: Array, count: int, mask: Array | Hidden | None, rest: Shape) -> None:
        self.labels, self.count, self.rest, self.shape = labels, count, rest, (count, *rest)
        is_full = not isinstance(mask, Hidden) and is_all_true(mask)
        self.mask = Hidden.NOTHING if mask is None or is_full else mask

    @cached_property
    def partition(self) -> Partition:
        labels = self.labels.astype(index_dtype(self.count), copy=False)
        return Partition(self.count, np.clip(labels, 0, max(self.count - 1, 0)))

    def settled(self) -> "ScatteredGroups":
        """Return the same groups with labels of their own, and a mask that hides skipped rows."""
        other = self.under(self._without_skipped(self.valid))
        other.partition, other.labels = self.partition, self.partition.labels
        other._may_skip = False
        return other

    def _without_skipped(self, valid: Array | None) -> Array | None:
        if not self._may_skip or is_surely_full(used := self.labels >= 0):
            return valid
        used = used.reshape(-1, *[1] * len(self.rest))
        return mask_and(valid, broadcast_mask(used, (len(used), *self.rest)))

    def _shown(self, values: Array) -> Array | None:
        return self._without_skipped(values == values if self.mask is Hidden.NAN else self.valid)

    def _source(self, values: Array) -> interface.Segments | interface.Labelled:
        # A GPU could not scatter in a fixed order.
        if on_device(values) or len(values) < _ROWS_IN_A_GROUP * self.count:
            return super()._source(values)
        labels = library_of(values).ascontiguousarray(self.labels)
        return interface.Labelled(as_columns(values, self.mask, 1), labels, self.count)


def checked_labels(values: Array, valid: Array | None, count: int | None) -> tuple[Array, int]:
    """Return flat integer labels, with -1 for the missing ones, and the number of groups."""
    if count is not None and (count := operator.index(count)) < 0:
        raise ValueError(f"num_groups cannot be negative, got {count}.")
    if not values.size:
        return library_of(values).zeros(0, np.int64), count or 0
    if values.dtype.kind == "b":
        raise not_labels(values.dtype)
    if values.dtype.kind == "f":
        valid = mask_and(valid, values == values)
        values = np.where(valid, values, -1).astype(np.float64, copy=False)
        checks.require(((np.floor(values) == values) & (abs(values) < 2**62)).all(), _fractional)
        values = values.astype(np.int64)
    elif valid is not None:
        # The largest uint64 must not turn into -1.
        values = np.minimum(values, 2**62) if values.dtype == np.uint64 else values
        values = np.where(valid, values.astype(np.int64), -1)
    values = values.reshape(-1)
    # NumPy's own are slower on many, and its `argmin` would copy a read-only file.
    ends: Any = [
        getattr(values, end)() if values.size < _MANY_LABELS else reduce_all(end, values, (0,))
        for end in ("min", "max")
    ]
    count = max(int(ends[1]) + 1, 0) if count is None else count
    ends = np.stack([library_of(values).asarray(end) for end in ends])
    checks.in_range(ends, -1, count, f"a label among {count} groups")
    return values, count


def not_labels(dtype: Any) -> TypeError:
    """Return the error for labels that are not numbers."""
    return TypeError(
        f"labels must be integers or a Categorical, but are {dtype}; fastgrad.factorize(labels) "
        "numbers them, and gives -1 to the missing ones."
    )


def _fractional() -> None:
    raise ValueError("labels must be whole numbers or NaN; fastgrad.factorize numbers any others.")
