"""Functions that rearrange entries. Each returns a view exactly when NumPy's does."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from fastgrad.backend.arrays import as_array, checked_dtype
from fastgrad.backend.memory import Shape, may_overlap
from fastgrad.ops.elementwise import cast
from fastgrad.ops.movement import Concatenate, Reshape, Stack
from fastgrad.tensor import core
from fastgrad.tensor.dispatch import apply, deliver, operand, plain, view

if TYPE_CHECKING:
    from fastgrad.tensor.core import Tensor

__all__ = [
    "astype",
    "broadcast_to",
    "concatenate",
    "copy",
    "diagonal",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "may_share_memory",
    "moveaxis",
    "ravel",
    "reshape",
    "shares_memory",
    "squeeze",
    "stack",
    "swapaxes",
    "transpose",
]

Order: TypeAlias = Literal["C", "F"]
Axes: TypeAlias = int | Sequence[int]


def copy(x: Any, order: str = "K") -> Tensor:
    """Return a differentiable copy."""
    x = operand(x)
    return apply(cast(x.dtype, order), x)


def astype(x: Any, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
    """Return a copy in another dtype; between floats it is differentiable."""
    x, dtype = operand(x), checked_dtype(dtype)
    if not copy and x.dtype == dtype and isinstance(x, core.Tensor):
        return x
    return apply(cast(dtype, "K"), x)


def _lengths(shape: Any) -> Shape:
    return tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))


def reshape(x: Any, shape: Axes, order: Order = "C") -> Tensor:
    """Return the entries in another shape: a view if the strides allow one, else a copy."""
    x, lengths = plain(x, "reshape"), _lengths(shape)
    if order not in ("C", "F"):
        raise ValueError(f'order must be "C" or "F", got {order!r}.')
    data = x._array.reshape(lengths, order=order)
    if data.size == 0 or may_overlap(data, x._array):
        return view(x, lambda _: data)
    return apply(Reshape(data, order), x)


def ravel(x: Any, order: Order = "C") -> Tensor:
    """Return the entries along one axis: a view if they are contiguous in that order."""
    x = plain(x, "ravel")
    flags = x._array.flags
    contiguous = flags.f_contiguous if order == "F" else flags.c_contiguous
    return reshape(x, -1, order) if contiguous else flatten(x, order)


def flatten(x: Any, order: Order = "C") -> Tensor:
    """Return a copy with one axis."""
    flat = reshape(x, -1, order)
    return flat if flat.base is None else copy(flat)


def transpose(x: Any, axes: Axes | None = None) -> Tensor:
    """Return the view with its axes in this order, by default reversed."""
    order = () if axes is None else (_lengths(axes),)
    return view(plain(x, "transpose"), lambda array: array.transpose(*order))


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """Return the view with two axes swapped."""
    return view(plain(x, "swapaxes"), lambda array: array.swapaxes(axis1, axis2))


def matrix_transpose(x: Any) -> Tensor:
    """Return the view with the last two axes swapped."""
    return swapaxes(x, -1, -2)


def moveaxis(x: Any, source: Axes, destination: Axes) -> Tensor:
    """Return the view with some axes moved, and the others in their old order."""
    return view(plain(x, "moveaxis"), lambda array: np.moveaxis(array, source, destination))


def squeeze(x: Any, axis: int | tuple[int, ...] | None = None) -> Tensor:
    """Return the view without these axes of length 1, by default all of them."""
    return view(plain(x, "squeeze"), lambda array: array.squeeze(axis))


def expand_dims(x: Any, axis: Axes) -> Tensor:
    """Return the view with new axes of length 1 at these positions."""
    return view(plain(x, "expand_dims"), lambda array: np.expand_dims(array, axis))


def flip(x: Any, axis: int | tuple[int, ...] | None = None) -> Tensor:
    """Return the view that runs backwards along these axes, by default all of them."""
    x = plain(x, "flip")
    return view(x, lambda array: np.flip(array, axis)) if x.ndim else copy(x)


def broadcast_to(x: Any, shape: Axes) -> Tensor:
    """Return a read-only view stretched to `shape`."""
    result = view(plain(x, "broadcast_to"), lambda array: np.broadcast_to(array, _lengths(shape)))
    result._read_only = True
    return result


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a read-only view of a diagonal. `einsum("ii->i", x)` gives a writable one."""
    result = view(plain(x, "diagonal"), lambda array: array.diagonal(offset, axis1, axis2))
    result._read_only = True
    return result


def _parts(tensors: Iterable[Any], function: str) -> list[Any]:
    parts = [operand(part) for part in tensors]
    if not parts:
        raise ValueError(f"{function} needs at least one tensor.")
    return parts


def concatenate(tensors: Iterable[Any], axis: int | None = 0, out: Any = None) -> Tensor:
    """Join tensors along an axis that they have, or flattened if `axis` is None."""
    parts = _parts(tensors, "concatenate")
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    if any(part.ndim == 0 for part in parts):
        raise ValueError("0-d tensors cannot be concatenated; use stack.")
    return deliver(apply(Concatenate(normalize_axis_index(axis, parts[0].ndim)), *parts), out)


def stack(tensors: Iterable[Any], axis: int = 0, out: Any = None) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _parts(tensors, "stack")
    return deliver(apply(Stack(normalize_axis_index(axis, parts[0].ndim + 1)), *parts), out)


def _both_raw(a: Any, b: Any) -> list[Any]:
    return [value._array if isinstance(value, core.Tensor) else as_array(value) for value in (a, b)]


def may_share_memory(a: Any, b: Any) -> bool:
    """Return whether the stretches of memory of two tensors or arrays meet."""
    return may_overlap(*_both_raw(a, b))


def shares_memory(a: Any, b: Any) -> bool:
    """Return whether two tensors or arrays have an entry in common."""
    return may_share_memory(a, b) and bool(np.shares_memory(*_both_raw(a, b)))
