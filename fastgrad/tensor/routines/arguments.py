"""What the routines do to their arguments."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastgrad.backend import Array
from fastgrad.backend.device.arrays import to_host
from fastgrad.ops.base import takes_no_sparse
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor, plain_tensor
from fastgrad.tensor.shapes import astype, ravel


def strided(value: Any, function: str) -> Tensor:
    """Return `own_tensor(value)`, which may be masked but not sparse."""
    tensor = own_tensor(value)
    if tensor._pattern is not None:
        raise takes_no_sparse(function)
    return tensor


def floating(x: Tensor) -> Tensor:
    """Return `x`, with integers and booleans as float64."""
    return x if x.dtype.kind == "f" else astype(x, np.float64)


def with_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` and an axis that is not negative. None stands for `x` flattened."""
    return (ravel(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


def part(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """Return the view from `start` to `stop` along an axis that is not negative."""
    return x[(slice(None),) * axis + (slice(start, stop),)]


def along(axis: int, values: Any, ndim: int) -> Any:
    """Return a vector in a shape that broadcasts along one of `ndim` axes."""
    return values.reshape([len(values) if i == axis else 1 for i in range(ndim)])


def integers(value: Any, function: str) -> Array:
    """Return indices or counts as an int64 array. An empty list counts as integers."""
    array = plain_tensor(value, f"The index or count of {function}")._array
    if array.dtype.kind == "f" and array.size:
        raise TypeError(f"{function} needs integers, but got {array.dtype}; convert with astype.")
    return array.astype(np.int64, copy=False)


def on_host(value: Any, name: str) -> Array:
    """Return widths or shifts as a NumPy array."""
    return to_host(plain_tensor(value, name)._array)
