"""Elementary functions from plain arithmetic, over their whole range and to a few ulp.

A renderer that has no instruction or library call for a node looks it up in `FORMULAS`. None of
them branches, so they run on 16 lanes at once where the C library would take one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..expression import Expr, Function, as_expr, call, fence, larger, smaller, trace, where

# ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI = (15707963267948966192313216916397514420985846996875529104874722961539 << 200) // 10**67
_HEADROOM = 64  # Powers of two are made this much too large, as subnormal ones have no exponent.

TRIGONOMETRIC_LIMIT = 2.0**20
"""Beyond this, reducing an angle takes more digits of pi than `sin` and `cos` here have."""


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Return the polynomial of `x` with these coefficients, the constant one first."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


def _series(x: Expr, coefficient: Callable[[int], float], single: int, double: int) -> Expr:
    """Return a power series, to as many terms as float32 or float64 needs."""
    terms = single if x.dtype == np.float32 else double
    return polynomial(x, [coefficient(n) for n in range(terms)])


def _integer(x: Expr) -> np.dtype[Any]:
    return np.dtype(f"i{x.dtype.itemsize}")


def split(x: Expr) -> tuple[Expr, Expr]:
    """Return a signed fraction within a factor √2 of 1, and an int32 power of 2, that make `x`.

    Zeros and infinities give a fraction of their sign.
    """
    tiny = abs(x) < np.finfo(x.dtype).tiny
    fraction, exponent = _split_normal(where(tiny, x * 2.0**_HEADROOM, x))
    return fraction, exponent - tiny.astype(np.int32) * _HEADROOM


def _split_normal(x: Expr) -> tuple[Expr, Expr]:
    info, size = np.finfo(x.dtype), x.dtype.itemsize
    bits = x.view(f"u{size}")
    carry = -int(x.dtype.type(math.sqrt(2)).view(f"u{size}")) % 2**info.nmant
    exponent = ((bits & (2 ** (8 * size - 1) - 1)) + carry >> info.nmant) - (info.maxexp - 1)
    fraction = (bits - (exponent << info.nmant)).view(x.dtype)
    return fraction, exponent.astype(np.int32)


def scaled(x: Expr, exponent: Expr) -> Expr:
    """Return `x * 2**exponent`, for an exponent up to twice the dtype's largest."""
    info, exponent = np.finfo(x.dtype), exponent.astype(_integer(x))
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x = x * (part + (info.maxexp - 1) << info.nmant).view(x.dtype)
    return x


