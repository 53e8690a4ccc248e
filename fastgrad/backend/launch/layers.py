"""Activations and dropout, for floats of any width and strides."""

import math
from typing import Any, Literal

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library, library_of, on_device
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.memory import inverse_order, memory_order
from fastgrad.backend.layout.slicing import kernels_by_size
from fastgrad.kernels import interface

Activation = interface.Activation


def working_dtype(*arrays: Array) -> np.dtype[Any]:
    """Return the dtype in which the layers' kernels take these arrays."""
    return np.result_type(np.float32, *(array.dtype for array in arrays))


def _flattened(*arrays: Array) -> list[Array]:
    """Return the arrays as the kernels take them, and room for a result."""
    xp, dtype, shape = library_of(arrays[0]), working_dtype(*arrays), (arrays[0].size,)
    inputs = [xp.ascontiguousarray(array, dtype).reshape(shape) for array in arrays]
    return [*inputs, pool.aligned(xp, shape, dtype)]


def activate(name: Activation, x: Array, grad: Array | None = None) -> Array:
    """Return an activation, or with `grad` its gradient, in the memory order of `x`."""
    order = memory_order(x.strides, range(x.ndim))
    arrays = [array.transpose(order) for array in (x, grad) if array is not None]
    flat, *grads, out = _flattened(*arrays)
    if x.size:
        kernels_by_size(out).activate(name, flat, grads[0] if grads else None, out)
    return narrowed(out, x.dtype).reshape(arrays[0].shape).transpose(inverse_order(order))


def rectified(x: Array, grad: Array | None = None) -> Array:
    """Return relu of any operand, a tensor included, or with `grad` its gradient."""
    if isinstance(x, library().ndarray) and x.size > slicing.SMALL and x.dtype.kind == "f":
        return activate("relu", x, grad)
    return np.maximum(x, 0) if grad is None else np.where(x <= 0, 0, grad)


def saturating_gradient(name: Literal["sigmoid", "tanh"], x: Array, grad: Array) -> Array:
    """Return it from `x`. The result would not do: it rounds to 1 long before the slope is 0."""
    if x.size > slicing.SMALL or on_device(x):
        return activate(name, x, grad)
    width = np.cosh(x) if name == "tanh" else 2 * np.cosh(x / 2)
    return grad / width / width


def dropout(x: Array, key: int, p: float) -> Array:
    """Zero each entry with probability `p`, and scale up the others. `key` decides which."""
    if p == 1 or not x.size:
        return np.zeros_like(x)
    flat, out = _flattened(x)
    kernels_by_size(out).dropout(flat, key, math.floor(p * 2.0**64), 1 / (1 - p), out)
    return narrowed(out, x.dtype).reshape(x.shape)
