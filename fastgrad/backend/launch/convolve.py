"""Convolutions and their gradients, on images of shape (B, ..., channels).

A weight has shape (out, ..., in / groups), so that its channels lie as those of a patch do.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of, on_device, untraced_library
from fastgrad.backend.launch.products import matmul
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.launch.windows import Windows, among_zeros
from fastgrad.backend.layout.memory import dense_strides
from fastgrad.backend.layout.slicing import kernels_by_size
from fastgrad.kernels import interface

# Patches are many times the size of their images, so they are made for a few samples at a time.
_PATCH_BYTES_ON_HOST, _PATCH_BYTES_ON_DEVICE = 1 << 22, 1 << 28
# With more filters than this, BLAS's speed repays forming the patches.
_FEW_FILTERS = 64
_LEAST_TERMS = 512  # In one partial sum of a weight's gradient.

Grid: TypeAlias = tuple[range, ...]
"""Some positions along each axis of an image."""


class Unfolding:
    """Convolves by im2col: copies the patches out, and multiplies in BLAS. Dtypes must match."""

    def __init__(self, windows: Windows, groups: int) -> None:
        self.windows, self.groups = windows, groups

    def factors(self, x: Array, grad: Array) -> tuple[Array, Array]:
        """Return `grad` and the patches as (B, ..., groups, n): the weight gradient's factors."""
        grid = (self.groups, len(x), *self.windows.shape, -1)
        patches = np.moveaxis(self._patches(x).reshape(grid), 0, -2)
        return grad.reshape(*grad.shape[:-1], self.groups, -1), patches

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        filters, count = self._filters(weight).swapaxes(1, 2), self.windows.count
        out = pool.empty(library_of(x), (self.groups, len(x) * count, filters.shape[2]), x.dtype)
        for samples, rows in self._chunks(x):
            if self.groups == 1:  # Then these rows are contiguous, and one bias serves them.
                shift = None if bias is None else bias.reshape(-1)
                matmul(self._patches(x[samples]), filters, shift, out[:, rows])
            else:
                part = matmul(self._patches(x[samples]), filters)
                out[:, rows] = part if bias is None else part + bias.reshape(self.groups, 1, -1)
        return _joined(out.reshape(self.groups, len(x), *self.windows.shape, -1))

    def input_gradient(self, grad: Array, weight: Array) -> Array:
        filters, image = self._filters(weight), (*self.windows.image, weight.shape[-1])
        out = pool.empty(library_of(grad), (self.groups, len(grad), *image), grad.dtype)
        for samples, _ in self._chunks(out.swapaxes(0, 1)):
            taps = matmul(self._rows(grad[samples]), filters)
            folded = self.windows.fold(taps.reshape(-1, self.windows.count, *weight.shape[1:]))
            out[:, samples] = folded.reshape(self.groups, -1, *image)
        return _joined(out)

    def weight_gradient(self, x: Array, grad: Array) -> Array:
        """Return the weight's gradient, for the caller to reshape to the weight's shape."""
        chunks = ((grad[samples], x[samples]) for samples, _ in self._chunks(x))
        parts = (matmul(self._rows(g).swapaxes(1, 2), self._patches(y)) for g, y in chunks)
        return functools.reduce(operator.iadd, parts)

    def image_gradients(self, x: Array, grad: Array) -> Array:
        """Return the weight's gradient for each image on its own."""
        parts = []
        for samples, _ in self._chunks(x):
            left, right = (
                factor.reshape(self.groups, -1, self.windows.count, factor.shape[2])
                for factor in (self._rows(grad[samples]), self._patches(x[samples]))
            )
            parts.append(matmul(left.swapaxes(2, 3), right).swapaxes(0, 1))
        return np.concatenate(parts)

    def _filters(self, weight: Array) -> Array:
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def _rows(self, grad: Array) -> Array:
        """Arrange a result's gradient as (groups, B * windows, the filters of a group)."""
        return grad.reshape(-1, self.groups, grad.shape[-1] // self.groups).swapaxes(0, 1)

    def _patches(self, x: Array) -> Array:
        """Return the windows as (groups, B * windows, taps * the channels of a group)."""
        grouped = np.moveaxis(x.reshape(*x.shape[:-1], self.groups, -1), -2, 0)
        patches = self.windows.patches(grouped.reshape(-1, *grouped.shape[2:]))
        return patches.reshape(self.groups, len(x) * self.windows.count, -1)

    def _chunks(self, x: Array) -> Iterator[tuple[slice, slice]]:
        """Yield some samples at a time, and their windows."""
        room = _PATCH_BYTES_ON_DEVICE if on_device(x) else _PATCH_BYTES_ON_HOST
        count, pixel = self.windows.count, x[0].nbytes // math.prod(self.windows.image)
        step = max(room // (count * self.windows.taps * pixel), 1)
        for start in range(0, len(x), step):
            yield slice(start, start + step), slice(start * count, (start + step) * count)


def _joined(grouped: Array) -> Array:
    """Arrange (groups, B, ..., the channels of a group) as (B, ..., channels)."""
    return np.moveaxis(grouped, 0, -2).reshape(*grouped.shape[1:-1], -1)


class Direct(Unfolding):
    """Convolves without copying the patches. It takes one group, or a depthwise convolution."""

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        filters = weight.reshape(len(weight), -1).T
        return _product(self._in_place(x), filters, bias).reshape(len(x), *self.windows.shape, -1)

    def weight_gradient(self, x: Array, grad: Array) -> Array:
        # Long enough for the partial sums to take no more memory than the gradient.
        length = max(_LEAST_TERMS, self.windows.taps * x.shape[-1] // self.groups)
        return reduce_all("sum", self._partial_sums(x, grad, length), (0,)).T

    def image_gradients(self, x: Array, grad: Array) -> Array:
        return self._partial_sums(x, grad, self.windows.count).swapaxes(1, 2)

    def input_gradient(self, grad: Array, weight: Array) -> Array:
        """Convolve the gradient with the reversed taps, after spacing it out by the stride."""
        slides, channels = self.windows.slides, weight.shape[-1] * self.groups
        if self.groups == 1 and any(slide.stride > 1 for slide in slides):  # Mostly zeros.
            return super().input_gradient(grad, weight)
        places = [slice(s.extent - 1, s.padded, s.stride) for s in slides]
        spaced = among_zeros(grad, tuple(s.padded + s.extent - 1 for s in slides), places)
        pixels = tuple(range(s.before, s.before + s.length) for s in slides)
        taps = tuple(range(s.extent - 1, -1, -s.dilation) for s in slides)
        filters = np.moveaxis(weight, 0, -2).reshape(-1, channels)
        out = _product(self._patches_of(spaced, pixels, taps), filters)
        return out.reshape(len(grad), *self.windows.image, channels)

    def _partial_sums(self, x: Array, grad: Array, length: int) -> Array:
        patches = self._in_place(x).transposed()
        return _product(patches, grad.reshape(-1, grad.shape[-1]), None, length)

    def _in_place(self, x: Array) -> interface.Patches:
        slides = self.windows.slides
        corners = tuple(range(0, s.windows * s.stride, s.stride) for s in slides)
        taps = tuple(range(0, s.extent, s.dilation) for s in slides)
        return self._patches_of(self.windows.padded(x), corners, taps)

    def _patches_of(self, images: Array, corners: Grid, taps: Grid) -> interface.Patches:
        xp, image, depthwise = library_of(images), images.shape[1:], self.groups > 1
        rows = xp.arange(0, images.size, math.prod(image))[:, None] + _offsets(image, corners)
        terms = _offsets(image, taps if depthwise else (*taps, range(image[-1])))
        values = xp.ascontiguousarray(images).reshape(-1)
        run = 1 if depthwise else image[-1] * (len(taps[-1]) if taps[-1].step == 1 else 1)
        return interface.Patches(values, rows.reshape(-1), terms, depthwise, (1, run))


@functools.lru_cache(maxsize=512)
def _offsets(shape: Shape, grid: Grid) -> Array:
    """Return where the points of a grid on its leading axes lie in an array of `shape`."""
    steps = map(np.multiply, grid, dense_strides(shape, 1))
    return untraced_library().asarray(functools.reduce(np.add.outer, steps).reshape(-1))


def _product(
    patches: interface.Patches, dense: Array, bias: Array | None = None, length: int = 0
) -> Array:
    xp, length = library_of(dense), length or len(dense)
    shape = (-(-len(dense) // length), len(patches.rows), dense.shape[1])
    out = pool.empty(xp, shape, dense.dtype)
    bias = None if bias is None else xp.ascontiguousarray(bias).reshape(-1)
    dense = xp.ascontiguousarray(dense)
    kernels_by_size(patches.values).convolve(patches, dense, bias, length, out)
    return out


def method_for(windows: Windows, groups: int, weight: Shape) -> Unfolding:
    """Return the faster way to convolve with a weight of this shape."""
    depthwise = groups == weight[0] and weight[-1] == 1
    few = groups == 1 and max(weight[0], weight[-1]) <= _FEW_FILTERS
    return (Direct if depthwise or few else Unfolding)(windows, groups)
