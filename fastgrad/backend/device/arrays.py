"""How data becomes an array that kernels can take, and how it moves to and from a device."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.backend import Array, address
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library, on_device
from fastgrad.backend.device.gate import advice_for, is_scipy_sparse, split_mask
from fastgrad.backend.device.tracing import Tracer, recording

_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))

WEAK_TYPES: set[type] = {int, float}
"""Python's numbers, which take the dtype of an array beside them. Their tracer adds itself."""
SCALAR_TYPES = WEAK_TYPES | {bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")}
"""What an operation takes as it is, so that Python's numbers stay weak."""


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return `dtype` in native byte order, or raise TypeError if fastgrad lacks it."""
    found = np.dtype(dtype)
    if found.kind not in "biuf" or found.itemsize > 8 or found.isbuiltin == 2:  # 2: not NumPy's.
        raise TypeError(
            f"fastgrad has no dtype {found}, only bool, the integers, float16, float32 and "
            f"float64. {advice_for(found.kind)}".strip()
        )
    return found if found.isnative else found.newbyteorder("=")


def is_ready(data: Any) -> bool:
    """Return whether `data` is a NumPy array that a tensor could hold as it is."""
    is_plain = type(data) is np.ndarray and data.dtype in _DTYPES and data.flags.aligned
    return is_plain and library() is np


def as_array(data: Any, dtype: DTypeLike | None = None) -> Array:
    """Return `data` as an aligned, native array where it lives, sharing its memory if possible."""
    if type(data) is np.ndarray and dtype is None and data.dtype in _DTYPES and data.flags.aligned:
        return data
    data, valid = split_mask(data)
    if valid is not None and not valid.all():
        raise TypeError(
            "This argument cannot have hidden or missing entries, but has some; fill them in, "
            "or leave them out."
        )
    if is_scipy_sparse(data):
        raise TypeError("This argument cannot be sparse; pass its toarray().")
    wanted = None if dtype is None else checked_dtype(dtype)
    if (tape := recording()) and (array := tape.as_array(data, wanted)) is not None:
        checked_dtype(array.dtype)
        return array
    array = data if on_device(data) else np.asarray(data)
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    elif wanted is not None and isinstance(data, int | float | list | tuple):
        checked_dtype(array.dtype)
        array = np.asarray(data, wanted)  # Refuses integers that do not fit, where casts wrap.
    native = checked_dtype(array.dtype)
    array = array.astype(native if wanted is None else wanted, copy=False)
    return array if on_device(array) or array.flags.aligned else array.copy("K")


def to_host(array: Any) -> NDArray[Any]:
    """Return `array` as a NumPy array: itself, or a download."""
    if type(array) is np.ndarray:
        return array
    if isinstance(array, Tracer):
        return recording().call(to_host, array) if on_device(array) else as_array(array)
    if on_device(array):
        checks.settle()
        array = array.get(order="A")
    return np.asarray(array)


def to_library(array: Array, target: Any) -> Array:
    """Return `array` as an array of `target`, which is NumPy or CuPy."""
    if target is np:
        return to_host(array)
    if tape := recording():
        return tape.to_library(array, target)
    if not isinstance(array, np.ndarray):
        return target.asarray(array)
    if not array.ndim:  # `asarray` would lose the sign of a zero.
        return target.full((), array[()], array.dtype)
    # CuPy would read pinned memory later, by when its owner may have refilled it.
    is_pinned = array.size and target.cuda.pinned_memory.is_memory_pinned(address(array))
    return target.asarray(array.copy("K") if is_pinned else array)


def to_backend(data: Any, dtype: DTypeLike | None = None) -> Array:
    """Return `data` as an array of the kind that tensors hold."""
    if dtype is None and is_ready(data):
        return data
    return to_library(as_array(data, dtype), library())


def is_writable(array: Array) -> bool:
    """Return whether the array library allows writes; CuPy always does."""
    return on_device(array) or array.flags.writeable


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view of a host array that refuses writes."""
    view = array.view()
    view.setflags(write=False)
    return view


@functools.singledispatch
def plain_input(data: Any, function: str) -> tuple[Array, Array | None]:
    """Return the values and any mask of an argument to `function`, which takes plain arrays.

    Tensors register themselves here, to refuse where a gradient would be lost.
    """
    values, valid = split_mask(data, nan=False)
    return as_array(values), valid