def _nearest(x: Expr, offset: int = 0) -> tuple[Expr, Expr]:
    """Round to a whole number. Return that as a float, and plus `offset` as an integer."""
    rounder = x.dtype.type(1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # A sum with it has no fraction.
    rounded = x + (rounder + offset)
    return rounded - (rounder + offset), rounded.view(_integer(x)) - rounder.view(_integer(x))


def _less_powers_of_two(x: Expr, offset: int = 0) -> tuple[Expr, Expr]:
    """Return `x - k ln 2`, and `k + offset`, for the nearest integer k."""
    k, bits = _nearest(x * (1 / math.log(2)), offset)
    high, low = _LN2[x.dtype.itemsize]
    return x - k * high - k * low, bits


def _small_expm1(x: Expr) -> Expr:
    return x * _series(x, lambda n: 1 / math.factorial(n + 1), 7, 13)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """Return p and k, where `exp(x)` is `(1 + p) * 2**k`."""
    limit = 2 - math.log(np.finfo(x.dtype).smallest_subnormal)
    rest, k = _less_powers_of_two(np.clip(x, -limit, limit))
    return _small_expm1(rest), k


def exp(x: Expr, doublings: int = 0) -> Expr:
    """Return `exp(x) * 2**doublings`, which overflows only if that does."""
    p, k = _exp_parts(x)
    return scaled(1 + p, k + doublings)


def decay(x: Expr) -> Expr:
    """Return the exponential of what is not positive, in a quarter fewer instructions."""
    info = np.finfo(x.dtype)
    x = larger(x, math.log(info.smallest_subnormal) - 2)
    rest, bits = _less_powers_of_two(x, info.maxexp - 1 + _HEADROOM)
    series = _series(rest, lambda n: 2.0**-_HEADROOM / math.factorial(n), 8, 14)
    return series * (bits << info.nmant).view(x.dtype)


def exp2(x: Expr) -> Expr:
    limit = 1.5 * np.finfo(x.dtype).maxexp
    k, bits = _nearest(x := np.clip(x, -limit, limit))
    return scaled(1 + _small_expm1((x - k) * math.log(2)), bits)


def expm1(x: Expr) -> Expr:
    p, k = _exp_parts(larger(x, -50))
    return np.copysign(where(k == 0, p, scaled(p + (1 - scaled(np.ones_like(p), 0 - k)), k)), x)


def log(x: Expr, base: float = math.e) -> Expr:
    fraction, exponent = split(x)
    return _log_of_parts(x, fraction - 1, exponent, base)


def _log_of_parts(x: Expr, excess: Expr, exponent: Expr, base: float = math.e) -> Expr:
    """Return the logarithm of `(1 + excess) * 2**exponent`, which rounds to `x`."""
    ratio = excess / (excess + 2)
    rest = ratio * _series(ratio * ratio, lambda n: 2 / (2 * n + 1) / math.log(base), 5, 11)
    result = exponent.astype(x.dtype) * math.log(2, base) + rest
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


def log1p(x: Expr) -> Expr:
    info, (fraction, exponent) = np.finfo(x.dtype), _split_normal(whole := 1 + x)
    # What the addition lost goes back into the fraction. Beside a huge `x` it is nothing.
    bits = np.maximum(info.maxexp - 1 - exponent, 0).astype(_integer(x)) << info.nmant
    excess = (fraction - 1) + (x - (whole - 1)) * bits.view(x.dtype)
    return where(whole == 1, x, _log_of_parts(whole, excess, exponent))


def cosh(x: Expr) -> Expr:
    half = exp(abs(x), -1)
    return half + 0.25 / half


def sinh(x: Expr) -> Expr:
    half, near = exp(abs(x), -1), _series(x * x, lambda n: 1 / math.factorial(2 * n + 1), 6, 10)
    return where(abs(x) < 1, x * near, np.copysign(half - 0.25 / half, x))


def tanh(x: Expr) -> Expr:
    grown = np.expm1(2 * smaller(abs(x), 20))
    return np.copysign(grown / (grown + 2), x)


def _area(size: Expr, excess: Expr) -> Expr:
    """Return `log1p(excess)`, or `log(2 * size)` where the two agree and `excess` may overflow."""
    is_large = size > 2.0**30
    return np.log1p(where(is_large, size, excess)) + where(is_large, math.log(2) - 1 / size, 0)


def arcsinh(x: Expr) -> Expr:
    return np.copysign(_area(abs(x), abs(x) + x * x / (1 + np.sqrt(1 + x * x))), x)


def arccosh(x: Expr) -> Expr:
    return _area(x, x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """Return the sine of `x` plus so many quarter turns, by Cody and Waite's reduction."""
    angle, rest = x.astype(np.float64), _HALF_PI
    k, quadrant = _nearest(angle * (2 / math.pi), quarter_turns)
    for places in (32, 90) if x.dtype == np.float32 else (32, 65, 98, 160):
        digits, rest = divmod(rest, 2 ** (200 - places))  # Pi / 2 has 200 binary places here.
        angle = angle - k * (digits / 2**places)
    angle, quadrant = angle.astype(x.dtype), quadrant.astype(_integer(x))
    sine = angle * _series(angle * angle, lambda n: (-1) ** n / math.factorial(2 * n + 1), 5, 9)
    cosine = _series(angle * angle, lambda n: (-1) ** n / math.factorial(2 * n), 6, 9)
    size = where(quadrant & 1, cosine, sine)
    return where(quadrant & 2, -size, size)


def arctan2(y: Expr, x: Expr) -> Expr:
    low, high = np.minimum(abs(x), abs(y)), np.maximum(abs(x), abs(y))
    slope = where(low == high, (high > 0).astype(x.dtype), low / high)
    is_steep = slope > math.tan(math.pi / 8)
    t = where(is_steep, (slope - 1) / (slope + 1), slope)
    angle = t * _series(t * t, lambda n: (-1) ** n / (2 * n + 1), 9, 20)
    angle = where(is_steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return np.copysign(where(np.signbit(x), math.pi - angle, angle), y)


def hypot(x: Expr, y: Expr) -> Expr:
    low, high = np.minimum(abs(x), abs(y)), np.maximum(abs(x), abs(y))
    length = high * np.sqrt(1 + where(low == 0, 0, low / high) ** 2)
    return where(np.isinf(x) | np.isinf(y), math.inf, length)


def cbrt(x: Expr) -> Expr:
    guess = np.copysign(np.exp(np.log(abs(x)) / 3), x)
    return where((x == 0) | np.isinf(x), x, guess - (guess - x / guess**2) / 3)  # Newton's step.


def _bell(x: Expr, rate: float) -> Expr:
    """Return `exp(-rate * x**2)`, corrected for rounding the square. `rate` is a power of two."""
    bell = call("decay", x * x * -rate)
    return bell - bell * rate * larger(as_expr(-1, x.dtype), call("fma", x, x, -(x * x)))


def _scaled_tail(x: Expr, factor: Expr | float) -> Expr:
    """Return `factor * erfcx(abs(x))`."""
    t = 3 / (abs(x) + 3)
    return factor * t * polynomial(2 * t - 1, _tail_series(9 if x.dtype == np.float32 else 22))


def erfc(x: Expr) -> Expr:
    tail = _scaled_tail(x, _bell(x, 1))
    return where(x < 0, 2 - tail, tail)


def erfcx(x: Expr) -> Expr:
    size = smaller(-x, 27)  # Any larger one overflows too.
    growth = np.exp(size * size) * (2 + 2 * call("fma", size, size, -(size * size)))
    return where(x < 0, growth - (tail := _scaled_tail(x, 1)), tail)


def ndtr(x: Expr) -> Expr:
    tail = _bell(x, 0.5) * _scaled_tail(x * math.sqrt(0.5), 0.5)
    return where(x < 0, tail, 1 - tail)


def log_ndtr(x: Expr) -> Expr:
    ratio = _scaled_tail(x * math.sqrt(0.5), 0.5)
    return where(x < 0, np.log(ratio) - x * (x / 2), np.log1p(-_bell(x, 0.5) * ratio))


@functools.cache
def _tail_series(degree: int) -> list[float]:
    """Fit `erfc(x) / (exp(-x**2) * t)`, which is smooth out to infinity, in powers of `2t - 1`."""
    from scipy import special

    chebyshev = np.polynomial.chebyshev
    t = (chebyshev.chebpts1(2000) + 1) / 2
    u, wanted, fit = 2 * t - 1, special.erfcx(3 / t - 3) / t, np.zeros(degree + 1)
    for _ in range(2):  # The second round fits the first one's rounding errors.
        fit += chebyshev.chebfit(u, wanted - chebyshev.chebval(u, fit), degree, w=1 / wanted)
    return [float(c) for c in chebyshev.cheb2poly(fit)]


# By least squares, weighted for the relative error of `erf`: `-log(erfc(x)) / x - 1`, up to 4 or 6.
_ERF_SERIES = {
    4: (
        *(0.128379171, 0.636619442, 0.102777153, -0.0191502313, -0.000166063527),
        *(0.00167302832, -0.000636269951, 0.00011863972, -9.37154726e-06),
    ),
    8: (
        *(0.12837916709551256, 0.6366197723675837, 0.10277260330178228, -0.019128447004886848),
        *(-0.00020919469750476453, 0.0016962064088085942, -0.0005901256837619686),
        *(2.5879121305443782e-05, 6.449037661986568e-05, -2.972085302645756e-05),
        *(3.401998617777377e-06, 2.8419140386595386e-06, -1.7484242470664146e-06),
        *(3.419223356512873e-07, 1.3358786648599665e-07, -1.3989808038327425e-07),
        *(6.495933645272067e-08, -2.0706309709237107e-08, 4.930634803938772e-09),
        *(-8.945576210181249e-10, 1.2272169338051268e-10, -1.2369657500571988e-11),
        *(8.655552710557009e-13, -3.7582121496776067e-14, 7.625904048420253e-16),
    ),
}


def erf(x: Expr) -> Expr:
    """Return `-expm1(log(erfc(x)))`, since one series gives that logarithm wherever it matters."""
    info, size = np.finfo(x.dtype), smaller(abs(x), 4 if x.dtype == np.float32 else 6)
    depth = size * polynomial(size, _ERF_SERIES[x.dtype.itemsize]) + size
    rest, bits = _less_powers_of_two(-depth, info.maxexp - 1)
    scale = (bits << info.nmant).view(x.dtype)
    return np.copysign(scale * _small_expm1(rest) + (scale - 1), x)


def _product(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    """Return `a * b` as it rounds, and what that loses."""
    rounded = fence(a * b)
    return rounded, call("fma", a, b, -rounded)


def _sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """Return `large + small` as it rounds, and what that loses."""
    rounded = large + small
    return rounded, large - rounded + small


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """Return two float64s whose sum is the logarithm of a positive, finite one, to 64 bits."""
    fraction, exponent = split(x)
    divisor, divisor_lost = _sum(as_expr(1, x.dtype), fraction)
    inverse, k = 1 / divisor, exponent.astype(x.dtype)
    ratio = fence((fraction - 1) * inverse)
    ratio_lost = (call("fma", -ratio, divisor, fraction - 1) - ratio * divisor_lost) * inverse
    # This is the series of `log`, with all that its first two terms lose.
    square, square_lost = _product(ratio, ratio)
    cube, cube_lost = _product(square, ratio)
    second, second_lost = _product(cube, 2 / 3)
    lost = (cube_lost + square_lost * ratio) * (2 / 3) + ratio_lost * polynomial(square, [2] * 3)
    series = [2.0**-53 / 3, *(2 / (2 * n + 1) for n in range(2, 12))]  # First, what 2 / 3 loses.
    rest = cube * polynomial(square, series) + (second_lost + lost)
    near, near_lost = _sum(2 * ratio, second)
    whole, whole_lost = _sum(k * _LN2[8][0], near)
    return _sum(whole, whole_lost + near_lost + rest + k * _LN2[8][1])


def _positive_power(x: Expr, y: Expr) -> Expr:
    """Return `exp(y * log(x))`. That magnifies the logarithm's error, so it takes extra digits."""
    is_ordinary, extreme = (x > 0) & (x < math.inf), where(x == 0, -math.inf, x)
    if x.dtype == np.float32:
        fraction, exponent = (part.astype(np.float64) for part in split(x))
        # Newton's step on a float32 quotient is quicker than dividing float64s.
        inverse = (1 / (fraction.astype(x.dtype) + 1)).astype(np.float64)
        ratio = (fraction - 1) * inverse * (2 - (fraction + 1) * inverse)
        series = polynomial(ratio * ratio, [2 / (2 * n + 1) / math.log(2) for n in range(6)])
        bits = y * (ratio * series + exponent)
        k, whole = _nearest(
            np.clip(where(is_ordinary, bits.astype(x.dtype), y * extreme), -192, 192)
        )
        rest = where(abs(k) >= 192, 0, (bits - k).astype(x.dtype))
        return scaled(1 + _small_expm1(rest * math.log(2)), whole)
    high, low = _long_log(x)
    depth, lost = _product(y, where(is_ordinary, high, extreme))
    rest, whole = _less_powers_of_two(np.clip(depth, -750, 750))
    return scaled(1 + _small_expm1(rest + where(abs(depth) < 750, y * low + lost, 0)), whole)


def power(x: Expr, y: Expr) -> Expr:
    is_one = (y == 0) | (x == 1) | ((x == -1) & np.isinf(y))
    size = where(is_one, 1, _positive_power(abs(x), y))
    is_whole, is_even = np.rint(y) == y, 2 * np.rint(y / 2) == y
    signed = where(is_whole & ~is_even, np.copysign(size, x), size)
    return where(~is_whole & (x < 0) & (x > -math.inf), math.nan, signed)


SIMPLE_POWERS: dict[float, Callable[[Expr], Expr]] = {
    -2: lambda x: (1 / x) ** 2,
    -1: lambda x: 1 / x,
    -0.5: lambda x: where(x == -math.inf, 0, 1 / np.sqrt(x + 0.0)),
    0.5: np.sqrt,  # As in NumPy, though `pow` differs at -0 and -inf.
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) ** 2,
}
"""Quicker forms of `power`, for an exponent that all entries share."""


def logaddexp(x: Expr, y: Expr) -> Expr:
    small = call("decay", where(x == y, 0, -abs(x - y)))
    ratio = small / (1 + small / 2)  # As in `log`, whose reduction a sum below 2 can do without.
    series = _series(ratio * ratio, lambda n: 0.25**n / (2 * n + 1), 7, 16)
    return ratio * series + larger(x, y)


# `remainder`, `floor_divide` and `logaddexp2` run on CuPy's arrays too, as CuPy's lose digits.


def _is_past_floor(rest: Any, y: Any) -> Any:
    """Return where truncating a quotient, which leaves `rest`, is not taking its floor."""
    return (rest != 0) & ((rest < 0) != (y < 0))


def remainder(x: Any, y: Any) -> Any:
    rest = np.fmod(x, y)
    return np.copysign(np.where(_is_past_floor(rest, y), rest + y, rest), y)


def floor_divide(x: Any, y: Any) -> Any:
    rest, quotient = np.fmod(x, y), x / y
    nearly_whole = (x - rest) / y - _is_past_floor(rest, y)
    whole = np.floor(nearly_whole)
    return np.where(y == 0, quotient, np.copysign(whole + (nearly_whole - whole > 0.5), quotient))


def logaddexp2(x: Any, y: Any) -> Any:
    excess = np.log1p(np.exp2(-np.abs(x - y))) / math.log(2)
    return np.where(x == y, x + 1, np.maximum(x, y) + excess)


FORMULAS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (exp, exp2, expm1, decay, log, log1p, logaddexp, cbrt, hypot)},
    **{f.__name__: f for f in (cosh, sinh, tanh, arcsinh, arccosh, arctan2, erf, erfc)},
    **{f.__name__: f for f in (power, remainder, floor_divide, logaddexp2, erfcx, ndtr, log_ndtr)},
    "log2": lambda x: log(x, 2),
    "log10": lambda x: log(x, 10),
    "expit": lambda x: where(x < 0, small := call("decay", -abs(x)), 1) / (1 + small),
    "log_expit": lambda x: -np.logaddexp(-x, 0),
    "logit": lambda x: where(abs(x - 0.5) < 0.25, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x))),
    "arctanh": lambda x: np.copysign(np.log1p(2 * abs(x) / (1 - abs(x))) / 2, x),
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arctan": lambda x: np.arctan2(x, 1),
    "arcsin": lambda x: np.arctan2(x, np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: np.arctan2(np.sqrt((1 - x) * (1 + x)), x),
    "conjugate": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "absolute": lambda x: np.fabs(x),
    "sign": lambda x: where(x == 0, 0, where(x == x, np.copysign(1, x), x)),
    "signbit": lambda x: x.view(_integer(x)) < 0,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "maximum": lambda x, y: where((x > y) | (x != x), x, y),
    "minimum": lambda x, y: where((x < y) | (x != x), x, y),
    "fmax": lambda x, y: where((x > y) | (y != y), x, y),
    "fmin": lambda x, y: where((x < y) | (y != y), x, y),
    "logical_not": lambda x: ~as_expr(x, bool),
    "logical_and": lambda x, y: as_expr(x, bool) & as_expr(y, bool),
    "logical_or": lambda x, y: as_expr(x, bool) | as_expr(y, bool),
    "logical_xor": lambda x, y: as_expr(x, bool) ^ as_expr(y, bool),
}

