"""Finds blocks in `Columns`: down one column, or across 16 neighbouring ones."""

import math
from typing import Any, NamedTuple

from ..interface import Columns, Hidden
from .blocks import Operand, Sources
from .values import WIDTH, Number

_AHEAD = 16  # Prefetch distance, in reads.


class Layout(NamedTuple):
    """`Columns` as a kernel's arguments, or their stand-ins. Strides count entries."""

    values: Any
    mask: Any  # None if there is no array.
    rows: Any
    outer: Any
    inner: Any
    row_stride: Any
    outer_stride: Any
    inner_stride: Any
    mask_row_stride: Any
    mask_outer_stride: Any
    mask_inner_stride: Any

    @classmethod
    def of(cls, columns: Columns) -> "Layout":
        values, mask = columns.values, None if isinstance(columns.mask, Hidden) else columns.mask
        strides = [stride // values.itemsize for stride in values.strides]
        return cls(
            values, mask, *values.shape, *strides, *(strides if mask is None else mask.strides)
        )

    def lies_by_rows(self) -> bool:
        """Return whether neighbours in memory are in one row, and not in one column."""
        return bool(self.inner > 1 and abs(self.inner_stride) < abs(self.row_stride))

    def sources(self, hides_nan: bool, across: bool, *place: Number) -> Sources:
        """Return the sources of a block that starts at `place`: a row, and a column's indices."""

        def operand(start: Any, *strides: Any) -> Operand:
            for stride, index in zip(strides, place, strict=True):
                start += stride * index
            stride, step = (strides[2], strides[0]) if across else (strides[0], strides[0] * WIDTH)
            return Operand(start, stride, step, step * _AHEAD)

        mask = math.nan if hides_nan else self.mask and operand(self.mask, *self[8:])
        return Sources(operand(self.values, *self[5:8]), mask, None)
