"""Normalisation with a scale and a shift, in the memory order that the input has."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.reduce import narrowed, reduce_all
from fastgrad.backend.layout.memory import inverse_order
from fastgrad.backend.layout.slicing import kernels_by_size
from fastgrad.kernels import interface

Norm = interface.Norm

_LEAST_TERMS = 32  # In one partial sum of a parameter's gradient.


class _Layout:
    """Presents arrays of the shape of `x` as the kernels' (samples, pixels, channels).

    If the parameters vary along the innermost axis alone, that is the channels. Otherwise a sample
    is one pixel, with a channel for each of its entries.
    """

    def __init__(self, x: Array, parameters: Shape, dtype: np.dtype[Any]) -> None:
        first = x.ndim - len(parameters)
        self.xp, self.dtype = library_of(x), np.promote_types(dtype, np.float32)
        self.order, self.channels = list(range(x.ndim)), x.shape[first:]
        if math.prod(parameters[1:]) == 1 and x.strides[first] == x.itemsize:
            self.order.append(self.order.pop(first))
            self.channels = x.shape[first], *[1] * (x.ndim - first - 1)
        samples, channels = math.prod(x.shape[:first]), math.prod(self.channels)
        self.flat = samples, x.size // max(samples * channels, 1), channels
        self.stored = tuple(x.shape[axis] for axis in self.order)

    def entries(self, array: Array) -> Array:
        return self.xp.ascontiguousarray(array.transpose(self.order), self.dtype).reshape(self.flat)

    def parameter(self, value: Any) -> Array:
        out = self.xp.empty(self.channels, self.dtype)
        out[...] = value
        return out.reshape(-1)

    def restored(self, flat: Array) -> Array:
        return flat.reshape(self.stored).transpose(inverse_order(self.order))


def standardize(norm: Norm, parameters: Shape, x: Array, weight: Any, bias: Any) -> Array:
    """Normalise the last `len(parameters)` axes. Weight and bias have that shape or are numbers."""
    dtype = np.result_type(*(getattr(value, "dtype", value) for value in (x, weight, bias)))
    layout = _Layout(x, parameters, dtype)
    out = pool.empty(layout.xp, layout.flat, layout.dtype)
    if x.size:
        inputs = layout.entries(x), layout.parameter(weight), layout.parameter(bias)
        kernels_by_size(out).standardize(norm, *inputs, out)
    return layout.restored(narrowed(out, dtype))


def standardize_gradient(
    norm: Norm, parameters: Shape, x: Array, weight: Any, grad: Array
) -> tuple[Array, Array, Array]:
    """Return the gradients of x, the weight and the bias. The last two may be broadcast."""
    layout = _Layout(x, parameters, grad.dtype)
    (samples, pixels, channels), xp = layout.flat, layout.xp
    length = -(-_LEAST_TERMS // max(pixels, 1))
    out = pool.empty(xp, layout.flat, layout.dtype)
    sums = pool.empty(xp, (2, -(-samples // length), channels), layout.dtype)
    sums[...] = 0
    if x.size:
        inputs = layout.entries(x), layout.parameter(weight), layout.entries(grad)
        kernels_by_size(out).standardize_gradient(norm, *inputs, length, sums, out)
    sums = reduce_all("sum", sums, (1,)).reshape(2, 1, *layout.channels)
    return layout.restored(out), sums[0], sums[1]
