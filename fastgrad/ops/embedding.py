"""Looking rows up in a table."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.gather import take
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.backend.sparse.partition import Partition
from fastgrad.ops.base import Op, Patch
from fastgrad.ops.sparse import Places


class Rows(Places):
    """Some rows of a matrix. A leaf's gradient that lies in them stays sparse."""


class Embedding(Op):
    """`table[ids]`, for a table of `rows` rows. The ids are checked and copied.

    The row `padding`, which is not negative, gets no gradient. With `sparse`, a leaf's gradient
    stores only the rows that were read.
    """

    name = "embedding"
    drops = fresh = True

    def __init__(
        self, ids: Array, rows: int, padding: int | None = None, sparse: bool = False
    ) -> None:
        checks.in_range(ids, 0, rows, f"a table of {rows} rows")
        flat = self.numbers = ids.ravel().astype(np.int64)
        if (xp := library()) is not np or type(flat) is not np.ndarray:
            if ids.size and not rows:
                checks.settle()
            flat = to_library(flat, xp)
            self.numbers = np.clip(flat, 0, rows - 1)  # A GPU's range check raises late.
        self.shape, self.rows, self.sparse = ids.shape, rows, sparse
        self.counted = None if padding is None else flat != padding

    @cached_property
    def ids(self) -> Partition:
        return Partition(self.rows, self.numbers)

    def forward(self, table: Array) -> Array:
        rows = take(table, self.numbers)
        return rows if len(self.shape) == 1 else rows.reshape(*self.shape, table.shape[1])

    def rows_of(self, grad: Array) -> Array:
        rows = grad.reshape(len(self.numbers), grad.shape[-1])
        return rows if self.counted is None else select(self.counted[:, None], rows)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return LabelGroups(self.ids, rest=shape[1:]).reduce("sum", self.rows_of(grad)).values

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array | Patch, Array | Patch | None]:
        if not self.sparse:
            return super().masked_vjp(index, grad, kept, shape)
        numbers, values = self.numbers, grad.reshape(len(self.numbers), shape[1])
        read: Any = None if kept is None else kept.reshape(values.shape)  # None marks them all.
        if (counted := self.counted) is not None:
            numbers, values = numbers[counted], values[counted]
            read = None if read is None else read[counted]
        rows = Rows(numbers)
        return Patch(rows, values), Patch(rows, read)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None and self.counted is None:
            return broadcast_mask(self.ids.is_occupied[:, None], shape)
        used = self.rows_of(broadcast_mask(kept, (*self.shape, 1 if kept is None else shape[1])))
        groups = LabelGroups(self.ids, rest=used.shape[1:])
        return broadcast_mask(groups.reduce("any", used).values, shape)
