"""Dropout, and how floats of any width and strides reach the kernels of layers."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.layout.slicing import kernels_by_size


def working_dtype(*arrays: Array) -> np.dtype[Any]:
    """Return the dtype in which the layers' kernels take these arrays."""
    return np.result_type(np.float32, *(array.dtype for array in arrays))


def flattened(*arrays: Array) -> list[Array]:
    """Return the arrays as the kernels take them, and room for a result."""
    xp, dtype, shape = library_of(arrays[0]), working_dtype(*arrays), (arrays[0].size,)
    inputs = [xp.ascontiguousarray(array, dtype).reshape(shape) for array in arrays]
    return [*inputs, pool.empty(xp, shape, dtype)]


def dropout(x: Array, key: int, p: float) -> Array:
    """Zero each entry with probability `p`, and scale up the others. `key` decides which."""
    if p == 1 or not x.size:
        return np.zeros_like(x)
    flat, out = flattened(x)
    kernels_by_size(out).dropout(flat, key, math.floor(p * 2.0**64), 1 / (1 - p), out)
    return narrowed(out, x.dtype).reshape(x.shape)
