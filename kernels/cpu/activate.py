"""Activations, and their gradients."""

import functools
import math

import numpy as np

from .. import threads
from ..interface import Activation, Array
from .maths import exp, multiply_add
from .memory import Pointer
from .runs import claimed_entries
from .tracing import launch
from .values import WIDTH, Value, as_value, larger, smaller, where

_FLAT = 40.0  # GELU is x times a distribution function, which is flat to the last bit from here.


def activate(name: Activation, x: Array, grad: Array | None, out: Array) -> None:
    workers = threads.threads_for(out.nbytes * (1 if name == "relu" else 4))
    launch(_activate, (name,), workers, x, grad, out, out.size)


def _activate(
    name: Activation,
    ticket: Pointer,
    values: Pointer,
    grad: Pointer | None,
    out: Pointer,
    size: Value,
) -> None:
    for at, count in claimed_entries(ticket, size):
        x = (values + at).load(WIDTH, count)
        g = None if grad is None else (grad + at).load(WIDTH, count)
        if name == "relu":
            result = where(x <= 0, 0, x if g is None else g)
        elif name in ("sigmoid", "tanh") and g is not None:
            steepness = 1 if name == "sigmoid" else 2
            odds = exp(abs(x) * -steepness)
            result = g * (odds * steepness**2 / ((1 + odds) * (1 + odds)))
        else:
            near = smaller(larger(x, -_FLAT), _FLAT)
            tail, density = (_normal if name == "gelu" else _logistic)(abs(near))
            below = where(x < 0, tail, 1 - tail)
            result = larger(x, -_FLAT) * below if g is None else g * (below + near * density)
        (out + at).store(result, count)


def _normal(x: Value) -> tuple[Value, Value]:
    """Return the probability beyond `x`, which is not negative, and the density there."""
    bell, t = exp(x * x * -0.5), 4 / (x + 4)
    u, series = multiply_add(t, 2, -1), as_value(0, x.dtype)
    for coefficient in reversed(_tail_series(9 if x.dtype == np.float32 else 22)):
        series = multiply_add(series, u, coefficient)
    return bell * t * series, bell * (1 / math.sqrt(2 * math.pi))


@functools.cache
def _tail_series(degree: int) -> list[float]:
    """Fit `tail / (bell * t)`, which is smooth all the way to infinity, in powers of `2t - 1`."""
    from scipy.special import erfcx

    chebyshev = np.polynomial.chebyshev
    t = (chebyshev.chebpts1(200) + 1) / 2
    ratios = erfcx((4 / t - 4) / math.sqrt(2)) / (2 * t)
    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebfit(2 * t - 1, ratios, degree))]


def _logistic(x: Value) -> tuple[Value, Value]:
    """The same for the tanh form, as `(1 + tanh(u / 2)) / 2` is the logistic function of u."""
    scale, cubic = math.sqrt(8 / math.pi), x * x * 0.044715
    odds = exp(x * -scale * (1 + cubic))
    rest = 1 / (1 + odds)
    return odds * rest, odds * rest * rest * scale * (1 + 3 * cubic)
