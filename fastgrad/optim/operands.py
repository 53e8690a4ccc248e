"""The arrays behind what optimizers are given, whichever library that comes from."""

import sys
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.arrays import as_array, is_torch, split_mask, to_backend, to_library, view_of
from fastgrad.backend.choice import library_of, on_device
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import bare, wrap


def target(value: Any, name: str) -> Array:
    """Return the very memory of something that is to be updated in place."""
    if isinstance(value, Tensor) and value._read_only:
        raise ValueError(f"{name} is read-only; pass a writable copy.")
    array = value._array if isinstance(value, Tensor) else view_of(value)
    if array is None:
        raise TypeError(
            f"{name} is updated in place, so it must be an array or a tensor, "
            f"not {type(value).__name__}."
        )
    return array


def count_write(value: Any) -> None:
    """Raise the version counter, if there is one, so that a stale backward pass raises."""
    if isinstance(value, Tensor):
        value._shared_storage().count_write()
    elif is_torch(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def mask_of(value: Any) -> Array | None:
    """Return the mask of a masked tensor or a `numpy.ma` array."""
    return value._valid if isinstance(value, Tensor) else split_mask(value)[1]


def gradient(value: Any, param: Any) -> Array:
    """Return a gradient's values, with zeros wherever it or its parameter is hidden."""
    grad = value._array if isinstance(value, Tensor) else as_array(split_mask(value)[0])
    for valid in (mask_of(value), mask_of(param)):
        if valid is not None and valid.shape == grad.shape:  # Update refuses any other shape.
            grad = np.where(to_library(valid, library_of(grad)), grad, 0)
    return grad


def learning_rate(value: Any) -> float | Array:
    """Return a float, or a one-element array if reading it would mean waiting for a device."""
    if isinstance(value, float):
        return float(value)
    array = bare(value, "An optimizer")
    if array.size != 1:
        raise ValueError(f"lr must be a number or have one element, but has shape {array.shape}.")
    return array if on_device(array) else float(array.item())


def like(model: Any, array: Array) -> Any:
    """Return `array` as a tensor of the same library as `model`, if that is one."""
    if isinstance(model, Tensor):
        return wrap(to_backend(array))
    return sys.modules["torch"].from_dlpack(array) if is_torch(model) else array
