"""Views, as operations on the base tensor whose memory they use.

A view is known by its geometry alone: an offset, a shape and strides. A base's gradient has the
base's own strides, up to a common factor, so the same geometry finds the view's part of it, however
the view was made.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from fastgrad.backend import Array, Shape, distance
from fastgrad.backend.launch.reduce import sum_to
from fastgrad.backend.launch.select import ordered_like, select
from fastgrad.backend.layout.masks import any_to, broadcast_mask, mask_and
from fastgrad.backend.layout.memory import resized, window
from fastgrad.ops.base import Op, Patch


class Region(Op):
    """Where a view lies in its base. As an operation, it takes that view, under `mask` if given.

    Its methods take any array whose strides are in proportion to the base's, of any dtype.
    """

    name = "a view"

    def __init__(
        self, view: Array, base: Array, mask: Array | None = None, covers: bool = False
    ) -> None:
        self.offset = distance(view, base) if view.size and view is not base else 0
        self.shape: Shape = view.shape
        self.strides: Shape = view.strides
        self.base_strides: Shape = base.strides
        self.itemsize, self.mask, self.cover = base.itemsize, mask, mask if covers else None
        is_part = view.size != base.size
        self.whole = not (is_part or self.offset) and (
            (self.shape, self.strides) == (base.shape, self.base_strides)
        )
        self.distinct_shape, self.overlapping = _repeats(self.shape, self.strides)
        # Whether no entry of the base appears twice in the view.
        self.is_one_to_one = not self.overlapping and self.distinct_shape == self.shape
        self.drops = is_part or mask is not None or not self.is_one_to_one

    def _layers(self) -> Iterator[tuple[Any, ...]]:
        """Yield keys that cut the view, less its broadcast axes, into parts with no repeats."""
        key: list[Any] = [slice(None)] * len(self.shape)
        for places in np.ndindex(*(self.shape[axis] for axis in self.overlapping)):
            for axis, place in zip(self.overlapping, places, strict=True):
                key[axis] = place
            yield (*key, ...)

    def _window(self, array: Array, shape: Shape) -> Array:
        offset, strides = self.offset, self.strides
        if array.strides != self.base_strides:
            strides, old, new = _rescaled(strides, array.shape, self.base_strides, array.strides)
            offset = offset // old * new
        if type(array) is np.ndarray and array.flags.forc:  # This is `window`, without the call.
            return np.ndarray(shape, array.dtype, array, offset, strides)
        return window(array, offset, shape, strides)

    def forward(self, base: Array) -> Array:
        return self._window(base, self.shape)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array | Patch:
        return grad if self.whole else Patch(self, grad)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | Patch | None:
        return self.vjp(index, cast(Array, mask_and(kept, self.mask)), shape)

    def masked_vjp(
        self, index: int, grad: Array, kept: Any, shape: Shape, *saved: Array
    ) -> tuple[Array | Patch, Array | Patch | None]:
        if self.mask is not None and kept is not self.mask:
            grad, kept = select(self.mask, grad), mask_and(kept, self.mask)
        return (grad, kept) if self.whole else (Patch(self, grad), Patch(self, kept))

    def add(self, array: Array, values: Array) -> None:
        if (shape := self.distinct_shape) != self.shape:
            values = (any_to if values.dtype == bool else sum_to)(values, shape)
        if not values.size:
            return
        target = self._window(array, shape)
        if not self.overlapping:
            target += ordered_like(target, values) if len(shape) > 1 else values
            return
        for key in self._layers():
            layer = target[key]
            np.add(layer, values[key], out=layer)

    def mark(self, mask: Array, kept: Array | None) -> None:
        if kept is not None or self.overlapping:
            self.add(mask, broadcast_mask(kept, self.shape))
        elif 0 not in self.shape:
            self._window(mask, self.distinct_shape).fill(True)


def gradient_strides(array: Array) -> Shape:
    """Return the least strides in proportion to these, so that a column's gradient has no gaps."""
    if array.flags.c_contiguous:
        return array.strides
    return resized(array.strides, _pitch(array.shape, array.strides), array.itemsize)


def _pitch(shape: Shape, strides: Shape) -> int:
    """Return the most bytes that divide the distance between any two entries."""
    return math.gcd(*(stride for n, stride in zip(shape, strides, strict=True) if n > 1)) or 1


@functools.lru_cache(1024)
def _rescaled(strides: Shape, shape: Shape, old: Shape, new: Shape) -> tuple[Shape, int, int]:
    """Return a view's strides once its base's go from `old` to `new`, and the two pitches."""
    pitches = _pitch(shape, old), _pitch(shape, new)
    return resized(strides, *pitches), *pitches


@functools.lru_cache(1024)
def _repeats(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """Return a view's shape with its broadcast axes cut to length 1, and `_overlapping`."""
    distinct = tuple(n if s else min(n, 1) for n, s in zip(shape, strides, strict=True))
    return distinct, () if 0 in shape else _overlapping(shape, strides)


def _overlapping(shape: Shape, strides: Shape) -> Shape:
    """Return the axes to loop over so that no entry repeats in the rest, as for sliding windows.

    The rest are the longest axes that nest: each spans less than one step of the next.
    """
    nested: list[tuple[int, int]] = []
    overlapping = []
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        if shape[axis] > 1 and strides[axis]:
            trial = sorted([*nested, (abs(strides[axis]), shape[axis])])
            reaches = itertools.accumulate((n - 1) * stride for stride, n in trial)
            if all(reach < stride for reach, (stride, _) in zip(reaches, trial[1:], strict=False)):
                nested = trial
            else:
                overlapping.append(axis)
    return tuple(overlapping)
