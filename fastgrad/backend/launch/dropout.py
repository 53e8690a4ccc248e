"""Dropout, from a counter-based stream."""

import math

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.launch.floats import flattened
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.layout.slicing import kernels_by_size


def dropout(x: Array, key: int, p: float) -> Array:
    """Zero each entry with probability `p`, and scale up the others. `key` decides which."""
    if p == 1 or not x.size:
        return np.zeros_like(x)
    flat, out = flattened(x)
    kernels_by_size(out).dropout(flat, key, math.floor(p * 2.0**64), 1 / (1 - p), out)
    return narrowed(out, x.dtype).reshape(x.shape)
