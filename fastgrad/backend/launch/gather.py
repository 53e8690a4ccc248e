"""Reading and writing rows by number. The numbers must be known to be in range."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import kernels_for, library_of
from fastgrad.backend.layout.slicing import kernels_by_size

_SHORT = 1 << 17  # Bytes that NumPy gathers sooner than a kernel can be called and finish.


def index_dtype(count: int) -> np.dtype[Any]:
    """Return the dtype in which to number this many things."""
    return np.dtype(np.int32 if count < 1 << 31 else np.int64)


def as_matrix(array: Array) -> Array:
    """Return a C-contiguous array with all axes but the first merged."""
    whole = library_of(array).ascontiguousarray(array)
    return whole.reshape(len(array), math.prod(array.shape[1:]))


def take(values: Array, indices: Array) -> Array:
    """Return `values[indices]`."""
    if type(values) is np.ndarray and len(indices) * values.nbytes <= _SHORT * len(values):
        return values.take(indices, 0)
    out = pool.empty(library_of(values), (len(indices), *values.shape[1:]), values.dtype)
    if out.size:
        indices = library_of(indices).ascontiguousarray(indices)
        kernels_by_size(out).take(_bits(values), indices, _bits(out))
    return out


def put(values: Array, indices: Array, out: Array) -> Array:
    """Assign `out[indices] = values`, and return `out`, which is C-contiguous. No index repeats."""
    if values.size:
        indices = library_of(indices).ascontiguousarray(indices)
        kernels_by_size(values).put(_bits(values), indices, _bits(out))
    return out


def summed_rows(numbers: Array, values: Array, count: int) -> tuple[Array, Array]:
    """Return the distinct int64 `numbers`, from `range(count)`, and the sum of each one's rows.

    The numbers rise, and the sums are a new matrix of float32 or float64.
    """
    if values.itemsize < 4:
        values = values.astype(np.float32)
    if values.ndim != 2 or not values.flags.c_contiguous:
        values = as_matrix(values)
    if not values.size:
        return numbers[:0], values[:0].copy()
    return kernels_for(values).sum_rows(values, numbers, count)


def _bits(array: Array) -> Array:
    return as_matrix(array).view(f"u{array.itemsize}")
