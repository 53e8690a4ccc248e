"""Reductions and softmax: each kernel hands one `Reduction` to the driver for its layout."""

import numpy as np

from ..formulas import reducers
from ..formulas.folds import Reduction
from ..interface import Array, Labelled, Repeat, Segments, Slices
from . import scatter
from .dense import reduce_slices
from .labelled import reduce_labelled
from .segments import reduce_segments
from .states import Results

_NO_COUNTS = np.empty(0, np.int64)


def reduce(
    statistic: str,
    source: Slices | Segments | Labelled,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> Repeat | None:
    reduction = reducers.STATISTICS[statistic].reduction(out.dtype)
    results = Results(out, _NO_COUNTS if counts is None else counts, fill, float(ddof))
    if isinstance(source, Slices):
        return reduce_slices(reduction, source, results)
    if isinstance(source, Labelled):
        reduce_labelled(reduction, source, results)
    elif scatter.suits(statistic, source):
        scatter.reduce(statistic, source, out, counts, fill)
    elif statistic.startswith("arg"):
        reduce_segments(reduction, source, results._replace(fill=np.int64(-1)))
        values, _, partition = source
        ranks = np.minimum(out + partition.offsets[:-1].repeat(values.shape[1]), len(values) - 1)
        rows = ranks if partition.order is None else partition.order[ranks]
        out[:] = np.where(out < 0, fill, rows)
    else:
        reduce_segments(reduction, source, results)
    return None


def reduce_gradient(
    statistic: str, source: Slices | Segments, grad: Array, out: Array, ddof: float
) -> Repeat | None:
    vjp = reducers.STATISTICS[statistic].vjp
    assert vjp
    return _map(vjp, source, Results(grad, _NO_COUNTS, 0.0, float(ddof)), out)


def softmax(source: Slices | Segments, out: Array, log: bool, fill: float) -> Repeat | None:
    reduction = reducers.log_softmax if log else reducers.softmax
    return _map(reduction, source, Results(None, _NO_COUNTS, float(fill), 0.0), out)


def softmax_gradient(
    source: Slices | Segments, grad: Array, out: Array, log: bool
) -> Repeat | None:
    reduction = reducers.log_softmax_vjp if log else reducers.softmax_vjp
    return _map(reduction, source, Results(None, _NO_COUNTS, 0.0, 0.0), out, grad)


def select(slices: Slices, out: Array, fill: np.generic) -> Repeat | None:
    return reduce_slices(reducers.copy, slices, Results(None, _NO_COUNTS, fill, 0.0), out)


def _map(
    reduction: Reduction, source: Slices | Segments, results: Results, *entries: Array
) -> Repeat | None:
    if isinstance(source, Slices):
        return reduce_slices(reduction, source, results, *entries)
    reduce_segments(reduction, source, results, *entries)
    return None
