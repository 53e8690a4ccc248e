"""Convolutions and pools, on images of shape (B, channels, ...).

Their results have the channels innermost in memory, which is how the next such layer reads fastest.
"""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.convolve import method_for
from fastgrad.backend.launch.floats import working_dtype
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.launch.windows import Windows
from fastgrad.backend.layout.masks import any_to
from fastgrad.backend.layout.memory import compact
from fastgrad.ops.base import Op
from fastgrad.ops.multilinear import Product


def channels_last(images: Array) -> Array:
    return images.transpose(0, *range(2, images.ndim), 1)


def channels_first(images: Array) -> Array:
    return images.transpose(0, -1, *range(1, images.ndim - 1))


def _pixels_read(windows: Windows, kept: Array) -> Array:
    """Return the pixels that lie in a kept window, channel by channel."""
    return channels_first(windows.spread(channels_last(kept)) > 0)


class Convolution(Product):
    """Multiplies each window by a weight of shape (out, ..., in / groups), and adds a bias.

    The weight has its channels last, as the patches do, and the bias has shape (out, 1, ...).
    """

    fresh, bias = True, 2

    def __init__(self, windows: Windows, groups: int, weight: Shape) -> None:
        self.windows, self.groups = windows, groups
        self.method, self.name = method_for(windows, groups, weight), f"conv{len(windows.shape)}d"

    def forward(self, *inputs: Array) -> Array:
        x, weight, *bias = alike(channels_last(inputs[0]), *inputs[1:])
        if len(x):
            out = self.method.forward(x, weight, bias[0] if bias else None)
        else:
            out = library_of(x).empty((0, *self.windows.shape, len(weight)))
        return channels_first(narrowed(out, np.result_type(*(array.dtype for array in inputs))))

    def saves(self, index: int) -> tuple[int, ...]:
        return ((1,), (0,), ())[index]

    def vjp(self, index: int, grad: Array, shape: Shape, other: Any = None) -> Array:
        if index == 2:
            return grad
        if not grad.size:
            return library_of(grad).zeros(shape, grad.dtype)
        if index == 0:
            return channels_first(self.method.input_gradient(*alike(channels_last(grad), other)))
        x, grad = alike(channels_last(other), channels_last(grad))
        return self.method.weight_gradient(x, grad).reshape(shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or index == 2:
            return kept
        if index == 1:
            filters: Any = compact(kept).any((0, *range(2, kept.ndim)), keepdims=True)
            return any_to(filters.swapaxes(0, 1), shape)
        split = len(kept), self.groups, kept.shape[1] // self.groups, *kept.shape[2:]
        groups: Any = kept.reshape(split).any(2)
        return _pixels_read(self.windows, groups).repeat(shape[1] // self.groups, 1)


def alike(*arrays: Array) -> list[Array]:
    """Cast the arrays to the one dtype in which the kernels take them."""
    return [array.astype(working_dtype(*arrays), copy=False) for array in arrays]


class Pool(Op):
    """Summarises each window, channel by channel."""

    fresh = True

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else _pixels_read(self.windows, kept)


class MaxPool(Pool):
    """Reads the pixel that won each window: the first of equal ones, as in PyTorch."""

    name = "max_pool2d"

    def __init__(self, windows: Windows, winners: Array) -> None:
        super().__init__(windows)
        self.winners = winners

    @staticmethod
    def run(windows: Windows, x: Array) -> tuple["MaxPool", Array]:
        """Find the winners, and return the operation and its result."""
        out, winners = windows.max(channels_last(x))
        return MaxPool(windows, winners), channels_first(narrowed(out, x.dtype))

    def forward(self, x: Array) -> Array:
        (batch, channels), winners = x.shape[:2], channels_first(self.winners)
        pixels = x.reshape(batch, channels, math.prod(self.windows.image))
        places = winners.reshape(batch, channels, self.windows.count)
        found = np.take_along_axis(pixels, places, 2).reshape(winners.shape)
        return np.where(winners < 0, 0, found)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return channels_first(self.windows.spread(channels_last(grad), self.winners))


class AveragePool(Pool):
    """Divides each window's sum by its entry of `divisors`, of shape (..., 1) or a number."""

    name = "avg_pool2d"

    def __init__(self, windows: Windows, divisors: Array | int) -> None:
        super().__init__(windows)
        self.divisors = divisors

    def forward(self, x: Array) -> Array:
        sums = self.windows.sum(channels_last(x))
        sums /= self.divisors
        return channels_first(narrowed(sums, x.dtype))

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return channels_first(self.windows.spread(channels_last(grad) / self.divisors))
