"""SciPy's special functions, as elementwise operations.

The textbook derivative of several of them cancels in a tail. Each of those is an operation of its
own, or a formula whose derivatives do not cancel either.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import portable
from fastgrad.backend.device import special as functions
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.special import special
from fastgrad.backend.launch.elementwise import SLOW
from fastgrad.ops.base import bind
from fastgrad.ops.elementwise import Elementwise, Rule, fused_op, like
from fastgrad.ops.ufuncs import sigmoid


def _called(name: str, *rules: Rule, scipy_name: str = "") -> Elementwise:
    """Return an operation that SciPy or CuPy computes."""
    return Elementwise(functools.partial(special, scipy_name or name), *rules, name=name)


def _compiled(name: str, rule: Rule) -> Elementwise:
    """Return an operation of one operand that the kernels have a formula for."""
    return fused_op(lambda x: special(name, x), rule, name=name, least=SLOW)


# The error function, and the normal and logistic distributions.

_ERF_PEAK = 2 / math.sqrt(math.pi)
_FLAT = 40  # From here on, the normal density is 0 in float64.


def _normal_density(x: Array) -> Array:
    x = np.clip(x, -_FLAT, _FLAT)  # Its own slope at an infinity would be inf * 0.
    return np.exp(x * x * -0.5) / math.sqrt(2 * math.pi)


def _log_ndtr_curvature(x: Array, slope: Array) -> Array:
    # It is `-slope * (x + slope)`, but far to the left that sum cancels. There it is Laplace's
    # continued fraction 1 / (t + 2 / (t + 3 / ...)), where t is -x.
    t = rest = np.maximum(-x, 5)
    for k in range(28, 2, -1):
        rest = t + k / rest
    excess = 1 / (t + 2 / rest)
    near = -slope * (np.minimum(x, _FLAT) + slope)
    return np.where(x < -5, excess * (2 / rest - excess) - 1, near)


_log_ndtr_slope = fused_op(
    lambda x: math.sqrt(2 / math.pi) / special("erfcx", x * -math.sqrt(0.5)),
    lambda g, x, out: g * _log_ndtr_curvature(x, out),
    name="log_ndtr",
)

erf = _compiled("erf", lambda g, x: g * _ERF_PEAK * np.exp(-x * x))
erfc = _compiled("erfc", lambda g, x: g * -_ERF_PEAK * np.exp(-x * x))
erfinv = _called("erfinv", lambda g, out: g / _ERF_PEAK * np.exp(out * out))
ndtr = _compiled("ndtr", lambda g, x: g * _normal_density(x))
log_ndtr = _compiled("log_ndtr", lambda g, x: g * _log_ndtr_slope(x))
log_expit = _compiled("log_expit", lambda g, x: g * sigmoid(-x))
logit = fused_op(functions.log_odds, lambda g, x: g / (x * (1 - x)), name="logit", least=SLOW)

# The gamma function and its relatives.


@functools.cache
def polygamma(order: int) -> Elementwise:
    """The derivative of `digamma` of that order."""
    return Elementwise(
        functools.partial(functions.polygamma, order),
        lambda g, x: g * polygamma(order + 1)(x),
        name="polygamma",
    )


def _way_to_pole(x: Array) -> Array:
    return np.where(x > 0, x, abs(x - np.rint(x)))


def _fall(order: int, a: Array, b: Array) -> Array:
    """Return `f(a) - f(a + b)`, where `f` is the derivative of `digamma` of that order."""
    f, slope = polygamma(order) if order else digamma, polygamma(order + 1)
    # Over a step that is short beside the way to a pole, that cancels. Gauss's rule then
    # integrates the slope, from two points.
    is_short = abs(b) < 1e-3 * _way_to_pole(a)
    middle, offset = np.where(is_short, a + b / 2, 1), np.where(is_short, b / math.sqrt(12), 0)
    mean = (slope(middle - offset) + slope(middle + offset)) / 2
    return np.where(is_short, -b * mean, f(a) - f(a + b))


@functools.cache
def _gauss_rule() -> list[tuple[float, float]]:
    """Return six points between 0 and 1, with their weights."""
    points, weights = np.polynomial.legendre.leggauss(6)
    return [(float(x + 1) / 2, float(w) / 2) for x, w in zip(points, weights, strict=True)]


def _mean_slope(a: Array, b: Array, end: Array) -> tuple[Array, Array]:
    """Return the mean slope of `digamma` from `a` to `a + b`, and that less its `end` slope."""
    is_short = abs(b) < 0.2 * _way_to_pole(a)
    start, step = np.where(is_short, a, 1), np.where(is_short, b, 0)
    excess = -step * sum(w * u * polygamma(2)(start + u * step) for u, w in _gauss_rule())
    mean = (digamma(a + b) - digamma(a)) / b
    return np.where(is_short, end + excess, mean), np.where(is_short, excess, mean - end)


def _beta_mixed_curvature(a: Array, b: Array) -> Array:
    # Beside 0 the textbook formula is a small difference of terms of the pole's size. This comes
    # from beta(a, b) = (1 / a + 1 / b) * (1 + a + b) * beta(1 + a, 1 + b), and its terms only add.
    end = polygamma(1)(1 + a + b)
    (m, p), (n, q) = _mean_slope(1 + a, b, end), _mean_slope(1 + b, a, end)
    return bind(1 + a, beta, 1 + b) * ((1 + a + b) * (p / b + q / a + (a + b) * m * n))


_beta_slope_off_zeros = Elementwise(
    lambda x, y: special("beta", x, y) * _fall(0, x, y),
    lambda g, x, y, out: g * (out * _fall(0, x, y) + bind(x, beta, y) * _fall(1, x, y)),
    lambda g, x, y: g * _beta_mixed_curvature(x, y),
    name="beta",
)


def _beta_slope(a: Array, b: Array) -> Array:
    ways, pole = (_way_to_pole(a), _way_to_pole(b)), np.rint(a + b)
    # Beside two poles at once, with a negative operand, both formulas' own slopes cancel.
    lost = np.where((np.maximum(*ways) < 1e-3) & ((a < 0) | (b < 0)), math.nan, 1)
    # Beta is 0 where `a + b` is a pole of digamma, so beside those Euler's reflection formula
    # stands in. Each formula gets harmless operands where the other is used.
    is_near = (pole <= 0) & (abs(a + b - pole) < 0.1 * np.minimum(*ways))
    direct = bind(np.where(is_near, 1, a), _beta_slope_off_zeros, np.where(is_near, 1, b))
    a, b, pole = np.where(is_near, a, 0.5), np.where(is_near, b, -0.5), np.where(is_near, pole, 0)
    low, high, angle = np.where(a < b, a, b), np.where(a < b, b, a), math.pi * (a + b - pole)
    size = bind(high, beta, 1 - a - b) / np.sin(math.pi * (low - pole))
    reflected = (digamma(a) - digamma(1 - a - b)) * np.sin(angle) + math.pi * np.cos(angle)
    return lost * np.where(is_near, size * reflected, direct)


def _symmetric(name: str, slope: Callable[[Array, Array], Array]) -> Elementwise:
    """Return an operation whose operands can be swapped, given its `slope` in the first."""

    def by_x(g: Array, x: Any, y: Any) -> Array:
        return g * slope(like(g, x, np.float64), like(g, y, np.float64))

    return _called(name, by_x, lambda g, x, y: by_x(g, y, x))


def _refuse_the_shape(g: Array) -> Array:
    raise NotImplementedError(
        "gammainc and gammaincc have a derivative only in their second argument, but the first is "
        "tracked. If it is meant to be a constant, pass its detach()."
    )


def _gamma_density_slope(a: Array, x: Array, density: Array) -> Array:
    # It is `density * (a - 1 - x) / x`. Near 0 the density of `a - 1` underflows later than that.
    n, x = a - 1, np.minimum(x, np.finfo(np.float64).max)
    by_lower = bind(n, _gamma_density, x) * (n - x) / n
    return np.where(n > 0, by_lower, np.where(n == 0, -density, density * (n / x - 1)))


_gamma_density: Elementwise = Elementwise(
    functions.gamma_density,
    _refuse_the_shape,
    lambda g, x, y, out: g * _gamma_density_slope(x, y, out),
    name="gammainc",
)


def _incomplete_gamma(name: str, sign: int) -> Elementwise:
    def by_y(g: Array, x: Any, y: Any) -> Array:
        return g * sign * bind(like(g, x, np.float64), _gamma_density, like(g, y, np.float64))

    forward = functools.partial(functions.incomplete_gamma, name)
    return Elementwise(forward, _refuse_the_shape, by_y, name=name)


digamma = _called("digamma", lambda g, x: g * polygamma(1)(x), scipy_name="psi")
lgamma = _called("lgamma", lambda g, x: g * digamma(x), scipy_name="gammaln")
gamma = _called("gamma", lambda g, x, out: g * (out * digamma(x)))
betaln = _symmetric("betaln", functools.partial(_fall, 0))
beta: Elementwise = _symmetric("beta", _beta_slope)
gammainc, gammaincc = _incomplete_gamma("gammainc", 1), _incomplete_gamma("gammaincc", -1)

# Bessel functions.


@functools.cache
def _i0_derivative(order: int) -> Elementwise:
    return Elementwise(
        functools.partial(functions.i0_derivative, order),
        lambda g, x: g * _i0_derivative(order + 1)(x),
        name="i1",
    )


i1 = _i0_derivative(1)
i0 = Elementwise(portable.i0, lambda g, x: g * i1(x))

# Products with a logarithm.

# A quotient whose 0 / 0 is 0. Choosing another divisor there would give it a finite slope in `x`.
_quotient: Elementwise = Elementwise(
    lambda x, y: x / np.where((x == 0) & (y == 0), 1, y),
    lambda g, y: g / y,
    lambda g, y, out: -g * bind(out, _quotient, y),
    name="divide",
)


def _times_log(name: str, log: Callable[[Array], Array], shift: int) -> Elementwise:
    """Return `x * log(y)`, or 0 where `x` is 0, for a `log` whose slope is `1 / (y + shift)`."""

    @np.errstate(all="ignore")
    def forward(x: Array, y: Array) -> Array:
        dtype = np.result_type(*(getattr(side, "dtype", side) for side in (x, y)), 1.0)
        x, y = (library().asarray(side, dtype) for side in (x, y))
        return np.where((x == 0) & (y == y), 0, x * log(y))

    def by_y(g: Array, x: Array, y: Array) -> Array:
        return g * bind(like(g, x), _quotient, like(g, y) + shift)

    return Elementwise(forward, lambda g, y: g * log(like(g, y)), by_y, name=name)


entr = _called("entr", lambda g, x: g * (-1 - np.log(x)))
xlogy, xlog1py = _times_log("xlogy", np.log, 0), _times_log("xlog1py", np.log1p, 1)