INTEGER_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: formula for name, formula in FORMULAS.items() if name.startswith("logical")},
    **dict.fromkeys(("floor", "ceil", "trunc", "conjugate"), lambda x: x),
    **dict.fromkeys(("maximum", "fmax"), larger),
    **dict.fromkeys(("minimum", "fmin"), smaller),
    **dict.fromkeys(("isnan", "isinf"), lambda x: as_expr(False, bool)),
    "isfinite": lambda x: as_expr(True, bool),
    "square": lambda x: x * x,
    "absolute": lambda x: where(x < 0, -x, x) if x.dtype.kind == "i" else x,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
}
"""For integers and booleans."""

# What every renderer has an instruction or a library call for, and for which kinds of dtype.
_PRIMITIVES = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "positive"), "iuf"),
    **dict.fromkeys(("less", "less_equal", "greater", "greater_equal"), "biuf"),
    **dict.fromkeys(("equal", "not_equal", "where", "fence", "cast"), "biuf"),
    **dict.fromkeys(("invert", "bitwise_and", "bitwise_or", "bitwise_xor"), "biu"),
    **dict.fromkeys(("divide", "sqrt", "fabs", "copysign", "fmod", "gammaln"), "f"),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), "f"),
}


def can_render(op: str, dtypes: Sequence[np.dtype[Any]]) -> bool:
    """Return whether a node has NumPy's values on every backend, over its whole range.

    `dtypes` are those of the node's arguments, after promotion. For "cast" they are the old one and
    the new one.
    """
    if not all(x.isnative and (x.kind in "biu" or x.char in "fd") for x in dtypes):
        return False
    if op == "cast":
        old, new = dtypes
        return old.kind != "f" or new.kind in "bf"
    dtype, *others = dtypes[1:] if op == "where" else dtypes
    if op == "decay" or any(other != dtype for other in others):
        return False
    if dtype.kind == "b" and op in ("sign", "square"):  # NumPy has no such loops.
        return False
    return dtype.kind in _PRIMITIVES.get(op, "") or op in _formulas_for(dtype)


def _formulas_for(dtype: np.dtype[Any]) -> dict[str, Callable[..., Any]]:
    return FORMULAS if dtype.kind == "f" else INTEGER_FORMULAS


def expansion(node: Expr) -> Function:
    """Return a node's function in simpler nodes, or raise NotImplementedError."""
    dtypes = [arg.dtype for arg in node.args]
    if (formula := _formulas_for(dtypes[0]).get(node.op)) is None:
        raise NotImplementedError(f"{node.op} of {dtypes[0]} has no compiled form.")
    return trace(formula, *dtypes)
