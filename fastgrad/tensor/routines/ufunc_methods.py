"""The methods of NumPy's ufuncs, such as `add.at`, and `bincount`, a special case of that."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend.device.arrays import SCALAR_TYPES
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import require_one_order, unlabelled
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.axes import Axis
from fastgrad.ops.base import Op
from fastgrad.ops.indexing import Selection
from fastgrad.ops.rearranging import BinSums
from fastgrad.tensor import elementwise, reductions
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, own_tensor, plain_tensor
from fastgrad.tensor.indexing import parsed_key
from fastgrad.tensor.layouts.lookup import FEW
from fastgrad.tensor.masked import MaskedTensor, as_masked_tensor
from fastgrad.tensor.routines.arguments import integers, strided
from fastgrad.tensor.shapes import astype, broadcast_to, moveaxis
from fastgrad.tensor.writes import write_out

__all__ = ["bincount"]

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "logaddexp": reductions.logsumexp,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
}
_ACCUMULATIONS = {"add": reductions.cumsum, "multiply": reductions.cumprod}


class Ufunc(elementwise.Binary, Protocol):
    """A binary ufunc. Each has `outer`; only some, such as `add`, have the other methods."""

    outer: Callable[..., Tensor]
    reduce: Callable[..., Tensor]
    accumulate: Callable[..., Tensor]
    at: Callable[[Any, Any, Any], None]


def ufunc(op: Op, meaning: str = "") -> Ufunc:
    """Return the public function for an operation of two operands, with its methods."""
    function = cast(Ufunc, elementwise.binary(op, meaning))
    function.outer = _method(_outer, function)
    if op.name in _REDUCTIONS:
        function.reduce = _method(_reduce, _REDUCTIONS[op.name])
    if op.name in _ACCUMULATIONS:
        function.accumulate = _method(_accumulate, _ACCUMULATIONS[op.name])
    elif op.name in ("logaddexp", "logaddexp2", "maximum", "minimum"):
        function.accumulate = _method(_accumulate, functools.partial(_running, function))
    if op.name in ("add", "subtract"):
        function.at = _method(_at, function)
    return function


def _method(method: Callable[..., Any], function: Callable[..., Tensor]) -> Callable[..., Any]:
    bound = functools.partial(method, function)
    bound.__doc__ = method.__doc__
    return bound


def _outer(function: Ufunc, a: Any, b: Any, /, *, out: Any = None) -> Tensor:
    """Apply the function to each entry of `a` with each of `b`."""
    a, b = own_tensor(a), own_tensor(b)
    return function(a.reshape(a.shape + (1,) * b.ndim), b, out)


def _reduce(
    reduction: Callable[..., Tensor],
    array: Any,
    /,
    axis: Axis = 0,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = None,
) -> Tensor:
    """Combine the entries along `axis` with the function."""
    axis = None if axis == 0 and not np.ndim(array) else axis
    return reduction(array, axis, dtype=dtype, out=out, keepdims=keepdims, where=where)


def _accumulate(
    accumulation: Callable[..., Tensor],
    array: Any,
    /,
    axis: int = 0,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Tensor:
    """Return the function's running result along `axis`."""
    return accumulation(array, operator.index(axis), dtype=dtype, out=out)


def _running(function: Ufunc, array: Any, axis: int, dtype: DTypeLike | None, out: Any) -> Tensor:
    """Accumulate a function that has no kernel for it. Like `cumsum`, this skips hidden entries."""
    name = getattr(function, "__name__", "")
    x = moveaxis(strided(unlabelled(array), f"{name}.accumulate"), axis, 0)
    dtype = np.dtype(dtype or getattr(np, name).resolve_dtypes((x.dtype, x.dtype, None))[-1])
    x, valid = astype(x, np.float32 if dtype == np.float16 else dtype), x._valid
    if valid is not None:
        x = cast(MaskedTensor, x).filled(_identity(name, x.dtype))
    result = astype(moveaxis(_scan(function, x), 0, axis), dtype)
    return write_out(
        result if valid is None else as_masked_tensor(result, np.moveaxis(valid, 0, axis)), out
    )


def _identity(name: str, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "b":
        return name == "minimum"
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(ends[name == "minimum"])


def _scan(function: Ufunc, x: Tensor) -> Tensor:
    """Accumulate along the first axis by pairs, in about two applications for each entry."""
    if len(x) < 2:
        return x
    result, odd = x.copy(), _scan(function, function(x[:-1:2], x[1::2]))
    result[1::2], result[2::2] = odd, function(odd[: (len(x) - 1) // 2], x[2::2])
    return result


def _at(function: Ufunc, a: Any, indices: Any, b: Any, /) -> None:
    """Apply the function in place to `a[indices]` and `b`, once for each time an index occurs."""
    name = f"{getattr(function, '__name__', '')}.at"
    target = strided(a, name)
    b = np.result_type(target.dtype, b).type(b) if type(b) in SCALAR_TYPES else b
    values = plain_tensor(b, name)
    values = astype(values, np.promote_types(values.dtype, target.dtype), copy=False)
    key, is_basic = parsed_key(indices)
    key = parsed_key((True, *key))[0] if is_basic else key
    op = BinSums(key, target.shape)
    shape = op.places.result_shape(target._array)
    values = broadcast_to(values, shape[1:])[None] if is_basic else broadcast_to(values, shape)
    # A write by index would make a device wait, and a replay depend on which indices repeat.
    can_pick = target is a and target._valid is None and library() is np
    if can_pick and target.size > FEW * (values.size + FEW * slicing.SMALL):
        picked = target[key]
        target[key] = write_out(function(picked, _with_repeats(op.places, values)), picked)
    else:
        write_out(function(target, apply(op, values)), a)


def _with_repeats(places: Selection, values: Tensor) -> Tensor:
    """Return, for each of `values`, the sum of all those that go to its place."""
    distinct, bins = np.unique(places.positions(), return_inverse=True)
    axes, shape = places.result_axes(), values.shape
    key = (*[slice(None)] * axes.start, bins.reshape(places.picked))
    op = BinSums(key, (*shape[: axes.start], len(distinct), *shape[axes.stop :]))
    return apply(op.places, apply(op, values))


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """Return how often each integer from 0 up occurs in `x`, or the sum of its `weights`."""
    require_one_order(x, weights)
    bins = integers(x, "bincount")
    if bins.ndim != 1:
        raise ValueError(f"bincount needs a vector, but got shape {bins.shape}; ravel it.")
    if minlength < 0 or (bins.size and bins.min() < 0):
        raise ValueError("bincount takes no negative entries, and no negative minlength.")
    count = max(int(bins.max()) + 1 if bins.size else 0, operator.index(minlength))
    if weights is None:
        return apply(BinSums((bins,), (count,)), broadcast_to(1, bins.shape))
    weights = plain_tensor(weights, "bincount")
    if weights.shape != bins.shape:
        raise ValueError(f"weights must have shape {bins.shape}, but has shape {weights.shape}.")
    return apply(BinSums((bins,), (count,)), astype(weights, np.float64, copy=False))
