"""A kernel's arguments as *words* of 8 bytes: how they are written, and how the kernel sees them.

An argument's *kind* is its dtype if it is an array, and else its type. An array takes three words:
the addresses of its first element, and of the ends of its memory. A number is widened to one.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.lib.array_utils import byte_bounds

from ..interface import address
from .control import span, when
from .memory import Pointer, words_at
from .values import INT32, WORD, Value, call_c, larger, smaller, where

_NONE, _ARRAY = range(2)
_NUMBERS = {  # A code, the function of Python's that converts it, and what that returns.
    "f": (2, "PyFloat_AsDouble", ir.DoubleType(), np.float64),
    "i": (3, "PyLong_AsLongLong", WORD, np.int64),
    "u": (4, "PyLong_AsUnsignedLongLongMask", WORD, np.uint64),
    "b": (5, "PyObject_IsTrue", INT32, np.int32),
}


def code_of(kind: Any) -> int:
    """Return the number that tells `write` how to read an argument of this kind."""
    if isinstance(kind, np.dtype):
        return _ARRAY
    return _NONE if kind is type(None) else _NUMBERS[np.dtype(kind).kind][0]


def words_of(argument: Any) -> list[int]:
    """Return what `write` would."""
    if isinstance(argument, np.ndarray):
        first = address(argument)
        return [first, *(byte_bounds(argument) if argument.size else (first, first))]
    if isinstance(argument, float | np.floating):
        return [*struct.unpack("q", struct.pack("d", argument))]
    return [np.asarray(argument or 0).astype(np.int64).item()]


def write(code: Value, argument: Value, words: Pointer) -> Value:
    """Write the words of the Python object at address `argument`, and return how many they are."""
    with when(code == _ARRAY):
        _write_array(argument, words)
    for own, function, returns, dtype in _NUMBERS.values():
        with when(code == own):
            number = Value(call_c(function, returns, argument), dtype)
            words[0] = number.view(np.int64) if dtype is np.float64 else number
    return where(code == _ARRAY, 3, 1)


def _write_array(array: Value, words: Pointer) -> None:
    # `interface/arrays.py` names these fields of NumPy's ABI, and checks them.
    fields = words_at(array + object.__basicsize__)
    first, shape, strides = fields[0], words_at(fields[2]), words_at(fields[3])
    itemsize = words_at(fields[5] + object.__basicsize__)[3]
    words[0], words[1], words[2] = first, first, first + itemsize
    for axis in span(0, (fields + 1).view(np.int32)[0]):
        reach = (shape[axis] - 1) * strides[axis]
        words[1] += smaller(reach, 0)
        words[2] = where(shape[axis] == 0, first, words[2] + larger(reach, 0))


def read(kinds: Iterable[Any], words: Pointer) -> Iterator[Pointer | Value | None]:
    """Yield the arguments as a kernel sees them."""
    at = 0
    for kind in kinds:
        if is_array := isinstance(kind, np.dtype):
            yield Pointer(words[at], kind, (words[at + 1], words[at + 2]))
        elif kind is type(None):
            yield None
        else:
            yield words.view(np.float64 if np.dtype(kind).kind == "f" else np.int64)[at].to(kind)
        at += 3 if is_array else 1
