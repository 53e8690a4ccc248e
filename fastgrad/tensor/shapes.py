"""Functions that rearrange entries. Each returns a view exactly when NumPy's does."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import as_array, checked_dtype
from fastgrad.backend.device.gate import require_one_order, unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.backend.layout.memory import may_overlap, overlaps
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.elementwise import cast
from fastgrad.ops.movement import Concatenate, Reshape, Stack
from fastgrad.tensor.core import Tensor, with_layout
from fastgrad.tensor.dispatch import apply, operand, own_tensor, recorded, view
from fastgrad.tensor.layouts import movement as sparse
from fastgrad.tensor.writes import write_out

__all__ = [
    "astype",
    "broadcast_arrays",
    "broadcast_to",
    "concatenate",
    "copy",
    "diagonal",
    "expand_dims",
    "flip",
    "fliplr",
    "flipud",
    "imag",
    "matrix_transpose",
    "may_share_memory",
    "moveaxis",
    "ravel",
    "real",
    "real_if_close",
    "reshape",
    "rollaxis",
    "shares_memory",
    "squeeze",
    "stack",
    "swapaxes",
    "transpose",
]

Order: TypeAlias = Literal["C", "F", "A", "K"]
Axes: TypeAlias = int | Sequence[int]


def copy(x: Any, order: str = "K") -> Tensor:
    """Return a differentiable copy."""
    x = operand(unlabelled(x))
    return apply(cast(x.dtype, order), x)


def astype(x: Any, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
    """Return a copy in another dtype; between floats it is differentiable."""
    x, dtype = operand(unlabelled(x)), checked_dtype(dtype)
    if not copy and x.dtype == dtype and isinstance(x, Tensor):
        return x
    return apply(cast(dtype, "K"), x)


def real(val: Any) -> Tensor:
    """Return the tensor itself, as no dtype is complex."""
    return own_tensor(unlabelled(val))


def real_if_close(a: Any, tol: float = 100) -> Tensor:
    """Return the tensor itself, as no dtype is complex."""
    return real(a)


def imag(val: Any) -> Tensor:
    """Return untracked zeros with the tensor's mask and layout, as no dtype is complex."""
    x = own_tensor(unlabelled(val))
    return x._sibling(np.zeros_like(x._array))


def as_lengths(shape: Any) -> Shape:
    """Return one integer, or several, as a tuple."""
    return tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))


def reshape(x: Any, shape: Axes, order: Order = "C") -> Tensor:
    """Return the entries in another shape: a view if the strides allow one, else a copy."""
    x, lengths = own_tensor(unlabelled(x)), as_lengths(shape)
    if order == "A":
        flags = x._array.flags
        order = "F" if flags.f_contiguous and not flags.c_contiguous else "C"
    if order not in ("C", "F"):
        raise ValueError(f'order must be "C", "F" or "A", or for ravel "K", got {order!r}.')
    if x._pattern is not None:
        return sparse.reshape(x, lengths, order)
    data = x._array.reshape(lengths, order=order)
    if data.size == 0 or may_overlap(data, x._array):
        return view(x, lambda array: array.reshape(lengths, order=order))
    result = recorded(op := Reshape(data.shape, order), (x,), data)
    return result if x._valid is None else with_layout(result, op.forward(x._valid))


def ravel(x: Any, order: Order = "C") -> Tensor:
    """Return the entries along one axis: a view if they are contiguous in that order."""
    x = own_tensor(unlabelled(x))
    if order == "K":
        return ravel(_as_in_memory(x))
    flags = x._array.flags
    contiguous = (flags.c_contiguous and order != "F") or (flags.f_contiguous and order != "C")
    return reshape(x, -1, order) if contiguous else flatten(x, order)


def flatten(x: Any, order: Order = "C") -> Tensor:
    """Return a copy with one axis."""
    if order == "K":
        x, order = _as_in_memory(own_tensor(unlabelled(x))), "C"
    flat = reshape(x, -1, order)
    return flat if flat.base is None and flat._pattern is None else copy(flat)


def _as_in_memory(x: Tensor) -> Tensor:
    """Return the view with the longest strides first. As in NumPy, a broadcast axis has no say."""
    if x._pattern is not None:
        return x
    steps = [abs(stride) * (n > 1) for stride, n in zip(x._array.strides, x.shape, strict=True)]
    axes: list[int] = []
    for axis in reversed(range(x.ndim)):
        longer = [i for i, other in enumerate(axes, 1) if steps[other] > steps[axis] > 0]
        axes.insert(max(longer, default=0), axis)
    return transpose(x, axes)


def _rearranged(x: Any, function: Callable[[Array], Array]) -> Tensor:
    x = own_tensor(unlabelled(x))
    return view(x, function) if x._pattern is None else sparse.rearrange(x, function)


def transpose(x: Any, axes: Axes | None = None) -> Tensor:
    """Return the view with its axes in this order, by default reversed."""
    order = () if axes is None else (as_lengths(axes),)
    return _rearranged(x, lambda array: array.transpose(*order))


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """Return the view with two axes swapped."""
    return _rearranged(x, lambda array: array.swapaxes(axis1, axis2))


