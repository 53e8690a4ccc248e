"""The standard's ways to make a tensor: fastgrad's own, with `device` and `copy`."""

from typing import Any

import numpy as np

from fastgrad.backend.device import gate
from fastgrad.tensor import creation, shapes
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import ShapeLike
from fastgrad.tensor.interchange import require_device, require_unmasked


def asarray(
    obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Tensor:
    """Return `obj` as a tensor, by default on the same memory. A copy is differentiable."""
    require_device(device)
    require_unmasked(x := creation.asarray(obj, dtype))
    if copy is False and x is not obj and not _lies_in(x, obj):
        raise ValueError("This conversion needs a copy; pass copy=None.")
    return shapes.copy(x) if copy else x


def _lies_in(x: Tensor, source: Any) -> bool:
    array = gate.view_of(source)
    is_alike = type(array) is type(x._array) and array is not None and array.dtype == x.dtype
    return is_alike and (not x.size or shapes.may_share_memory(x, array))


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """Return a tensor on the memory that another library's array exports."""
    # These export their values even where that loses a mask, a sign or a gradient.
    means_more = isinstance(x, Tensor | np.ndarray) or gate.is_torch(x) or hasattr(x, "mask")
    return asarray(x if means_more else gate.from_dlpack(x), device=device, copy=copy)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """Return a copy in another dtype; between floats it is differentiable."""
    require_device(device)
    return shapes.astype(x, dtype, copy=copy)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """Return the numbers from `start` up to `stop`, which is left out."""
    require_device(device)
    return creation.arange(start, stop, step, dtype)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Tensor:
    """Return `num` evenly spaced numbers."""
    require_device(device)
    return creation.linspace(start, stop, num, endpoint, dtype=dtype)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Tensor:
    """Return a matrix with ones on its `k`-th diagonal."""
    require_device(device)
    return creation.eye(n_rows, n_cols, k, dtype)


def empty(shape: ShapeLike, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Return a tensor whose entries have not been set."""
    require_device(device)
    return creation.empty(shape, dtype)


def zeros(shape: ShapeLike, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Return a tensor of zeros."""
    require_device(device)
    return creation.zeros(shape, dtype)


def ones(shape: ShapeLike, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Return a tensor of ones."""
    require_device(device)
    return creation.ones(shape, dtype)


def full(shape: ShapeLike, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Return a tensor filled with `fill_value`."""
    require_device(device)
    return creation.full(shape, fill_value, dtype)


def empty_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Like `empty`, with the shape and by default the dtype of `x`."""
    require_device(device)
    return creation.empty_like(x, dtype)


def zeros_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Like `zeros`, with the shape and by default the dtype of `x`."""
    require_device(device)
    return creation.zeros_like(x, dtype)


def ones_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Like `ones`, with the shape and by default the dtype of `x`."""
    require_device(device)
    return creation.ones_like(x, dtype)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Like `full`, with the shape and by default the dtype of `x`."""
    require_device(device)
    return creation.full_like(x, fill_value, dtype)
