"""Windows that slide over images of any rank, as the tables that the kernels take.

Here images have their channels last, so that a kernel's lanes run along them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of, untraced_library
from fastgrad.backend.launch.floats import working_dtype
from fastgrad.backend.layout.slicing import kernels_by_size


class Slide(NamedTuple):
    """How a window of `taps` pixels moves along one axis, which is padded `before` and `after`."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def padded(self) -> int:
        return self.before + self.length + self.after

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def windows(self) -> int:
        return (self.padded - self.extent) // self.stride + 1

    def positions(self) -> NDArray[np.int64]:
        """Return where each tap of each window lies, counting from the first pixel."""
        starts = np.arange(self.windows) * self.stride - self.before
        return np.add.outer(starts, np.arange(self.taps) * self.dilation)


class Windows:
    """The sliding windows of a convolution or a pool, over arrays of shape (B, ..., channels)."""

    def __init__(self, slides: tuple[Slide, ...]) -> None:
        self.slides = slides
        self.image: Shape = tuple(slide.length for slide in slides)
        self.shape: Shape = tuple(slide.windows for slide in slides)
        self.count, self.taps = math.prod(self.shape), math.prod(slide.taps for slide in slides)
        if max(self.count * self.taps, math.prod(slide.padded for slide in slides)) >= 1 << 31:
            raise ValueError(f"An image of shape {self.image} is too large; work on tiles of it.")

    @cached_property
    def _pixels(self) -> Array:
        return untraced_library().asarray(_table(self.slides))

    @cached_property
    def _readers(self) -> Array:
        """For each pixel, the taps that lie on it, numbered through all the windows."""
        return untraced_library().asarray(
            _inverse(_table(self.slides).ravel(), math.prod(self.image))
        )

    @cached_property
    def _reading_windows(self) -> Array:
        return self._readers // self.taps

    @cached_property
    def _runs(self) -> tuple[Array, int]:
        """The runs of neighbouring taps in a padded image: their first pixels, and their length."""
        *slides, last = (s._replace(length=s.padded, before=0, after=0) for s in self.slides)
        length = last.taps if last.dilation == 1 else 1
        return untraced_library().asarray(
            _table((*slides, last)).reshape(-1, length)[:, :1].copy()
        ), length

    @cached_property
    def sizes(self) -> Any:
        """How many pixels each window has, with shape (..., 1), or one number for all."""
        sizes = (_table(self.slides) >= 0).sum(1, np.float32).reshape(*self.shape, 1)
        return self.taps if (sizes == self.taps).all() else untraced_library().asarray(sizes)

    def padded(self, images: Array) -> Array:
        """Return the images with their padding of zeros; themselves if there is none."""
        if not any(slide.before or slide.after for slide in self.slides):
            return images
        places = [slice(s.before, s.before + s.length) for s in self.slides]
        return among_zeros(images, tuple(slide.padded for slide in self.slides), places)

    def patches(self, images: Array) -> Array:
        """Return what each window sees, zeros included, with shape (B, windows, taps, channels)."""
        (batch, *_, channels), (starts, length) = images.shape, self._runs
        runs = _sum(self.padded(images), starts, None, length * channels)
        return runs.reshape(batch, self.count, self.taps, channels)

    def fold(self, patches: Array) -> Array:
        """Add each tap to its pixel, which is the gradient of `patches`."""
        return _shaped(_sum(patches, self._readers), self.image)

    def sum(self, images: Array) -> Array:
        """Return the sum over each window."""
        return _shaped(_sum(images, self._pixels), self.shape)

    def max(self, images: Array) -> tuple[Array, Array]:
        """Return the largest value in each window, and the number of its pixel."""
        xp, images = library_of(images), _flat(images)
        shape = (len(images), self.count, images.shape[2])
        out = pool.empty(xp, shape, images.dtype)
        winners = pool.empty(xp, shape, np.dtype("i4"))
        if out.size:
            kernels_by_size(images).window_max(images, self._pixels, winners, out)
        return _shaped(out, self.shape), _shaped(winners, self.shape)

    def spread(self, values: Array, winners: Array | None = None) -> Array:
        """Add each window's value to its pixels, or only to the one that won it."""
        return _shaped(_sum(values, self._reading_windows, winners), self.image)


windows = functools.lru_cache(maxsize=128)(Windows)


def among_zeros(images: Array, image: Shape, places: Sequence[slice]) -> Array:
    """Return larger images, which hold these at `places` and zeros elsewhere."""
    out = pool.empty(library_of(images), (len(images), *image, images.shape[-1]), images.dtype)
    out[...] = 0
    out[:, *places] = images
    return out


def _table(slides: tuple[Slide, ...]) -> NDArray[np.int32]:
    """Return the pixel under each tap of each window, or -1 in the padding."""
    table = np.zeros((1, 1), np.int32)
    for slide in slides:
        outer, inner = table[:, None, :, None], slide.positions().astype(np.int32)[:, None]
        inside = (outer >= 0) & (inner >= 0) & (inner < slide.length)
        table = np.where(inside, outer * slide.length + inner, -1)
        table = table.reshape(len(outer) * slide.windows, -1)
    return table


def _inverse(numbers: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    """Return, for each number below `count`, the places that hold it, followed by -1."""
    places = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
    counts = np.bincount(numbers[places], minlength=count)
    inverse = np.full((count, max(counts.max(), 1)), -1, np.int32)
    inverse[np.arange(inverse.shape[1]) < counts[:, None]] = places
    return inverse


def _flat(images: Array) -> Array:
    whole = library_of(images).ascontiguousarray(images, working_dtype(images))
    return whole.reshape(len(images), math.prod(images.shape[1:-1]), images.shape[-1])


def _shaped(flat: Array, shape: Shape) -> Array:
    return flat.reshape(len(flat), *shape, flat.shape[2])


def _sum(images: Array, table: Array, winners: Array | None = None, width: int = 0) -> Array:
    images = _flat(images)
    shape = (len(images), len(table), width or images.shape[2])
    out = pool.empty(library_of(images), shape, images.dtype)
    if out.size:
        winners = None if winners is None else winners.reshape(images.shape)
        kernels_by_size(out).window_sum(images, table, winners, out)
    return out
