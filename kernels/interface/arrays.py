"""The array type that every kernel takes, and where an array's memory is."""

import ctypes
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
"""A NumPy array, or a CuPy array, which is held to the same interface."""

_word_at, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


def address(array: Any) -> int:
    """Return the memory address of the first entry."""
    if issubclass(type(array), np.ndarray):  # `isinstance` can be fooled.
        # NumPy's ABI puts it right after the object's header. `array.ctypes` is far slower.
        return _word_at(id(array) + _HEADER_BYTES).value
    return int(array.data.ptr)


def distance(a: Any, b: Any) -> int:
    """Return `address(a) - address(b)`."""
    if type(a) is type(b) is np.ndarray:
        return _word_at(id(a) + _HEADER_BYTES).value - _word_at(id(b) + _HEADER_BYTES).value
    return address(a) - address(b)


def device_of(array: Any) -> Any:
    """Return the GPU that holds a CuPy array. As a context, it makes that GPU the current one."""
    return array.device


def _check_abi() -> None:
    """After its header an array has data, ndim, shape, strides, base and dtype, a word each."""
    probe = np.empty((3, 5), np.int16)
    fields = id(probe) + _HEADER_BYTES
    data, _, shape, strides, _, dtype = (_word_at(fields + 8 * i) for i in range(6))
    places = shape.value, strides.value, dtype.value + _HEADER_BYTES + 8 * 3  # Then its item size.
    if data.value != probe.ctypes.data or [_word_at(at).value for at in places] != [3, 10, 2]:
        version = np.__version__
        raise ImportError(f"fastgrad needs the array layout of 64-bit NumPy 2, not {version}'s.")


_check_abi()
