"""Expressions as instructions on lanes."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ..expression import Expr, Function, trace
from ..formulas.elementary import SIMPLE_POWERS, TRIGONOMETRIC_LIMIT, expansion
from .control import Local, when
from .values import Value, as_value, call, call_libm, call_llvm, fence, splat, suffix, where

_INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "where": where,
    "fence": fence,
}
_INTRINSICS = "sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint", "fma"
_LIBM = {"whole_power": "pow", "fmod": "fmod"}


def render(function: Function, args: Iterable[Any]) -> list[Value]:
    """Write the instructions of a function. An argument that it does not read may be None."""
    return function.interpret(args, emit)


def emit(node: Expr, *args: Value) -> Value:
    """Write the instructions of one node."""
    match node.op:
        case "constant":
            return as_value(node.value, node.dtype)
        case "cast":
            return args[0].to(node.dtype)
        case "bitcast":
            return args[0].view(node.dtype)
        case op if op in _INSTRUCTIONS:
            return _INSTRUCTIONS[op](*args)
        case op if op in _INTRINSICS and node.dtype.kind == "f":
            return call(op, *args)
        case op if op in _LIBM and node.dtype.kind == "f":
            return call_libm(_LIBM[op], *args)
        case "gammaln":  # As in SciPy, which differs from C at -inf.
            return where(args[0] == -math.inf, args[0], call_libm("lgamma", *args))
        case "power" if node.dtype.kind == "f" and not args[1].lanes:
            return _power_by_cases(expansion(node), *args)
    (result,) = render(expansion(node), args)
    return _with_huge_angles(node.op, args[0], result) if node.op in ("sin", "cos") else result


def any_lane(condition: Value) -> Value:
    """Return whether `condition` holds in any of its lanes."""
    lanes = splat(condition)
    name = f"vector.reduce.or.{suffix(lanes)}"
    return Value(call_llvm(name, lanes.llvm.type.element, lanes), bool)


def _with_huge_angles(name: str, angle: Value, ordinary: Value) -> Value:
    result, is_huge = Local(ordinary), abs(angle) > TRIGONOMETRIC_LIMIT
    with when(any_lane(is_huge), likely=False):
        result.set(where(is_huge, call_libm(name, angle), ordinary))
    return result.get()


def _power_by_cases(general: Function, x: Value, y: Value) -> Value:
    """All lanes share the exponent, so a branch on it is predicted and costs next to nothing."""
    result, case = Local(x), as_value(0)
    for number, exponent in enumerate(SIMPLE_POWERS, 1):
        case = where(y == exponent, number, case)
    with when(case == 0):
        result.set(*render(general, [x, y]))
    for number, formula in enumerate(SIMPLE_POWERS.values(), 1):
        with when(case == number):
            result.set(fence(*render(trace(formula, x.dtype), [x])))
    return result.get()
