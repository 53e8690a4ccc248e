"""An optimizer's parameters as one table of addresses, so that one kernel call updates them all.

Each target is cut into chunks, for CPU threads or GPU blocks to take. A chunk is some rows by some
columns. Chunks are numbered through the whole table, starting in each target at `first_chunk`.
"""

from collections.abc import Sequence

import numpy as np

from .interface import Array, Target, address

# One `Target`'s row of the table, in int64, as cuda/update.cu mirrors it. A matrix takes three
# fields: its address (0 if it is absent), then its row and column strides, in entries.
FIELDS = (
    *("param", "", "", "moment0", "", "", "moment1", "", "", "moment2", "", ""),
    *("remainder", "", "", "scalar", "scalar_bytes", "per_row", "grad", "", ""),
    *("rows", "order", "param_height", "height", "width"),
    *("chunk_height", "chunk_width", "chunks", "first_chunk"),
)
_GRAD, _ROWS, _HEIGHT = map(FIELDS.index, ("grad", "rows", "height"))
_CHUNKS, _FIRST_CHUNK = map(FIELDS.index, ("chunks", "first_chunk"))
# Along a row of a transposed gradient each entry has its own cache line, which the next rows need
# again. Where the stride is a power of two, the cache holds only about this many of them.
_ACROSS_WIDTH = 32


class Table:
    """The table, on the host, in chunks of about `chunk` entries."""

    def __init__(self, targets: Sequence[Target], grad_itemsize: int, chunk: int) -> None:
        rows = [_row(target, grad_itemsize, chunk) for target in targets]
        self.words = np.array(rows, np.int64)
        self._flat = self.words.reshape(-1).data  # Several times quicker with single numbers.
        self._grads = self.words[:, _GRAD]
        self._starts = range(0, self.words.size, len(FIELDS))
        self._count()

    def bind(self, grads: Sequence[int], rows: Sequence[Array | None]) -> None:
        """Enter the addresses of this step's gradients, and any new rows."""
        flat = self._flat
        self._grads[:] = grads
        if rows:
            for start, own in zip(self._starts, rows, strict=True):
                if own is not None:
                    flat[start + _ROWS], flat[start + _HEIGHT] = address(own), len(own)
            self._count()

    def _count(self) -> None:
        flat, self.chunks, self.entries = self._flat, 0, 0
        for start in self._starts:
            height, width, chunk_height, chunk_width = flat[start + _HEIGHT : start + _CHUNKS]
            chunks = -(-height // chunk_height) * -(-width // chunk_width)
            flat[start + _CHUNKS], flat[start + _FIRST_CHUNK] = chunks, self.chunks
            self.chunks, self.entries = self.chunks + chunks, self.entries + height * width


def _row(target: Target, grad_itemsize: int, chunk: int) -> list[int]:
    numbers: list[int] = []
    for matrix in (target.param, *target.state):
        strides = (0, 0) if matrix is None else (n // matrix.itemsize for n in matrix.strides)
        numbers += 0 if matrix is None else address(matrix), *strides
    (height, width), per_row = target.grad_shape, len(target.scalar) > 1
    numbers += address(target.scalar), target.scalar.itemsize, per_row
    numbers += 0, *(n // grad_itemsize for n in target.grad_strides)
    numbers += (0 if array is None else address(array) for array in (target.rows, target.order))
    chunk_width = width if per_row else min(width, chunk)  # A row's own squares need the whole row.
    if not per_row and 0 < abs(target.grad_strides[0]) < abs(target.grad_strides[1]):
        chunk_width = min(chunk_width, max(_ACROSS_WIDTH, chunk // height))
    chunk_height = max(chunk // chunk_width, 1)
    return [*numbers, len(target.param), height, width, chunk_height, chunk_width, 0, 0]
