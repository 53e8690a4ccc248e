"""Looking rows up in a table."""

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.gather import take
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.backend.owners import SampleIds, by_label, fold
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.segments import LabelGroups
from fastgrad.ops.base import Factors, Op, RowPatch


class Embedding(Op):
    """`table[ids]`, for a table of `rows` rows. The ids are checked and copied.

    The row `padding`, which is not negative, gets no gradient. With `sparse`, a leaf's gradient
    stores only the rows that were read.
    """

    name = "embedding"
    drops = fresh = linear = looks_up = True

    def __init__(
        self, ids: Array, rows: int, padding: int | None = None, sparse: bool = False
    ) -> None:
        checks.in_range(ids, 0, rows, f"a table of {rows} rows")
        if ids.size and not rows:
            checks.settle()
        flat = to_library(ids.reshape(-1), library()).astype(np.int64)
        self.ids = Partition(rows, np.clip(flat, 0, rows - 1))  # A device's verdict may come late.
        self.shape, self.sparse = ids.shape, sparse
        self.counted = None if padding is None else flat != padding

    def forward(self, table: Array) -> Array:
        return take(table, self.ids.labels).reshape(*self.shape, table.shape[1])

    def _rows(self, grad: Array) -> Array:
        rows = grad.reshape(self.ids.size, grad.shape[-1])
        return rows if self.counted is None else select(self.counted[:, None], rows)

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return LabelGroups(self.ids, rest=shape[1:]).reduce("sum", self._rows(grad)).values

    def row_gradient(self, grad: Array) -> RowPatch | None:
        if not self.sparse:
            return None
        counted = slice(None) if self.counted is None else self.counted
        return RowPatch(self.ids.labels[counted], self._rows(grad)[counted])

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None and self.counted is None:
            return broadcast_mask(self.ids.is_occupied[:, None], shape)
        used = self._rows(broadcast_mask(kept, (*self.shape, 1 if kept is None else shape[1])))
        return broadcast_mask(
            LabelGroups(self.ids, rest=used.shape[1:]).reduce("any", used).values, shape
        )

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        listed = np.broadcast_to(owners, (*self.shape, owners.shape[-1]))
        return by_label(listed.reshape(self.ids.size, -1), self.ids.labels, shape[0])

    def terms(self, index: int, owners: SampleIds, grad: Array, shape: Shape) -> Factors | None:
        if (rows := fold(owners, [owners.ndim - 1])) is None:
            return None
        right = self._rows(grad).reshape(*self.shape, 1, shape[1])
        return Factors(self.ids.labels.reshape(self.shape), right, rows[..., 0])
