"""Reductions, and functions along an axis."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend.device.choice import library
from fastgrad.backend.layout.axes import Axis, degrees_of_freedom, named_axis
from fastgrad.ops.quantiles import Levels
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.reducing import (
    Keywords,
    Options,
    counts,
    cumulative,
    extreme,
    over,
    quantiles,
    softmaxes,
    summary,
    total,
)
from fastgrad.tensor.shapes import concatenate
from fastgrad.tensor.writes import write_out

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "count",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "median",
    "min",
    "norm",
    "percentile",
    "prod",
    "ptp",
    "quantile",
    "softmax",
    "std",
    "sum",
    "var",
]


def sum(
    x: Any, axis: Axis = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return the sum over `axis`, by default over all axes."""
    return total("sum", x, axis, dtype, options)


def mean(
    x: Any, axis: Axis = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return the mean over `axis`."""
    return total("mean", x, axis, dtype, options)


def var(
    x: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    **options: Unpack[Keywords],
) -> Tensor:
    """Return the variance over `axis`, dividing by the count less `ddof` (or `correction`)."""
    ddof = degrees_of_freedom(ddof, correction)
    return over(summary("var", ddof), x, axis, dtype=dtype, **options)


def std(
    x: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    **options: Unpack[Keywords],
) -> Tensor:
    """Return the square root of `var`. Where it is 0, so is its gradient."""
    ddof = degrees_of_freedom(ddof, correction)
    return over(summary("std", ddof), x, axis, dtype=dtype, **options)


def count(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the number of valid entries over `axis`, as a plain tensor."""
    return over(counts, x, axis, **options)


def prod(
    x: Any, axis: Axis = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return the product over `axis`. Its gradient is correct even where entries are zero."""
    return over(summary("prod"), x, axis, dtype=dtype, **options)


def max(x: Any, axis: Axis = None, *, initial: Any = None, **options: Unpack[Options]) -> Tensor:
    """Return the largest entry over `axis`, or `initial` if larger. Ties share the gradient."""
    return over(extreme("max", initial), x, axis, **options)


def min(x: Any, axis: Axis = None, *, initial: Any = None, **options: Unpack[Options]) -> Tensor:
    """Return the smallest entry over `axis`, or `initial` if smaller. Ties share the gradient."""
    return over(extreme("min", initial), x, axis, **options)


amax, amin = max, min


def ptp(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the largest entry over `axis` less the smallest."""
    largest, smallest = summary("max"), summary("min")
    return over(lambda x, groups: largest(x, groups) - smallest(x, groups), x, axis, **options)


def argmax(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the position of the first largest entry; over several axes, in C order."""
    return over(summary("argmax"), x, axis, **options)


def argmin(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the position of the first smallest entry; over several axes, in C order."""
    return over(summary("argmin"), x, axis, **options)


def all(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return whether every entry over `axis` is true."""
    return over(summary("all"), x, axis, **options)


def any(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return whether some entry over `axis` is true."""
    return over(summary("any"), x, axis, **options)


def norm(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the Euclidean norm over `axis`. Where it is 0, so is its gradient."""
    return over(summary("norm"), x, axis, **options)


def logsumexp(
    x: Any, axis: Axis = None, *, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return `log(sum(exp(x)))` over `axis`, without overflow."""
    return total("logsumexp", x, axis, dtype, options)


def median(
    x: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    weights: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return the median over `axis`."""
    return quantiles(Levels(0.5, method), weights, x, axis, **options)


def quantile(
    x: Any,
    q: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    weights: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return the `q`-th quantile over `axis`. `q`'s axes come first.

    `method` and `weights` are as in `numpy.quantile`. Equal entries share their gradient.
    """
    return quantiles(Levels(q, method), weights, x, axis, **options)


def percentile(
    x: Any,
    q: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    weights: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return `quantile(x, q / 100)`."""
    return quantiles(Levels(q, method, 100), weights, x, axis, **options)


def softmax(x: Any, axis: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return `exp(x) / sum(exp(x))` along `axis`, by default the last, without overflow."""
    return softmaxes(False, x, axis, options)


def log_softmax(x: Any, axis: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return the logarithm of `softmax`, accurately."""
    return softmaxes(True, x, axis, options)


def cumsum(
    x: Any, axis: int | None = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return the running sum along `axis`, by default of the flattened entries."""
    return cumulative("cumsum", x, axis, {"dtype": dtype, **options})


def cumprod(
    x: Any, axis: int | None = None, dtype: DTypeLike | None = None, **options: Unpack[Keywords]
) -> Tensor:
    """Return the running product along `axis`, by default of the flattened entries."""
    return cumulative("cumprod", x, axis, {"dtype": dtype, **options})


def cumulative_sum(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    include_initial: bool = False,
    dim: int | None = None,
) -> Tensor:
    """Like `cumsum`, but it never flattens, and with `include_initial` it starts from 0."""
    axis = _only_axis(x, named_axis(axis, dim))
    return write_out(_started(cumsum(x, axis, dtype), axis, 0, include_initial), out)


def cumulative_prod(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    include_initial: bool = False,
    dim: int | None = None,
) -> Tensor:
    """Like `cumprod`, but it never flattens, and with `include_initial` it starts from 1."""
    axis = _only_axis(x, named_axis(axis, dim))
    return write_out(_started(cumprod(x, axis, dtype), axis, 1, include_initial), out)


def _only_axis(x: Any, axis: int | None) -> int | None:
    if axis is None and np.ndim(x) > 1:
        raise ValueError(f"This has {np.ndim(x)} axes; say along which with axis=.")
    return axis


def _started(running: Tensor, axis: int | None, initial: int, is_included: bool) -> Tensor:
    if not is_included:
        return running
    shape = list(running.shape)
    shape[axis or 0] = 1
    return concatenate([library().full(tuple(shape), initial, running.dtype), running], axis or 0)
