"""Conversions between float32 and the bits of a float16, as LLVM instructions.

Where the CPU lacks them, LLVM would call a runtime library that Numba does not link, so
arithmetic stands in.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types


def _is_native(context: Any) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def widen(context: Any, builder: Any, bits: Any) -> Any:
    """Convert one value, or a vector of them."""
    if not isinstance(bits.type, ir.VectorType):
        if _is_native(context):
            return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())
        return context.compile_internal(builder, _from_bits, types.float32(types.uint16), [bits])
    floats = ir.VectorType(ir.FloatType(), bits.type.count)(None)
    if _is_native(context):
        halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), bits.type.count))
        return builder.fpext(halves, floats.type)
    for lane in map(ir.IntType(32), range(bits.type.count)):
        value = widen(context, builder, builder.extract_element(bits, lane))
        floats = builder.insert_element(floats, value, lane)
    return floats


def narrow(context: Any, builder: Any, value: Any) -> Any:
    if _is_native(context):
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
    return context.compile_internal(builder, _to_bits, types.uint16(types.float32), [value])


def _from_bits(bits: int) -> float:
    exponent, fraction = (bits >> 10) & 31, bits & 1023
    if exponent == 31:
        size = math.nan if fraction else math.inf
    else:
        size = math.ldexp(float(fraction + 1024 * (exponent > 0)), max(exponent, 1) - 25)
    return -size if bits >> 15 else size


def _to_bits(value: float) -> int:
    if math.isnan(value):
        return 0x7E00
    sign = 0x8000 if math.copysign(1.0, value) < 0 else 0
    size = min(abs(value), 65536.0)  # That rounds to infinity.
    exponent = math.frexp(max(size, 2.0**-14))[1]
    # The leading one, and any carry from rounding, add to the exponent's field.
    return sign | (((exponent + 13) << 10) + round(math.ldexp(size, 11 - exponent)))
