"""Checksums of large arrays on the host."""

import numpy as np

from fastgrad.backend import Array, address
from fastgrad.backend.device.choice import host_kernels
from fastgrad.backend.layout.memory import compact, is_dense
from fastgrad.kernels.interface.checksum import CHECKSUM_LANES

_LEAST = 1 << 20  # Bytes. Fewer are as quick to copy.
_STEPS = 256
_BLOCK = 4 * _STEPS * CHECKSUM_LANES


def checksum(array: Array) -> bytes | None:
    """Return bytes that change if a large, dense array on the host does; for any other, None."""
    if type(array) is not np.ndarray or array.nbytes < _LEAST:
        return None
    array = compact(array)
    has_gaps = not is_dense((*array.shape, array.itemsize), (*array.strides, 1))
    if has_gaps or array.nbytes < _LEAST or address(array) % 4:
        return None
    raw = array.ravel("K").view(np.uint8)
    blocks = len(raw) // _BLOCK
    words = raw[: blocks * _BLOCK].view(np.uint32).reshape(blocks, _STEPS, CHECKSUM_LANES)
    sums = np.empty((blocks, CHECKSUM_LANES), np.uint32)
    host_kernels().checksum(words, sums)
    return sums.tobytes() + raw[blocks * _BLOCK :].tobytes()
