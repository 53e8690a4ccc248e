"""Elementary functions of lanes. The C library's would take them one at a time."""

import math
from collections.abc import Sequence

import numpy as np

from .values import Number, Value, as_value, call, larger, smaller, where

# ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_HEADROOM = 64  # Powers of two are made this much too large, as subnormal ones have no exponent.


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    """Return `a * b + c`. Where `c` is a product too, this says which one may go unrounded."""
    return call("fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return call("sqrt", x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return the polynomial of `x` with these coefficients, the constant one first."""
    result = as_value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def exp(x: Value) -> Value:
    """Return the exponential, to about an ulp, of what is not positive. NaN stays."""
    info, size = np.finfo(x.dtype), x.dtype.itemsize
    x = larger(x, math.log(info.smallest_subnormal) - 2)
    # Adding this rounds to an integer, and leaves the exponent field of its power in the low bits.
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1 + _HEADROOM)
    rounded = x * (1 / math.log(2)) + rounder
    for part in _LN2[size]:
        x = x - (rounded - rounder) * part
    series = [2.0**-_HEADROOM / math.factorial(n) for n in range(8 if size == 4 else 14)]
    return polynomial(x, series) * (rounded.view(f"i{size}") << info.nmant).view(x.dtype)


def log(x: Value) -> Value:
    """Return the logarithm of a positive, finite float64. NaN stays."""
    fraction, exponent = split(x)
    ratio = (fraction - 1) / (fraction + 1)
    rest = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 23, 2)])
    return where(x == x, exponent.to(np.float64) * math.log(2) + rest, x)


def split(x: Value) -> tuple[Value, Value]:
    """Return a float64 as a signed fraction, within a factor √2 of 1, and an int32 power of 2.

    Zeros and infinities give a fraction of their sign.
    """
    tiny = abs(x) < 2.0**-1022
    bits = where(tiny, x * 2.0**_HEADROOM, x).view(np.uint64)
    carry = 2**52 - int(np.float64(math.sqrt(2)).view(np.uint64)) % 2**52
    exponent = ((bits & (2**63 - 1)) + carry >> 52) - 1023
    fraction = (bits - (exponent << 52)).view(np.float64)
    return fraction, exponent.to(np.int32) - tiny.to(np.int32) * _HEADROOM


def join(fraction: Value, exponent: Value) -> Value:
    """Undo `split`, for an integer exponent of any size."""
    exponent = smaller(larger(exponent, -2000), 2000).to(np.int64)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        fraction = fraction * (part + 1023 << 52).view(np.float64)
    return fraction
