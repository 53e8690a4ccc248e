"""Gaussian noise, which is the same on every backend and for any number of threads."""

import struct

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import kernels_for
from fastgrad.kernels import interface

KEY_BYTES = 32


def noised(values: Array, key: bytes, deviation: float, scale: float = 1.0) -> Array:
    """Return `scale * (values + deviation * z)` in at least float32, for standard normal `z`.

    `values` may be overwritten. An entry's `z` depends on `key` and on its position in C order.
    """
    values = values.astype(np.promote_types(values.dtype, np.float32), order="C", copy=False)
    if values.size:
        stream = interface.Stream(struct.unpack("<8I", key))
        kernels_for(values).add_noise(values.reshape(-1), stream, deviation * scale, scale)
    return values