def matrix_transpose(x: Any) -> Tensor:
    """Return the view with the last two axes swapped."""
    return swapaxes(x, -1, -2)


def moveaxis(x: Any, source: Axes, destination: Axes) -> Tensor:
    """Return the view with some axes moved, and the others in their old order."""
    source, destination = np.ravel(source).tolist(), np.ravel(destination).tolist()
    return _rearranged(x, lambda array: np.moveaxis(array, source, destination))


def rollaxis(a: Any, axis: Any = None, start: int = 0, *, dim: Any = None) -> Tensor:
    """Return the view with `axis` moved to just before the axis that is now at `start`."""
    axis = named_axis(axis, dim)
    return _rearranged(a, lambda array: np.rollaxis(array, axis, start))


def squeeze(
    x: Any, axis: int | tuple[int, ...] | None = None, *, dim: int | tuple[int, ...] | None = None
) -> Tensor:
    """Return the view without these axes of length 1, by default all of them."""
    axis = named_axis(axis, dim)
    return _rearranged(x, lambda array: array.squeeze(axis))


def expand_dims(x: Any, axis: Any = None, *, dim: Any = None) -> Tensor:
    """Return the view with new axes of length 1 at these positions."""
    axis = named_axis(axis, dim)
    return _rearranged(x, lambda array: np.expand_dims(array, axis))


def flip(
    x: Any, axis: int | tuple[int, ...] | None = None, *, dim: int | tuple[int, ...] | None = None
) -> Tensor:
    """Return the view that runs backwards along these axes, by default all of them."""
    axis = named_axis(axis, dim)
    x = operand(unlabelled(x))
    axes = None if axis is None else normalize_axis_tuple(axis, x.ndim)
    return _rearranged(x, lambda array: np.flip(array, axes)) if x.ndim else copy(x)


def flipud(m: Any) -> Tensor:
    """Return the view that runs backwards along the first axis."""
    return flip(m, 0)


def fliplr(m: Any) -> Tensor:
    """Return the view that runs backwards along the second axis."""
    return flip(m, 1)


def broadcast_to(x: Any, shape: Axes) -> Tensor:
    """Return a read-only view stretched to `shape`."""
    x, lengths = own_tensor(unlabelled(x)), as_lengths(shape)
    if x._pattern is not None:
        return sparse.broadcast_to(sparse.reshape(x, x.shape), lengths)
    result = view(x, lambda array: np.broadcast_to(array, lengths))
    result._read_only = True
    return result


def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    """Return each tensor, or a read-only view of it, in the shape that they broadcast to."""
    require_one_order(*args)
    tensors = list(map(own_tensor, args))
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in tensors)


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a read-only view of a diagonal. `einsum("ii->i", x)` gives a writable one."""
    if (x := own_tensor(unlabelled(x)))._pattern is not None:
        raise takes_no_sparse("diagonal")
    result = view(x, lambda array: array.diagonal(offset, axis1, axis2))
    result._read_only = True
    return result


def _parts(tensors: Iterable[Any], function: str) -> list[Any]:
    parts = [operand(part) for part in tensors]
    if not parts:
        raise ValueError(f"{function} needs at least one tensor.")
    return parts


def concatenate(
    tensors: Iterable[Any],
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: DTypeLike | None = None,
    dim: int | None = None,
) -> Tensor:
    """Join tensors along an axis that they have, or flattened if `axis` is None."""
    axis = named_axis(axis, dim, 0)
    parts = _parts(tensors, "concatenate")
    if dtype is not None:
        if not all(np.can_cast(part.dtype, dtype, "same_kind") for part in parts):
            raise TypeError(f"Not every part is of the kind of {np.dtype(dtype)}; use astype.")
        parts = [astype(part, dtype, copy=False) for part in parts]
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    if any(part.ndim == 0 for part in parts):
        raise ValueError("0-d tensors cannot be concatenated; use stack.")
    op = Concatenate(normalize_axis_index(axis, parts[0].ndim), (part.shape for part in parts))
    return write_out(apply(op, *parts), out)


def stack(
    tensors: Iterable[Any], axis: int = 0, out: Any = None, *, dim: int | None = None
) -> Tensor:
    """Join tensors of one shape along a new axis."""
    axis = named_axis(axis, dim, 0)
    parts = _parts(tensors, "stack")
    return write_out(apply(Stack(normalize_axis_index(axis, parts[0].ndim + 1)), *parts), out)


def _both_raw(a: Any, b: Any) -> list[Any]:
    return [x._array if isinstance(x, Tensor) else as_array(unlabelled(x)) for x in (a, b)]


def may_share_memory(a: Any, b: Any) -> bool:
    """Return whether the address ranges of two tensors or arrays overlap."""
    return may_overlap(*_both_raw(a, b))


def shares_memory(a: Any, b: Any) -> bool:
    """Return whether two tensors or arrays have an entry in common."""
    return overlaps(*_both_raw(a, b))
