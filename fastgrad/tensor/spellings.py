"""The table of elementwise functions as methods, and in place, as PyTorch spells them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastgrad.tensor import elementwise, ufuncs
from fastgrad.tensor.writes import write_out

if TYPE_CHECKING:
    from fastgrad.tensor.core import Tensor


def _forms(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Return a function, which serves as a method too, and the form that works in place."""
    function = getattr(ufuncs, name, None) or getattr(elementwise, name)

    def in_place(x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return write_out(function(x, *args, **kwargs), x)

    in_place.__name__ = in_place.__qualname__ = f"{name}_"
    in_place.__doc__ = f"Write `fastgrad.{name}(x, ...)` to `x`, and return `x`."
    return function, in_place


class Spellings:
    __slots__ = ()

    abs, abs_ = absolute, absolute_ = _forms("abs")
    angle, angle_ = _forms("angle")
    arccos, arccos_ = acos, acos_ = _forms("arccos")
    arccosh, arccosh_ = acosh, acosh_ = _forms("arccosh")
    arcsin, arcsin_ = asin, asin_ = _forms("arcsin")
    arcsinh, arcsinh_ = asinh, asinh_ = _forms("arcsinh")
    arctan, arctan_ = atan, atan_ = _forms("arctan")
    arctanh, arctanh_ = atanh, atanh_ = _forms("arctanh")
    cbrt, cbrt_ = _forms("cbrt")
    ceil, ceil_ = _forms("ceil")
    conj, conj_ = conjugate, conjugate_ = conj_physical, conj_physical_ = _forms("conj")
    cos, cos_ = _forms("cos")
    cosh, cosh_ = _forms("cosh")
    deg2rad, deg2rad_ = radians, radians_ = _forms("deg2rad")
    digamma, digamma_ = _forms("digamma")
    erf, erf_ = _forms("erf")
    erfc, erfc_ = _forms("erfc")
    erfinv, erfinv_ = _forms("erfinv")
    exp, exp_ = _forms("exp")
    exp2, exp2_ = _forms("exp2")
    expm1, expm1_ = _forms("expm1")
    fabs, fabs_ = _forms("fabs")
    floor, floor_ = _forms("floor")
    frac, frac_ = _forms("frac")
    i0, i0_ = _forms("i0")
    invert, invert_ = bitwise_not, bitwise_not_ = _forms("invert")
    isfinite, isfinite_ = _forms("isfinite")
    isinf, isinf_ = _forms("isinf")
    isnan, isnan_ = _forms("isnan")
    lgamma, lgamma_ = gammaln, gammaln_ = _forms("lgamma")
    log, log_ = _forms("log")
    log10, log10_ = _forms("log10")
    log1p, log1p_ = _forms("log1p")
    log2, log2_ = _forms("log2")
    logical_not, logical_not_ = _forms("logical_not")
    negative, negative_ = neg, neg_ = _forms("negative")
    positive, positive_ = _forms("positive")
    rad2deg, rad2deg_ = degrees, degrees_ = _forms("rad2deg")
    reciprocal, reciprocal_ = _forms("reciprocal")
    relu, relu_ = _forms("relu")
    rint, rint_ = _forms("rint")
    rsqrt, rsqrt_ = _forms("rsqrt")
    sigmoid, sigmoid_ = expit, expit_ = _forms("sigmoid")
    sign, sign_ = sgn, sgn_ = _forms("sign")
    signbit, signbit_ = _forms("signbit")
    sin, sin_ = _forms("sin")
    sinc, sinc_ = _forms("sinc")
    sinh, sinh_ = _forms("sinh")
    sqrt, sqrt_ = _forms("sqrt")
    square, square_ = _forms("square")
    tan, tan_ = _forms("tan")
    tanh, tanh_ = _forms("tanh")
    trunc, trunc_ = fix, fix_ = _forms("trunc")
    add, add_ = _forms("add")
    subtract, subtract_ = sub, sub_ = _forms("subtract")
    multiply, multiply_ = mul, mul_ = _forms("multiply")
    divide, divide_ = div, div_ = true_divide, true_divide_ = _forms("divide")
    floor_divide, floor_divide_ = _forms("floor_divide")
    fmod, fmod_ = _forms("fmod")
    remainder, remainder_ = mod, mod_ = _forms("remainder")
    power, power_ = pow, pow_ = _forms("power")
    arctan2, arctan2_ = atan2, atan2_ = _forms("arctan2")
    hypot, hypot_ = _forms("hypot")
    logaddexp, logaddexp_ = _forms("logaddexp")
    logaddexp2, logaddexp2_ = _forms("logaddexp2")
    maximum, maximum_ = _forms("maximum")
    minimum, minimum_ = _forms("minimum")
    fmax, fmax_ = _forms("fmax")
    fmin, fmin_ = _forms("fmin")
    nextafter, nextafter_ = _forms("nextafter")
    xlogy, xlogy_ = _forms("xlogy")
    bitwise_and, bitwise_and_ = _forms("bitwise_and")
    bitwise_or, bitwise_or_ = _forms("bitwise_or")
    bitwise_xor, bitwise_xor_ = _forms("bitwise_xor")
    left_shift, left_shift_ = bitwise_left_shift, bitwise_left_shift_ = _forms("left_shift")
    right_shift, right_shift_ = bitwise_right_shift, bitwise_right_shift_ = _forms("right_shift")
    logical_and, logical_and_ = _forms("logical_and")
    logical_or, logical_or_ = _forms("logical_or")
    logical_xor, logical_xor_ = _forms("logical_xor")
    equal, equal_ = eq, eq_ = _forms("equal")
    not_equal, not_equal_ = ne, ne_ = _forms("not_equal")
    less, less_ = lt, lt_ = _forms("less")
    less_equal, less_equal_ = le, le_ = _forms("less_equal")
    greater, greater_ = gt, gt_ = _forms("greater")
    greater_equal, greater_equal_ = ge, ge_ = _forms("greater_equal")
    clip, clip_ = clamp, clamp_ = _forms("clip")
    round, round_ = _forms("round")
    logit, logit_ = _forms("logit")
    nan_to_num, nan_to_num_ = _forms("nan_to_num")
