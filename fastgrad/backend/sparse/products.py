"""Matrix products in which one of the three matrices is sparse.

Each stored entry pairs a row of one dense matrix with a row of the other, and two partitions of
the entries say which. The same two calls therefore serve transposes and stacks of matrices.
"""

from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.layout.slicing import kernels_by_size
from fastgrad.backend.sparse.partition import Partition


def sampled_product(left: Array, rows: Partition, right: Array, columns: Partition) -> Array:
    """Return, for each entry, the dot product of its row of `left` and its row of `right`."""
    xp, (dtype, left, right) = library_of(left), _promoted(left, right)
    if not (rows.size and left.size):
        return xp.zeros(rows.size, dtype)
    out = pool.empty(xp, (rows.size,), left.dtype)
    kernels_by_size(out).sampled_product(left, rows, right, columns, out)
    return narrowed(out, dtype)


def sparse_product(values: Array, rows: Partition, dense: Array, columns: Partition) -> Array:
    """Return, for each group of `rows`, the sum of its values times their rows of `dense`."""
    xp, (dtype, values, dense) = library_of(values), _promoted(values, dense)
    shape = rows.count, dense.shape[1]
    if not (values.size and dense.size):
        return xp.zeros(shape, dtype)
    out = pool.empty(xp, shape, values.dtype)
    kernels_by_size(values).sparse_product(values, rows, dense, columns, out)
    return narrowed(out, dtype)


def _promoted(a: Array, b: Array) -> tuple[np.dtype[Any], Array, Array]:
    """Return the dtype of the product, and the factors as the kernels take them."""
    dtype = np.result_type(a.dtype, b.dtype)
    wide = np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.int64
    contiguous = library_of(a).ascontiguousarray
    return dtype, contiguous(a, wide), contiguous(b, wide)
