"""Conversions between float32 and the bits of a bfloat16, which are its upper half."""

import numpy as np

from ..interface.bfloat16 import BFLOAT16_NAN
from .values import Value, where


def widen(bits: Value) -> Value:
    return (bits.to(np.uint32) << 16).view(np.float32)


def narrow(value: Value) -> Value:
    """Undo `widen`, rounding to the nearest, and a tie to the even one."""
    return where(value == value, rounded(value).view(np.uint32) >> 16, BFLOAT16_NAN).to(np.uint16)


def rounded(value: Value) -> Value:
    """Return the nearest bfloat16, as a float32. A NaN may give anything."""
    bits = value.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
