"""Statistics of plain arrays with gaps: arrays in, an array out, with no graph and no copy.

`where` is the mask, True where valid, and broadcasts. Without it, NaNs are skipped; with it, only
if `skipna=True`. A `numpy.ma` array's own mask hides entries too. Each function runs where `data`
lives. Given a Dask array, all but `cov` and `corrcoef` return a lazy one.

`fill` stands in for a result that has no valid entry. An integer result cannot hold the default
NaN: if it needs a `fill` and has none, the call raises ValueError.
"""

from fastgrad.masked.covariance import corrcoef, cov
from fastgrad.masked.groups import group_reduce
from fastgrad.masked.quantiles import median, quantile
from fastgrad.masked.reductions import (
    all,
    amax,
    amin,
    any,
    argmax,
    argmin,
    count,
    cumprod,
    cumsum,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    norm,
    prod,
    softmax,
    std,
    sum,
    var,
)
from fastgrad.masked.series import ewm, fill_gaps, rolling

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "corrcoef",
    "count",
    "cov",
    "cumprod",
    "cumsum",
    "ewm",
    "fill_gaps",
    "group_reduce",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "median",
    "min",
    "norm",
    "prod",
    "quantile",
    "rolling",
    "softmax",
    "std",
    "sum",
    "var",
]
