"""Per-sample outer products."""

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import kernels_for, library_of
from fastgrad.backend.launch.products import matmul


def outer(left: Array, right: Array) -> Array:
    """Return `out[b] = left[b].T @ right[b]` for factors of shapes (B, T, m) and (B, T, n)."""
    dtype = np.result_type(left.dtype, right.dtype)
    if left.shape[1] != 1 or dtype.char not in "fd" or not (left.size and right.size):
        with np.errstate(all="ignore"):
            return matmul(left.swapaxes(1, 2), right)
    xp = library_of(left)
    left, right = (xp.ascontiguousarray(factor[:, 0], dtype) for factor in (left, right))
    out = pool.empty(xp, (*left.shape, right.shape[1]), dtype)
    kernels_for(out).outer(left, right, out)
    return out
