"""Wrapping elementwise operations as public functions, and those with options, such as `clip`."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from fastgrad.backend.device.gate import require_one_order, unlabelled
from fastgrad.ops import special
from fastgrad.ops import ufuncs as ops
from fastgrad.ops.base import Op
from fastgrad.ops.elementwise import cast
from fastgrad.ops.elementwise import where as choose
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, operand
from fastgrad.tensor.writes import write_out

__all__ = ["around", "clamp", "clip", "divmod", "logit", "nan_to_num", "round", "where"]

F = TypeVar("F", bound=Callable[..., Any])


class Unary(Protocol):
    def __call__(self, x: Any, /, out: Any = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x: Any, y: Any, /, out: Any = None) -> Tensor: ...


def unary(op: Op, meaning: str = "") -> Unary:
    """Return the public function for an operation of one operand."""

    def function(x: Any, /, out: Any = None) -> Tensor:
        return apply(op, x) if out is None else _finish(apply(op, x), out)

    return _publish(function, op, meaning)


def binary(op: Op, meaning: str) -> Binary:
    """Return the public function for an operation of two operands."""

    def function(x: Any, y: Any, /, out: Any = None) -> Tensor:
        return apply(op, x, y) if out is None else _finish(apply(op, x, y), out)

    return _publish(function, op, meaning)


def _finish(result: Tensor, out: Any) -> Tensor:
    return result if out is None else write_out(result, out, broadcast=True)


def _publish(function: F, op: Op, meaning: str) -> F:
    function.__name__ = function.__qualname__ = op.name
    function.__code__ = function.__code__.replace(co_name=op.name)  # For tracebacks.
    function.__module__ = "fastgrad"
    meaning = meaning or f"`numpy.{op.name}`"
    function.__doc__ = f"Return {meaning}, entry by entry, or write it to `out`."
    return function


def clip(
    x: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tensor:
    """Limit the entries to the bounds that are given. One exactly on a bound keeps its gradient."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise TypeError("clip got a bound twice; min and max are other names for a_min and a_max.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    require_one_order(x, low, high)
    x = operand(x if np.ndim(low) or np.ndim(high) else unlabelled(x))
    if x.dtype.kind in "iu":  # As in NumPy, a bound that the dtype cannot reach is no bound.
        limits = np.iinfo(x.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is None and high is None:
        x = apply(cast(x.dtype, "K"), x)
    if low is not None:
        x = apply(ops.clip_below, x, low)
    return _finish(x if high is None else apply(ops.clip_above, x, high), out)


clamp = clip


def round(x: Any, decimals: int = 0, out: Any = None) -> Tensor:
    """Round to that many decimals, with halves going to the even neighbour."""
    return _finish(apply(ops.rounding(decimals), operand(unlabelled(x))), out)


around = round


def divmod(x: Any, y: Any, /) -> tuple[Tensor, Tensor]:
    """Return `floor_divide(x, y)` and `remainder(x, y)`."""
    return apply(ops.floor_divide, x, y), apply(ops.remainder, x, y)


def logit(x: Any, eps: float | None = None, *, out: Any = None) -> Tensor:
    """Return `log(x / (1 - x))`, after clipping `x` to `[eps, 1 - eps]` if `eps` is given."""
    return _finish(apply(special.logit, x if eps is None else clip(x, eps, 1 - eps)), out)


def nan_to_num(
    x: Any,
    *,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    out: Any = None,
) -> Tensor:
    """Replace NaN and the infinities, by default with 0 and the largest finite values."""
    return _finish(apply(ops.nan_to_num(nan, posinf, neginf), operand(unlabelled(x))), out)


def where(condition: Any, x: Any, y: Any, /, *, out: Any = None) -> Tensor:
    """Take each entry, and pass its gradient, from `x` where `condition` holds, else from `y`."""
    require_one_order(condition, x, y)
    condition = operand(condition, nan=False)
    if condition.dtype != bool:
        condition = apply(ops.not_equal, condition, 0)
    return _finish(apply(choose, condition, x, y), out)
