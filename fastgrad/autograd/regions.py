"""Reading and overwriting part of a base, as steps in its history.

A view is known by its geometry alone: an offset, a shape and strides. A base's gradient has the
base's own strides, so the same geometry finds the view's part of it, however the view was made.
"""

from typing import Protocol

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.memory import Shape, address, is_dense, window
from fastgrad.backend.reduce import sum_to
from fastgrad.ops.base import Op, Patch, no_sample_rule


class Region(Op):
    """Where a view lies in its base. As an operation, it takes that view."""

    name = "a view"

    def __init__(self, view: Array, base: Array) -> None:
        self.offset = address(view) - address(base) if view.size and view is not base else 0
        self.shape: Shape = view.shape
        self.strides: Shape = view.strides
        self.base_strides: Shape = base.strides

    @property
    def distinct_shape(self) -> Shape:
        """The view's shape, with its broadcast axes cut to length 1."""
        return tuple(n if s else min(n, 1) for n, s in zip(self.shape, self.strides, strict=True))

    def forward(self, base: Array) -> Array:
        return window(base, self.offset, self.shape, self.strides)

    def gradient(self, index: int, grad: Array, shape: Shape) -> Patch:
        return Patch(self, grad)

    def add(self, array: Array, values: Array) -> None:
        shape = self.shape
        if 0 in self.strides and self.distinct_shape != shape:
            shape = self.distinct_shape
            values = sum_to(values, shape)
        if values.size:
            target = window(array, self.offset, shape, self.strides)
            np.add(target, values, out=target)

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        n, stride = self.shape[axis], self.strides[axis]
        axes = list(zip(shape, self.base_strides, strict=True))
        if (n, stride) in axes and is_dense(shape, self.base_strides):
            # The other axes must not move from one sample to another: each either strides over
            # all the samples, or stays within one.
            others = (
                pair
                for i, pair in enumerate(zip(self.shape, self.strides, strict=True))
                if i != axis
            )
            moves = [(m - 1) * s for m, s in others if s % (n * stride)]
            start = self.offset % (n * stride)
            low = start + sum(move for move in moves if move < 0)
            high = start + sum(move for move in moves if move > 0)
            if low >= 0 and high < stride:
                return axes.index((n, stride))
        raise no_sample_rule("a view that slices, splits or merges the samples' axis")


class Entries(Protocol):
    """Scattered entries of an array."""

    def forward(self, array: Array) -> Array:
        """Return a copy of the values there."""

    def result_shape(self, array: Array) -> Shape:
        """Return the shape of those values."""

    def write(self, array: Array, values: Array) -> None:
        """Assign values of that shape."""


class Overwrite(Op):
    """Replaces a region of a base (input 0), or some entries of that region, with input 1."""

    name = "an in-place write"
    consumes_grad = True

    def __init__(self, region: Region, entries: Entries | None) -> None:
        self.region, self.entries = region, entries

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        """Must be asked for the source's gradient first, since the base's erases it."""
        place = self.region.forward(grad)
        if index == 1:
            return place.copy() if self.entries is None else self.entries.forward(place)
        assign(place, self.entries, np.zeros_like(grad, shape=()))
        return grad


def assign(place: Array, entries: Entries | None, values: Array) -> None:
    """Write `values`, broadcast, to all of `place` or to those entries of it."""
    if entries is None:
        place[...] = values
    else:
        entries.write(place, np.broadcast_to(values, entries.result_shape(place)))
