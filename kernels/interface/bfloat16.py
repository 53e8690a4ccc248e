"""bfloat16, the upper half of a float32. NumPy lacks it, so its arrays have a dtype of raw bytes.

NumPy refuses arithmetic on those, so the bits cannot be mistaken for integers.
"""

from typing import Any

import numpy as np

from .arrays import Array

BFLOAT16 = np.dtype("V2")
BFLOAT16_NAN = 0x7FC0


def converted(array: Array, dtype: Any) -> Array:
    """Return `array.astype(dtype, copy=False)`, where either dtype may be `BFLOAT16`."""
    if array.dtype == dtype:
        return array
    if array.dtype == BFLOAT16:
        bits = array.view(np.uint16).astype(np.uint32)
        bits <<= 16
        array = bits.view(np.float32)
    if dtype != BFLOAT16:
        return array.astype(dtype, copy=False)
    bits = array.astype(np.float32, copy=False).view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # A tie goes to the even one.
    return np.where(np.isnan(array), BFLOAT16_NAN, nearest).astype(np.uint16).view(BFLOAT16)
