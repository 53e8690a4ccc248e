"""The gradients of masked reductions."""

import math

import numpy as np

from ..interface import Array, Slices, Statistic
from . import maths, reducers
from .blocks import Entries
from .dense import sweep
from .jobs import NO_COUNTS, Ends, Formula, Job, Slice
from .reduce import SQUARES
from .values import Value, where


def reduce_gradient(
    statistic: Statistic, slices: Slices, grad: Array, out: Array, ddof: float
) -> None:
    sweep(GRADIENTS[statistic], slices, Ends(grad, NO_COUNTS, 0.0, float(ddof)), out)


def _scaled_deviations(s: Slice, scale: Value, defined: Value) -> Formula:
    count, shift, offset = s.state[:3]
    defined = defined & (count > s.ddof)
    return lambda e: where(defined, ((e.x - shift - offset) * scale).to(e.x.dtype), 0)


def _var(s: Slice) -> Formula:
    return _scaled_deviations(s, 2 * s.grad / (s.state[0] - s.ddof), s.state[0] > 0)


def _std(s: Slice) -> Formula:
    squares = reducers.squared_deviations(s.state)
    scale = s.grad / (maths.sqrt(squares) * maths.sqrt(s.state[0] - s.ddof))
    return _scaled_deviations(s, scale, squares != 0)


def _norm(s: Slice) -> Formula:
    squares = reducers.corrected(*s.state[1:])
    scale = s.grad / maths.sqrt(squares)
    return lambda e: where(squares != 0, (e.x * scale).to(e.x.dtype), 0)


def _prod(s: Slice) -> Formula:
    _, fraction, exponent, *specials = s.state

    def of_the_others(entries: Entries) -> Value:
        own_fraction, own_exponent = maths.split(entries.x.to(np.float64))
        tests = zip(specials, reducers.SPECIAL_FACTORS, strict=True)
        others = (count - test(entries.x) for count, test in tests)
        return s.grad * reducers.product(fraction / own_fraction, exponent - own_exponent, *others)

    return of_the_others


def _logsumexp(s: Slice) -> Formula:
    _, peak, total = s.state
    scale = (s.grad / total).to(peak.dtype)
    return lambda e: where(e.x == -math.inf, 0, maths.exp(e.x - peak) * scale)


def _extreme(s: Slice) -> Formula:
    _, extreme, tied = s.state
    share = (s.grad / tied).to(extreme.dtype)
    return lambda e: where(reducers.holds(e, extreme), share, 0)


GRADIENTS = {
    "var": Job("var_gradient", reducers.MOMENTS, _var, 4),
    "std": Job("std_gradient", reducers.MOMENTS, _std, 4),
    "norm": Job("norm_gradient", SQUARES, _norm, 3),
    "prod": Job("prod_gradient", reducers.FACTORS, _prod, 12),
    "logsumexp": Job("logsumexp_gradient", reducers.EXPONENTIALS, _logsumexp, 6),
    "max": Job("max_gradient", reducers.ties(True), _extreme, 3),
    "min": Job("min_gradient", reducers.ties(False), _extreme, 3),
}
