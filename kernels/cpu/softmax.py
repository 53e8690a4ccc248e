"""Masked softmax, and its gradient."""

from ..interface import Array, Slices
from . import maths, reducers
from .dense import sweep
from .jobs import NO_COUNTS, Ends, Formula, Job, Slice


def softmax(slices: Slices, out: Array, log: bool, fill: float) -> None:
    sweep(SOFTMAX[log], slices, Ends(None, NO_COUNTS, float(fill), 0.0), out)


def softmax_gradient(slices: Slices, grad: Array, out: Array, log: bool) -> None:
    sweep(SOFTMAX_GRADIENT[log], slices, Ends(None, NO_COUNTS, 0.0, 0.0), out, grad)


def _softmax(s: Slice) -> Formula:
    _, peak, total = s.state
    scale = (1 / total).to(peak.dtype)
    return lambda e: maths.exp(e.x - peak) * scale


def _log_softmax(s: Slice) -> Formula:
    _, peak, total = s.state
    logarithm = maths.log(total).to(peak.dtype)
    return lambda e: e.x - peak - logarithm


def _gradient(s: Slice) -> Formula:
    total = reducers.corrected(*s.state[1:])
    return lambda e: e.x * (e.grad - total.to(e.x.dtype))


def _log_gradient(s: Slice) -> Formula:
    total = reducers.corrected(*s.state[1:])
    return lambda e: e.grad - maths.exp(e.x) * total.to(e.x.dtype)


# By whether the logarithm is wanted.
SOFTMAX = {
    False: Job("softmax", reducers.EXPONENTIALS, _softmax, 6),
    True: Job("log_softmax", reducers.EXPONENTIALS, _log_softmax, 5),
}
SOFTMAX_GRADIENT = {
    False: Job("softmax_gradient", reducers.sum_of(lambda e: e.grad * e.x), _gradient, 3),
    True: Job("log_softmax_gradient", reducers.sum_of(lambda e: e.grad), _log_gradient, 4),
}
