"""The elementwise operations, each with its gradient rules as `Elementwise` describes them.

SciPy's special functions are in `special.py`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks, portable
from fastgrad.backend.device.choice import library, on_device
from fastgrad.backend.device.special import hyperbolic_secant, logistic
from fastgrad.backend.launch.elementwise import ARITHMETIC, QUICK, SLOW, fused
from fastgrad.backend.launch.select import select
from fastgrad.ops.base import is_array
from fastgrad.ops.elementwise import Elementwise, Rule, common_mask, fused_op, like

_slow, _quick = (functools.partial(fused_op, least=least) for least in (SLOW, QUICK))


def _plain(function: Rule) -> Rule:
    return function if function is _same else fused(function, ARITHMETIC)


def _arithmetic(*functions: Rule) -> Elementwise:
    return Elementwise(*map(_plain, functions), fresh=True)


def _same(g: Array) -> Array:
    return g


def _zero(g: Array) -> Array:
    return np.zeros_like(g)


def _only(condition: Array, g: Array) -> Array:
    """Return `where(condition, g, 0)`, for arrays without NumPy's branch for each entry."""
    return select(condition, g) if is_array(g) else np.where(condition, g, 0)


cusp = Elementwise(np.zeros_like, lambda g: _only(g != 0, g * math.nan), name="a norm of zero")
"""The gradient of a norm at zero: 0 by convention, while its own derivative is NaN."""


def _hypot_vjp(g: Array, part: Array, length: Array) -> Array:
    return np.where(length == 0, cusp(part), g * (part / length))


def _by_exponent(y: Any) -> int:
    """Return from what size a power pays as a kernel. NumPy has quick loops for a few exponents."""
    return QUICK if type(y) in (int, float) and y in (2, 0.5, -1, 1, 0) else SLOW


def _power(x: Array, y: Array) -> Array:
    out = np.power(x, y)
    if out.dtype.kind == "i" and on_device(out) and out.size:  # CuPy would truncate.
        checks.require(np.all(y >= 0), _refuse_negative_powers)
    return out


def _refuse_negative_powers() -> None:
    raise ValueError("Integers to negative integer powers are not allowed; use astype(float).")


class _Power(Elementwise):
    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        x, y = inputs
        dtype = np.result_type(*(getattr(side, "dtype", side) for side in inputs))
        if dtype.kind == "i":  # A hidden exponent may be negative.
            y = select(common_mask(inputs, masks), library().asarray(y, dtype))
        return super().masked([x, y], masks)


def _saturating(forward: Rule, rule: Rule, name: str) -> Elementwise:
    """Return an op whose rule reads `x`: the result rounds to 1 long before the derivative is 0."""
    return Elementwise(fused(forward, QUICK), fused(rule), name=name, fresh=True)


sech = Elementwise(hyperbolic_secant, lambda g, x, out: -g * out * np.tanh(x), name="sech")


def _power_base(g: Array, x: Array, y: Any) -> Array:
    if type(y) in (int, float) and y:  # NumPy has quick loops for a few Python numbers.
        return g * y * like(g, x) ** (y - 1)
    y = like(g, y)
    lower = x ** (y - 1)
    return np.where((y == 0) & ~np.isfinite(lower), 0, g * y * lower)


def _power_exponent(g: Array, x: Array, out: Array) -> Array:
    x = like(g, x)
    return np.where((x == 0) & np.isfinite(out), 0, g * out * np.log(x))


def _extreme_vjp(g: Array, own: Array, other: Array, out: Array) -> Array:
    """Give `g` to the operand that a maximum or minimum chose, or half of it in a tie."""
    lost = out != out
    own, other = ((value == out) | (lost & (value != value)) for value in (own, other))
    return _only(own, g) / (like(g, other) + 1)


def _extreme(ufunc: np.ufunc) -> Elementwise:
    return Elementwise(
        ufunc,
        lambda g, x, y, out: _extreme_vjp(g, x, y, out),
        lambda g, x, y, out: _extreme_vjp(g, y, x, out),
    )


