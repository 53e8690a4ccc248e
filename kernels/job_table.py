"""A batch of updates as one table of addresses, which compiled code can walk by itself.

Each job is cut into chunks, for CPU threads or GPU blocks to take. A chunk is some rows by some
columns. Chunks are numbered through the whole table, and a job knows the number of its first.
"""

import struct
from collections.abc import Sequence

import numpy as np

from .interface import Array, Job, address

# A row of the table, in int64, as cuda/update.cu mirrors it. A matrix is its address, or 0 if it is
# absent, and the strides of its rows and columns, which count entries.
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

_pack = struct.Struct(f"{len(FIELDS)}q").pack


def build(jobs: Sequence[Job], grads: Sequence[Array], chunk: int) -> tuple[Array, int]:
    """Return the table, on the host, and how many chunks of about `chunk` entries it has."""
    for job in jobs:
        if job.packed[0] != chunk:
            job.packed = chunk, _packed(job, grads[0].itemsize, chunk)
    packed = bytearray().join([job.packed[1] for job in jobs])
    table = np.ndarray((len(jobs), len(FIELDS)), np.int64, packed)
    table[:, _GRAD] = list(map(address, grads))
    ends = np.add.accumulate(table[:, _CHUNKS])
    table[1:, _FIRST_CHUNK] = ends[:-1]
    return table, int(ends[-1])


def _packed(job: Job, grad_itemsize: int, chunk: int) -> bytes:
    numbers: list[int] = []
    for matrix in [*[job.param, *job.moments, None, None, None][:4], job.remainder]:
        strides = (0, 0) if matrix is None else (n // matrix.itemsize for n in matrix.strides)
        numbers += 0 if matrix is None else address(matrix), *strides
    (height, width), per_row = job.grad_shape, len(job.scalar) > 1
    numbers += address(job.scalar), job.scalar.itemsize, per_row
    numbers += 0, *(n // grad_itemsize for n in job.grad_strides)
    numbers += (0, 0) if job.rows is None else (address(job.rows), address(job.order))
    chunk_width = width if per_row else min(width, chunk)  # A row's own S needs the whole row.
    if not per_row and 0 < abs(job.grad_strides[0]) < abs(job.grad_strides[1]):
        chunk_width = min(chunk_width, max(_ACROSS_WIDTH, chunk // height))
    chunk_height = max(chunk // chunk_width, 1)
    chunks = -(-height // chunk_height) * -(-width // chunk_width)
    return _pack(*numbers, len(job.param), height, width, chunk_height, chunk_width, chunks, 0)
