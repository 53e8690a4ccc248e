"""Convolutions and pools, on images of shape (B, channels, ...).

Their results have the channels innermost in memory, which is how the next such layer reads fastest.
"""

import math

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.convolve import method_for
from fastgrad.backend.launch.layers import working_dtype
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.launch.windows import Windows
from fastgrad.backend.layout.masks import any_to
from fastgrad.backend.layout.memory import compact
from fastgrad.backend.owners import SampleIds, fold
from fastgrad.ops.base import Factors, Op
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

    fresh = True

    def __init__(self, windows: Windows, groups: int, weight: Shape) -> None:
        self.windows, self.groups = windows, groups
        self.method, self.name = method_for(windows, groups, weight), f"conv{len(windows.shape)}d"

    def forward(self, *inputs: Array) -> Array:
        x, weight, *bias = _alike(channels_last(inputs[0]), *inputs[1:])
        if len(x):
            out = self.method.forward(x, weight, bias[0] if bias else None)
        else:
            out = library_of(x).empty((0, *self.windows.shape, len(weight)))
        return channels_first(narrowed(out, np.result_type(*(array.dtype for array in inputs))))

    def saves(self, index: int) -> tuple[int, ...]:
        return ((1,), (0,), ())[index]

    def gradient(self, index: int, grad: Array, shape: Shape, other: Array = None) -> Array:
        if index == 2:
            return grad
        if not grad.size:
            return library_of(grad).zeros(shape, grad.dtype)
        if index == 0:
            return channels_first(self.method.input_gradient(*_alike(channels_last(grad), other)))
        return self.method.weight_gradient(*_alike(*map(channels_last, (other, grad)))).reshape(
            shape
        )

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or index == 2:
            return kept
        if index == 1:
            filters = compact(kept).any((0, *range(2, kept.ndim)), keepdims=True)
            return any_to(filters.swapaxes(0, 1), shape)
        groups = kept.reshape(
            len(kept), self.groups, kept.shape[1] // self.groups, *kept.shape[2:]
        ).any(2)
        return _pixels_read(self.windows, groups).repeat(shape[1] // self.groups, 1)

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        if index == 0:
            return fold(owners, range(1, owners.ndim))
        return owners if index == 2 else None

    def pointwise(self, index: int) -> bool:
        return index == 2

    def terms(
        self, index: int, owners: SampleIds, grad: Array, shape: Shape, *saved: Array
    ) -> Factors | None:
        if index != 1 or (cells := fold(owners, [1])) is None:
            return None
        (x, grad), cells = _alike(*map(channels_last, (*saved, grad))), cells[:, 0]
        m, n = shape[0] // self.groups, math.prod(shape[1:])
        if cells.size > len(cells) or m * n > self.windows.count * (m + n):
            return Factors(*self.method.factors(x, grad), cells)
        # The images' gradients are smaller than their factors, so all patches need never exist.
        formed = self.method.image_gradients(x, grad).reshape(len(x), 1, -1)
        return Factors(np.ones_like(formed[..., :1]), formed, cells.reshape(-1))


def _alike(*arrays: Array) -> list[Array]:
    return [array.astype(working_dtype(*arrays), copy=False) for array in arrays]


class Pool(Op):
    """Summarises each window, channel by channel."""

    fresh = True

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else _pixels_read(self.windows, kept)

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        return fold(owners, range(2, owners.ndim))


class MaxPool(Pool):
    """The first of equal pixels gets the whole gradient, as in PyTorch."""

    name = "max_pool2d"

    def forward(self, x: Array) -> Array:
        out, self.winners = self.windows.max(channels_last(x))
        return channels_first(narrowed(out, x.dtype))

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return channels_first(self.windows.spread(channels_last(grad), self.winners))


class Winners(MaxPool):
    """Reads the pixels that won an earlier pool, whatever they hold now. That is linear."""

    def __init__(self, pool: MaxPool) -> None:
        self.windows, self.winners = pool.windows, pool.winners

    def forward(self, x: Array) -> Array:
        (batch, channels), winners = x.shape[:2], channels_first(self.winners)
        pixels = x.reshape(batch, channels, math.prod(self.windows.image))
        places = winners.reshape(batch, channels, self.windows.count)
        return np.where(
            winners < 0, 0, np.take_along_axis(pixels, places, 2).reshape(winners.shape)
        )


class AveragePool(Pool):
    """Divides each window's sum by its entry of `divisors`, of shape (..., 1) or a number."""

    name = "avg_pool2d"
    linear = True

    def __init__(self, windows: Windows, divisors: Array) -> None:
        super().__init__(windows)
        self.divisors = divisors

    def forward(self, x: Array) -> Array:
        sums = self.windows.sum(channels_last(x))
        sums /= self.divisors
        return channels_first(narrowed(sums, x.dtype))

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return channels_first(self.windows.spread(channels_last(grad) / self.divisors))
