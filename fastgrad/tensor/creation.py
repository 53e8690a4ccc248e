"""Functions that make tensors."""

import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.autograd.mode import no_grad
from fastgrad.autograd.variable import Variable, new_untracked
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import (
    WEAK_TYPES,
    checked_dtype,
    is_writable,
    to_backend,
    to_host,
)
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import is_scipy_sparse, split_mask, unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.backend.layout.memory import overlaps_itself
from fastgrad.backend.sparse.pattern import Pattern
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import (
    as_tensor,
    bare_array,
    holds_tensor,
    is_recorded,
    operand,
    plain_tensor,
)
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.shapes import astype, broadcast_to, copy, moveaxis

__all__ = [
    "arange",
    "array",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "is_tensor",
    "linspace",
    "ones",
    "ones_like",
    "tensor",
    "zeros",
    "zeros_like",
]

ShapeLike = int | Sequence[int]


def tensor(
    data: Any,
    dtype: DTypeLike | None = None,
    *,
    requires_grad: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return a leaf with a copy of `data`.

    A `numpy.ma` array gives a MaskedTensor, and a SciPy sparse array a SparseTensor. Missing
    values in a pandas table become NaN.
    """
    data = unlabelled(data)
    source: Tensor = operand(data) if holds_tensor(data) else _converted(data, dtype)[0]
    source._check_convertible(implicitly=source is not data)
    with no_grad():
        values = astype(source, source.dtype if dtype is None else dtype)._array
    leaf = source._sibling(values)
    leaf._name = name
    return leaf.requires_grad_(requires_grad)


def asarray(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Return `data` as a tensor, on the same memory if it is a NumPy, CuPy or DLPack array.

    A SciPy sparse array is copied into a SparseTensor. While backward needs the values of a large
    NumPy array, that array is read-only; those of any other are copied for it.
    """
    return shared(unlabelled(data), dtype)


def shared(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Like `asarray`, for one of several operands: it does not strip a DataArray's axis names."""
    if holds_tensor(data):
        result = operand(data)
        return result if dtype is None else astype(result, dtype, copy=False)
    result, is_copy = _converted(data, dtype)
    if not is_copy:
        result._share_memory()
    return result


def _converted(data: Any, dtype: DTypeLike | None) -> tuple[Tensor, bool]:
    """Return another library's data as a tensor, and whether that is surely a copy."""
    if is_scipy_sparse(data):
        return shared(operand(data), dtype), True
    values, valid = split_mask(data, nan=dtype is None or np.dtype(dtype).kind == "f")
    array = to_backend(values, dtype if valid is None else None)  # A hidden value could warn.
    result = wrap(array.view())
    result._read_only = not is_writable(array) or overlaps_itself(array)
    if valid is not None:
        result = shared(with_layout(result, to_backend(valid)), dtype)
    return result, array is not values or array.dtype != result.dtype


def array(nested: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Return a new tensor built from nested lists of tensors and numbers, differentiably."""
    if not holds_tensor(nested := unlabelled(nested)):
        return tensor(nested, dtype)
    return copy(nested) if dtype is None else astype(nested, dtype)


def is_tensor(value: Any) -> bool:
    """Return whether `value` is one of fastgrad's tensors: plain, masked or sparse."""
    return isinstance(value, Variable)


def rebuild(
    kind: type[Tensor],
    values: NDArray[Any],
    mask: NDArray[Any] | None,
    places: tuple[Shape, NDArray[Any], str] | None,
    requires_grad: bool,
    name: str | None,
) -> Tensor:
    """Unpickle a tensor."""
    valid = None if mask is None else to_backend(mask).copy("K")
    result = new_untracked(kind, to_backend(values).copy("K"), valid)
    if places is not None:
        shape, positions, layout = places
        pattern = Pattern.from_positions(shape, to_backend(positions).copy())
        with_layout(result, valid, pattern, layout)
    result._name = name
    return result.requires_grad_(requires_grad)


def _leaf(data: Array, requires_grad: bool) -> Tensor:
    return wrap(to_backend(data)).requires_grad_(requires_grad)


def zeros(shape: ShapeLike, dtype: DTypeLike = float, *, requires_grad: bool = False) -> Tensor:
    """Return a tensor of zeros."""
    return _leaf(library().zeros(shape, checked_dtype(dtype)), requires_grad)


def ones(shape: ShapeLike, dtype: DTypeLike = float, *, requires_grad: bool = False) -> Tensor:
    """Return a tensor of ones."""
    return _leaf(library().ones(shape, checked_dtype(dtype)), requires_grad)


def empty(shape: ShapeLike, dtype: DTypeLike = float, *, requires_grad: bool = False) -> Tensor:
    """Return a tensor whose entries have not been set."""
    return _leaf(library().empty(shape, checked_dtype(dtype)), requires_grad)


def full(
    shape: ShapeLike,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    *,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor filled with `fill_value`, which gets a gradient if it is tracked."""
    result = copy(broadcast_to(shared(fill_value, dtype), shape), "C")
    return result.requires_grad_() if requires_grad else result


def zeros_like(
    x: Any,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return plain, strided zeros, by default with the dtype, shape and memory order of `x`."""
    x = as_tensor(unlabelled(x))
    dtype = x.dtype if dtype is None else checked_dtype(dtype)
    if shape is None and x._pattern is None:
        return _leaf(np.zeros_like(x._array, dtype), requires_grad)
    return zeros(x.shape if shape is None else shape, dtype, requires_grad=requires_grad)


def empty_like(
    x: Any,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `zeros_like`, with entries that must not be relied on."""
    return zeros_like(x, dtype, shape=shape, requires_grad=requires_grad)


def ones_like(
    x: Any,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `zeros_like`, with ones."""
    return full_like(x, 1, dtype, shape=shape, requires_grad=requires_grad)


def full_like(
    x: Any,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `zeros_like`, filled with `fill_value`, which gets a gradient if it is tracked."""
    result = zeros_like(x, dtype, shape=shape)
    result.fill(fill_value)
    result._storage = None  # Filling a new tensor is not a write to count.
    return result.requires_grad_() if requires_grad else result


def _bound(value: Any, function: str) -> Any:
    return to_host(bare_array(value, function))[()] if holds_tensor(value) else value


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike | None = None,
    *,
    requires_grad: bool = False,
) -> Tensor:
    """Return `numpy.arange([start,] stop[, step])` as a tensor."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (_bound(bound, "arange") for bound in bounds)
    return _leaf(np.arange(start, stop, step, dtype=dtype), requires_grad)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    requires_grad: bool = False,
    dim: int | None = None,
) -> Any:
    """Return `numpy.linspace` as a tensor. An end that is tracked gets a gradient."""
    axis = named_axis(axis, dim, 0)
    ends = [operand(end) if holds_tensor(end) else end for end in (start, stop)]
    if is_recorded(*ends):
        points, step = _evenly_spaced(ends, operator.index(num), endpoint)
        points = moveaxis(points, 0, axis)
        if dtype is not None and checked_dtype(dtype).kind in "iu":
            points = points // 1
        points = astype(points, points.dtype if dtype is None else dtype)
    else:
        start, stop = (_bound(end, "linspace") for end in ends)
        found = np.linspace(start, stop, num, endpoint, retstep=True, dtype=dtype, axis=axis)
        points, step = _leaf(found[0], requires_grad), _leaf(found[1], False)
    return (points, step) if retstep else points


def _evenly_spaced(ends: list[Any], num: int, endpoint: bool) -> tuple[Tensor, Tensor]:
    """Return the points along a new first axis, and their step, by NumPy's own arithmetic."""
    if num < 0:
        raise ValueError(f"The number of points cannot be negative, got {num}.")
    start, stop = (x if type(x) in WEAK_TYPES else plain_tensor(x, "linspace") for x in ends)
    span, steps = cast(Tensor, stop - start), num - 1 if endpoint else num
    counts = library().arange(num).reshape(num, *[1] * span.ndim)
    step = span / steps if steps > 0 else span * np.nan
    points = wrap(counts.astype(span.dtype)) * (step if steps > 0 else span) + start
    return where(wrap(counts == steps), stop, points) if steps > 0 else points, step


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike = float,
    *,
    requires_grad: bool = False,
) -> Tensor:
    """Return a matrix with ones on its `k`-th diagonal."""
    return _leaf(library().eye(N, M, k, checked_dtype(dtype)), requires_grad)
