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
_GRAD, _CHUNKS, _FIRST_CHUNK = map(FIELDS.index, ("grad", "chunks", "first_chunk"))
# Along a row of a transposed gradient each entry has its own cache line, which the next rows need
# again. Where the stride is a power of two, the cache holds only about this many of them.
_ACROSS_WIDTH = 32


def build(targets: Sequence[Target], grad_itemsize: int, chunk: int) -> tuple[Array, int]:
    """Return the table, on the host, and how many chunks of about `chunk` entries it has."""
    rows, chunks = [_row(target, grad_itemsize, chunk) for target in targets], 0
    for row in rows:
        row[_FIRST_CHUNK], chunks = chunks, chunks + row[_CHUNKS]
    return np.array(rows, np.int64), chunks


def bind(table: Array, grads: Sequence[Array]) -> None:
    """Enter the addresses of this step's gradients."""
    table[:, _GRAD] = list(map(address, grads))


def _row(target: Target, grad_itemsize: int, chunk: int) -> list[int]:
    numbers: list[int] = []
    for matrix in [*[target.param, *target.moments, None, None, None][:4], target.remainder]:
        strides = (0, 0) if matrix is None else (n // matrix.itemsize for n in matrix.strides)
        numbers += 0 if matrix is None else address(matrix), *strides
    (height, width), per_row = target.grad_shape, len(target.scalar) > 1
    numbers += address(target.scalar), target.scalar.itemsize, per_row
    numbers += 0, *(n // grad_itemsize for n in target.grad_strides)
    numbers += (0, 0) if target.rows is None else (address(target.rows), address(target.order))
    chunk_width = width if per_row else min(width, chunk)  # A row's own squares need the whole row.
    if not per_row and 0 < abs(target.grad_strides[0]) < abs(target.grad_strides[1]):
        chunk_width = min(chunk_width, max(_ACROSS_WIDTH, chunk // height))
    chunk_height = max(chunk // chunk_width, 1)
    chunks = -(-height // chunk_height) * -(-width // chunk_width)
    return [*numbers, len(target.param), height, width, chunk_height, chunk_width, chunks, 0]
