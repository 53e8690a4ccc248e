"""Looking rows up in a table."""

from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.gather import take
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.backend.sparse.partition import Partition
from fastgrad.ops.base import Op, Patch


class Rows(NamedTuple):
    """Some rows of a matrix, which may repeat. A leaf's gradient that lies in them stays sparse."""

    numbers: Array

    def add(self, array: Array, values: Array) -> None:
        groups = LabelGroups(Partition(len(array), self.numbers), rest=values.shape[1:])
        array += groups.reduce("any" if values.dtype == bool else "sum", values).values

    def mark(self, mask: Array, kept: Array | None) -> None:
        self.add(mask, broadcast_mask(None, (len(self.numbers), 1)) if kept is None else kept)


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
        if ids.size and not rows:
            checks.settle()
        flat = to_library(ids.reshape(-1), library()).astype(np.int64)
        self.ids = Partition(rows, np.clip(flat, 0, rows - 1))  # A GPU's range check raises late.
        self.shape, self.sparse = ids.shape, sparse
        self.counted = None if padding is None else flat != padding

    def forward(self, table: Array) -> Array:
        return take(table, self.ids.labels).reshape(*self.shape, table.shape[1])

    def rows_of(self, grad: Array) -> Array:
        rows = grad.reshape(self.ids.size, grad.shape[-1])
        return rows if self.counted is None else select(self.counted[:, None], rows)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return LabelGroups(self.ids, rest=shape[1:]).reduce("sum", self.rows_of(grad)).values

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array | Patch, Array | Patch | None]:
        if not self.sparse:
            return super().masked_vjp(index, grad, kept, shape)
        counted = slice(None) if self.counted is None else self.counted
        rows = Rows(self.ids.labels[counted])
        read: Any = None if kept is None else self.rows_of(kept)[counted]  # None marks them all.
        return Patch(rows, self.rows_of(grad)[counted]), Patch(rows, read)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None and self.counted is None:
            return broadcast_mask(self.ids.is_occupied[:, None], shape)
        used = self.rows_of(broadcast_mask(kept, (*self.shape, 1 if kept is None else shape[1])))
        groups = LabelGroups(self.ids, rest=used.shape[1:])
        return broadcast_mask(groups.reduce("any", used).values, shape)
