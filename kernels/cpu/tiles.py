"""Matrices of any strides, for loops that want their entries side by side.

Entries with gaps between them are gathered into a *tile* on the stack, and scattered back from it.
"""

from typing import Any

import numpy as np

from .control import span, subroutine, when
from .memory import Pointer
from .values import Number, Value

TILE = 512  # Entries.


class Matrix:
    """An array that may be absent, and is then at the address 0. Strides count entries."""

    def __init__(self, first: Pointer, row_stride: Value, column_stride: Value) -> None:
        self.first, self.row_stride, self.column_stride = first, row_stride, column_stride
        self.exists = first.address != 0
        self.has_gaps = self.exists & (column_stride != 1)
        self.tile = Pointer.on_stack(first.dtype, TILE)

    def at(self, row: Value, column: Value) -> Pointer:
        return self.first + (row * self.row_stride + column * self.column_stride)

    def gather(self, start: Pointer, count: Value) -> Pointer:
        """Return `count` entries of a row, contiguous. If it has gaps, `count` must be <= TILE."""
        with when(self.has_gaps):
            copy_strided(self.tile, 1, start, self.column_stride, count)
        return start.unless(self.has_gaps, self.tile)

    def scatter(self, start: Pointer, count: Value) -> None:
        """Put back what `gather` took."""
        with when(self.has_gaps):
            copy_strided(start, self.column_stride, self.tile, 1, count)


def copy_strided(to: Pointer, step: Number, source: Pointer, stride: Number, count: Value) -> None:
    """Copy `count` entries that lie `stride` apart to places that lie `step` apart."""
    for end in to, to + (count - 1) * step, source, source + (count - 1) * stride:
        end.check(1)
    _copy(np.dtype(f"u{to.dtype.itemsize}"), to.address, step, source.address, stride, count)


@subroutine
def _copy(
    dtype: np.dtype[Any], to: Value, step: Value, source: Value, stride: Value, count: Value
) -> None:
    for i in span(0, count):
        Pointer(to, dtype)[i * step] = Pointer(source, dtype)[i * stride]
