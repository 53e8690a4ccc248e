"""Reductions, and functions along an axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend import Statistic
from fastgrad.backend.axes import Axis, degrees_of_freedom, reduced_axes
from fastgrad.backend.choice import library
from fastgrad.backend.reduce import reduce_all
from fastgrad.ops import reductions as ops
from fastgrad.ops.base import Op
from fastgrad.tensor import core
from fastgrad.tensor.dispatch import apply, deliver, operand, wrap
from fastgrad.tensor.shapes import astype, ravel, stack

if TYPE_CHECKING:
    from fastgrad.tensor.core import Tensor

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
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "median",
    "min",
    "norm",
    "prod",
    "quantile",
    "softmax",
    "std",
    "sum",
    "var",
]


class Options(TypedDict, total=False):
    """The keywords that every reduction takes. `dim` and `keepdim` are other spellings."""

    keepdims: bool
    dtype: DTypeLike | None
    out: Any
    dim: Axis
    keepdim: bool


def _reduce(
    compute: Callable[[Any, tuple[int, ...], bool], Tensor],
    x: Any,
    axis: Axis,
    *,
    dtype: DTypeLike | None = None,
    out: Any = None,
    **spellings: Any,
) -> Tensor:
    x = operand(x) if dtype is None else astype(x, dtype, copy=False)
    result = compute(x, *reduced_axes(x.ndim, axis, **spellings))
    return deliver(result if dtype is None else astype(result, dtype, copy=False), out)


def _by(make_op: Callable[..., Op], *first: Any) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: apply(make_op(*first, axes, keepdims), x)


def _moment(name: Statistic, ddof: float = 0) -> Callable[..., Tensor]:
    def compute(x: Any, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        tensor = x if isinstance(x, core.Tensor) else wrap(x)
        return tensor._moment(name, axes, keepdims, ddof)

    return compute


def sum(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the sum over `axis`, by default over all axes."""
    return _reduce(_moment("sum"), x, axis, **options)


def mean(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the mean over `axis`."""
    return _reduce(_moment("mean"), x, axis, **options)


def var(
    x: Any,
    axis: Axis = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return the variance over `axis`, dividing by the count less `ddof` (or `correction`)."""
    return _reduce(_moment("var", degrees_of_freedom(ddof, correction)), x, axis, **options)


def std(
    x: Any,
    axis: Axis = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return the square root of `var`. Where it is 0, so is its gradient."""
    return _reduce(_moment("std", degrees_of_freedom(ddof, correction)), x, axis, **options)


def count(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the number of valid entries over `axis`, as a plain tensor."""

    def compute(x: Any, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        if (mask := getattr(x, "_valid", None)) is None:
            mask = np.broadcast_to(library().ones((), bool), x.shape)
        return wrap(library().asarray(reduce_all("sum", mask, axes, keepdims)))

    return _reduce(compute, x, axis, **options)


def prod(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the product over `axis`. Its gradient is right with zeros."""
    return _reduce(_by(ops.Prod), x, axis, **options)


def max(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the largest entry over `axis`. Ties share the gradient equally."""
    return _reduce(_by(ops.Extreme, "max"), x, axis, **options)


def min(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the smallest entry over `axis`. Ties share the gradient equally."""
    return _reduce(_by(ops.Extreme, "min"), x, axis, **options)


amax, amin = max, min


def argmax(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the position of the first largest entry; over several axes, in C order."""
    return _reduce(_by(ops.Position, "argmax"), x, axis, **options)


def argmin(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the position of the first smallest entry; over several axes, in C order."""
    return _reduce(_by(ops.Position, "argmin"), x, axis, **options)


def all(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return whether every entry over `axis` is true."""
    return _reduce(_by(ops.Method, "all"), x, axis, **options)


def any(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return whether some entry over `axis` is true."""
    return _reduce(_by(ops.Method, "any"), x, axis, **options)


def norm(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the Euclidean norm over `axis`. Where it is 0, so is its gradient."""
    return _reduce(_by(ops.Norm), x, axis, **options)


def logsumexp(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return `log(sum(exp(x)))` over `axis`, without overflow."""
    return _reduce(_by(ops.LogSumExp), x, axis, **options)


def median(x: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the median over `axis`."""
    return _reduce(_by(ops.Quantile, None), x, axis, **options)


def quantile(x: Any, q: Any, axis: Axis = None, **options: Unpack[Options]) -> Tensor:
    """Return the `q`-th quantile over `axis`, interpolated linearly. `q`'s axes come first."""
    if getattr(q, "requires_grad", False):
        raise TypeError("quantile has no gradient with respect to q; pass q.detach().")
    levels = np.asarray(q, float)
    if type(q) not in (int, float):  # As in NumPy, an array takes part in promotion.
        x = astype(x, np.result_type(operand(x).dtype, np.asarray(q).dtype), copy=False)

    def compute(x: Any, axes: tuple[int, ...], keepdims: bool, q: Any = levels) -> Tensor:
        if q.ndim:
            return stack([compute(x, axes, keepdims, one) for one in q])
        if not 0 <= q <= 1:
            raise ValueError(f"Quantiles must be in the range [0, 1], got {q}.")
        return apply(ops.Quantile(float(q), axes, keepdims), x)

    return _reduce(compute, x, axis, **options)


def _along(make_op: Callable[[int], Op], x: Any, axis: Axis, options: Options) -> Tensor:
    def compute(x: Any, axes: tuple[int, ...], _: bool) -> Tensor:
        if len(axes) != 1:
            raise ValueError(f"This function runs along one axis, but got {axes}; reshape first.")
        return apply(make_op(axes[0]), x)

    return _reduce(compute, x, axis, **options)


def softmax(x: Any, axis: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return `exp(x) / sum(exp(x))` along `axis`, by default the last, without overflow."""
    return _along(ops.Softmax, x, -1 if _names_no_axis(axis, options) else axis, options)


def log_softmax(x: Any, axis: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return the logarithm of `softmax`, accurately."""
    return _along(ops.LogSoftmax, x, -1 if _names_no_axis(axis, options) else axis, options)


def cumsum(x: Any, axis: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return the running sum along `axis`, by default of the flattened entries."""
    return _along(ops.Cumsum, ravel(x) if _names_no_axis(axis, options) else x, axis, options)


def cumprod(x: Any, axis: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return the running product along `axis`, by default of the flattened entries."""
    return _along(ops.Cumprod, ravel(x) if _names_no_axis(axis, options) else x, axis, options)


def _names_no_axis(axis: int | None, options: Options) -> bool:
    return axis is None and options.get("dim") is None