def _logaddexp_vjp(g: Array, own: Array, other: Array, scale: float = 1.0) -> Array:
    """Return `g * exp(own) / (exp(own) + exp(other))`. Equal infinities get half each."""
    own, other = like(g, own), like(g, other)
    return g * sigmoid(np.where((own == other) & np.isinf(own), 0, (own - other) * scale))


def _sinc_derivative(x: Array, out: Array) -> Array:
    # Near zero the closed form cancels, so its series stands in.
    t = math.pi * x
    series = -math.pi * t * (1 / 3 - t**2 * (1 / 30 - t**2 * (1 / 840 - t**2 / 45360)))
    return np.where(np.abs(t) < 0.1, series, (np.cos(t) - out) / x)


_LN2, _LN10 = math.log(2), math.log(10)

absolute = Elementwise(np.absolute, lambda g, x: g * np.sign(x))
angle = Elementwise(portable.angle, _zero)
arccos = _quick(np.arccos, lambda g, x: -g / np.sqrt((1 - x) * (1 + x)))
arccosh = _quick(np.arccosh, lambda g, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)))
arcsin = _quick(np.arcsin, lambda g, x: g / np.sqrt((1 - x) * (1 + x)))
arcsinh = _quick(np.arcsinh, lambda g, x: g / np.hypot(x, 1))
arctan = _quick(np.arctan, lambda g, x: g / (1 + x * x))
arctanh = _quick(np.arctanh, lambda g, x: g / ((1 - x) * (1 + x)))
cbrt = Elementwise(np.cbrt, lambda g, out: g / (3 * out * out))
ceil = Elementwise(np.ceil, _zero)
conjugate = Elementwise(np.conjugate, _same)
cos = _slow(np.cos, lambda g, x: -g * np.sin(x))
cosh = _quick(np.cosh, lambda g, x: g * np.sinh(x))
deg2rad = Elementwise(np.deg2rad, lambda g: np.deg2rad(g))
exp = Elementwise(fused(np.exp, QUICK), _plain(lambda g, out: g * out), fresh=True)
exp2 = _quick(np.exp2, lambda g, out: g * out * _LN2)
expm1 = _quick(np.expm1, lambda g, x: g * np.exp(x))
fabs = Elementwise(np.fabs, lambda g, x: g * np.sign(x))
floor = Elementwise(np.floor, _zero)
frac = Elementwise(lambda x: x - np.trunc(x), _same, name="frac")
log = Elementwise(fused(np.log, QUICK), _plain(lambda g, x: g / x), fresh=True)
log10 = _quick(np.log10, lambda g, x: g / x / _LN10)
log1p = _quick(np.log1p, lambda g, x: g / (1 + x))
log2 = _quick(np.log2, lambda g, x: g / x / _LN2)
negative = _arithmetic(np.negative, lambda g: -g)
positive = Elementwise(np.positive, _same)
rad2deg = Elementwise(np.rad2deg, lambda g: np.rad2deg(g))
reciprocal = Elementwise(np.reciprocal, lambda g, out: -g * out * out)
relu = Elementwise(
    fused(lambda x: np.maximum(x, 0), small=32),
    fused(lambda g, out: np.where(out <= 0, 0, g), small=4),
    name="relu",
    fresh=True,
)
rint = Elementwise(np.rint, _zero)
rsqrt = _quick(lambda x: 1 / np.sqrt(x), lambda g, out: g * -0.5 * out**3, name="rsqrt")
sigmoid = _saturating(logistic, lambda g, x: g * (s := sech(x / 2) / 2) * s, "sigmoid")
sign = Elementwise(portable.sign, _zero)
sin = _slow(np.sin, lambda g, x: g * np.cos(x))
sinc = Elementwise(portable.sinc, lambda g, x, out: g * _sinc_derivative(x, out))
sinh = _quick(np.sinh, lambda g, x: g * np.cosh(x))
sqrt = _arithmetic(np.sqrt, lambda g, out: g / (2 * out))
square = _arithmetic(np.square, lambda g, x: g * (x + x))
tan = _quick(np.tan, lambda g, out: g * (1 + out * out))
tanh = _saturating(np.tanh, lambda g, x: g * (s := sech(x)) * s, "tanh")
trunc = Elementwise(np.trunc, _zero)

