"""How floats of any width and strides reach the kernels that take only float32 or float64."""

from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of


def working_dtype(*arrays: Array) -> np.dtype[Any]:
    """Return the dtype in which such kernels take these arrays."""
    return np.result_type(np.float32, *(array.dtype for array in arrays))


def flattened(*arrays: Array) -> list[Array]:
    """Return the arrays as the kernels take them, and room for a result."""
    xp, dtype, shape = library_of(arrays[0]), working_dtype(*arrays), (arrays[0].size,)
    inputs = [xp.ascontiguousarray(array, dtype).reshape(shape) for array in arrays]
    return [*inputs, pool.empty(xp, shape, dtype)]
