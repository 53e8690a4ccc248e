"""Conversions between float32 and the bits of a float16, which Numba lacks.

Where the CPU has no instruction for them, LLVM would call a runtime library that Numba does not
link, so arithmetic stands in.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from .values import Value, current, llvm_type, smaller, where

_INFINITY, _NAN, _SIGN, _LEAST_NORMAL = 0x7C00, 0x7E00, 0x8000, 0x0400
_PLACES = 13  # How much longer the fraction of a float32 is.
_BIAS = (127 - 15) << 23  # And how much larger its exponent, in place.


def widen(bits: Value) -> Value:
    if current.has_float16:
        halves = current.builder.bitcast(bits.llvm, _halves(bits.lanes))
        wide = llvm_type(np.dtype(np.float32), bits.lanes)
        return Value(current.builder.fpext(halves, wide), np.float32)
    bits = bits.to(np.int32)
    size = bits & (_SIGN - 1)
    normal = (size << _PLACES) + where(size < _INFINITY, np.int32(_BIAS), 2 * _BIAS)
    subnormal = (size.to(np.float32) * 2.0**-24).view(np.int32)
    return (where(size < _LEAST_NORMAL, subnormal, normal) | (bits ^ size) << 16).view(np.float32)


def narrow(value: Value) -> Value:
    """Undo `widen`, rounding to the nearest, and a tie to the even one."""
    if current.has_float16:
        halves = current.builder.fptrunc(value.llvm, _halves(value.lanes))
        return Value(halves, np.float16).view(np.uint16)
    size = abs(value).view(np.uint32)
    normal = smaller(size - _BIAS + 0xFFF + (size >> _PLACES & 1) >> _PLACES, _INFINITY)
    subnormal = (abs(value) + 0.5).view(np.uint32) & 0xFFFF  # That sum rounds to 2**-24.
    bits = where(value == value, where(abs(value) < 2.0**-14, subnormal, normal), _NAN)
    return (bits | value.view(np.uint32) >> 16 & _SIGN).to(np.uint16)


def rounded(value: Value) -> Value:
    """Return the nearest float16, as a float32."""
    return widen(narrow(value))


def _halves(lanes: int | None) -> Any:
    return ir.HalfType() if lanes is None else ir.VectorType(ir.HalfType(), lanes)
