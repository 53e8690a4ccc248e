"""The one type that every kernel takes."""

import ctypes
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array. The two share an interface but no type."""

_word_at, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


def address(array: Array) -> int:
    """Return where the first entry lies."""
    if isinstance(array, np.ndarray):
        # NumPy's ABI puts it right after the object's header. `array.ctypes` is far slower.
        return _word_at(id(array) + _HEADER_BYTES).value
    return int(array.data.ptr)
