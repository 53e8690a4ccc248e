"""Reading and writing rows by number. The numbers must be known to be in range."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.layout.slicing import kernels_by_size


def index_dtype(count: int) -> np.dtype[Any]:
    """Return the dtype in which to number this many things."""
    return np.dtype(np.int32 if count < 1 << 31 else np.int64)


def as_matrix(array: Array) -> Array:
    """Return a C-contiguous array with all axes but the first merged."""
    whole = library_of(array).ascontiguousarray(array)
    return whole.reshape(len(array), math.prod(array.shape[1:]))


def take(values: Array, indices: Array) -> Array:
    """Return `values[indices]`."""
    out = pool.empty(library_of(values), (len(indices), *values.shape[1:]), values.dtype)
    if out.size:
        kernels_by_size(out).take(_bits(values), indices, _bits(out))
    return out


def put(values: Array, indices: Array, out: Array) -> Array:
    """Assign `out[indices] = values`, and return `out`, which is C-contiguous. No index repeats."""
    if values.size:
        kernels_by_size(values).put(_bits(values), indices, _bits(out))
    return out


def _bits(array: Array) -> Array:
    return as_matrix(array).view(f"u{array.itemsize}")
