"""The statistics of masked slices."""

import math
import operator

import numpy as np

from ..interface import Array, Slices, Statistic
from . import maths, reducers
from .dense import sweep
from .jobs import NO_COUNTS, Ends, Job, Slice
from .reducers import corrected, square
from .values import Value, where


def reduce(
    statistic: Statistic,
    slices: Slices,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    ends = Ends(out, NO_COUNTS if counts is None else counts, fill, float(ddof))
    sweep(statistic_job(statistic, out), slices, ends)


def statistic_job(statistic: Statistic, out: Array) -> Job:
    return (
        _OF_INTEGERS.get(statistic, _JOBS[statistic]) if out.dtype.kind == "i" else _JOBS[statistic]
    )


def _last(s: Slice) -> Value:
    return s.state[-1]


def _total(s: Slice) -> Value:
    return corrected(*s.state[1:])


def _variance(s: Slice) -> Value:
    return reducers.squared_deviations(s.state) / (s.state[0] - s.ddof)


def _logsumexp(s: Slice) -> Value:
    _, peak, total = s.state
    return where(abs(peak) < math.inf, peak + maths.log(total), peak)


_SUM = reducers.sum_of(lambda e: e.x)
_NONZERO = reducers.integers(lambda e: (e.x != 0).to(np.int32), 0, operator.or_)
_ZERO = reducers.integers(lambda e: (e.x == 0).to(np.int32), 0, operator.or_)

SQUARES = reducers.sum_of(lambda e: square(e.x.to(np.float64)))

_JOBS = {
    job.name: job
    for job in [
        Job("sum", _SUM, _total),
        Job("mean", _SUM, lambda s: _total(s) / s.state[0]),
        Job("var", reducers.MOMENTS, _variance, 2),
        Job("std", reducers.MOMENTS, lambda s: maths.sqrt(_variance(s)), 2),
        Job("sum_squares", SQUARES, _total),
        Job("norm", SQUARES, lambda s: maths.sqrt(_total(s))),
        Job("prod", reducers.FACTORS, lambda s: reducers.product(*s.state[1:]), 4),
        Job("logsumexp", reducers.EXPONENTIALS, _logsumexp, 4),
        Job("max", reducers.extremes(True), _last),
        Job("min", reducers.extremes(False), _last),
        Job("argmax", reducers.positions(True), _last, 2),
        Job("argmin", reducers.positions(False), _last, 2),
        Job("all", _ZERO, lambda s: _last(s) == 0),
        Job("any", _NONZERO, _last),
    ]
}
_OF_INTEGERS = {
    "sum": Job("integer_sum", reducers.integers(lambda e: e.x, 0, operator.add), _last),
    "prod": Job("integer_prod", reducers.integers(lambda e: e.x, 1, operator.mul), _last, 2),
}