add = _arithmetic(np.add, _same, _same)
subtract = _arithmetic(np.subtract, _same, lambda g: -g)
multiply = _arithmetic(np.multiply, lambda g, y: g * y, lambda g, x: g * x)
divide = _arithmetic(np.divide, lambda g, y: g / y, lambda g, x, y: -g * (x / y) / y)
floor_divide = Elementwise(portable.floor_divide, _zero, _zero)
fmod = Elementwise(portable.fmod, _same, lambda g, x, y, out: g * np.rint((out - x) / y))
remainder = Elementwise(portable.remainder, _same, lambda g, x, y, out: g * np.rint((out - x) / y))
power = _Power(
    fused(_power, _by_exponent),
    fused(_power_base, _by_exponent),
    fused(_power_exponent, SLOW),
    name="power",
    fresh=True,
)
arctan2 = _quick(
    np.arctan2,
    lambda g, x, y: g * y / np.hypot(x, y) / np.hypot(x, y),
    lambda g, x, y: -g * x / np.hypot(x, y) / np.hypot(x, y),
)
hypot = _slow(
    np.hypot,
    lambda g, x, out: _hypot_vjp(g, x, out),
    lambda g, y, out: _hypot_vjp(g, y, out),
)
logaddexp = _slow(
    np.logaddexp, lambda g, x, y: _logaddexp_vjp(g, x, y), lambda g, x, y: _logaddexp_vjp(g, y, x)
)
logaddexp2 = _slow(
    lambda x, y: portable.logaddexp2(x, y),
    lambda g, x, y: _logaddexp_vjp(g, x, y, _LN2),
    lambda g, x, y: _logaddexp_vjp(g, y, x, _LN2),
    name="logaddexp2",
)
maximum, minimum = _extreme(np.maximum), _extreme(np.minimum)
fmax, fmin = _extreme(np.fmax), _extreme(np.fmin)
copysign = Elementwise(np.copysign, lambda g, x, out: g * np.sign(x) * np.sign(out), _zero)
nextafter = Elementwise(portable.nextafter, _same, _zero)

# These never give floats, so they have no rules.
invert = Elementwise(np.invert)
isfinite = Elementwise(np.isfinite)
isinf = Elementwise(np.isinf)
isnan = Elementwise(np.isnan)
logical_not = Elementwise(np.logical_not)
signbit = Elementwise(np.signbit)
bitwise_and = Elementwise(np.bitwise_and)
bitwise_or = Elementwise(np.bitwise_or)
bitwise_xor = Elementwise(np.bitwise_xor)
left_shift = Elementwise(portable.left_shift)
right_shift = Elementwise(portable.right_shift)
logical_and = Elementwise(portable.logical_and)
logical_or = Elementwise(np.logical_or)
logical_xor = Elementwise(portable.logical_xor)
equal = Elementwise(np.equal)
not_equal = Elementwise(np.not_equal)
less = Elementwise(np.less)
less_equal = Elementwise(np.less_equal)
greater = Elementwise(np.greater)
greater_equal = Elementwise(np.greater_equal)

# A value that sits exactly on a bound keeps its whole gradient.
clip_below = Elementwise(
    np.maximum,
    lambda g, x, y: _only(~(x < y), g),
    lambda g, x, y: _only(x < y, g),
    name="clip",
)
clip_above = Elementwise(
    np.minimum,
    lambda g, x, y: _only(~(x > y), g),
    lambda g, x, y: _only(x > y, g),
    name="clip",
)


def rounding(decimals: int) -> Elementwise:
    # NumPy may return an integer array itself.
    return Elementwise(lambda x: portable.round(x, decimals).copy("K"), _zero, name="round")


def nan_to_num(nan: float, posinf: float | None, neginf: float | None) -> Elementwise:
    return Elementwise(
        lambda x: np.nan_to_num(x, True, nan, posinf, neginf),
        lambda g, x: _only(np.isfinite(x), g),
        name="nan_to_num",
    )
