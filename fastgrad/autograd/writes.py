"""An in-place write, as an operation on the base whose memory it changes."""

from typing import Any, Protocol, cast

import numpy as np

from fastgrad.autograd.regions import Region
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.select import select
from fastgrad.ops.base import Op


class Indexer(Protocol):
    """Reads and writes some entries of an array, as an advanced index does."""

    def forward(self, array: Array) -> Array:
        """Return a copy of the values there."""

    def result_shape(self, array: Array) -> Shape:
        """Return the shape of those values."""

    def write(self, array: Array, values: Array) -> None:
        """Assign values of that shape."""


class MaskedIndexer:
    """Limits `entries`, or a whole array if None, to where `mask` holds. The rest reads as 0."""

    def __init__(self, mask: Array, entries: Indexer | None) -> None:
        self.mask, self.entries = mask, entries

    def _read(self, array: Array) -> Array:
        return array if self.entries is None else self.entries.forward(array)

    def forward(self, array: Array) -> Array:
        return select(self.mask, self._read(array))

    def result_shape(self, array: Array) -> Shape:
        return self.mask.shape

    def write(self, array: Array, values: Array) -> None:
        assign(array, self.entries, np.where(self.mask, values, self._read(array)))


class Overwrite(Op):
    """Replaces a region of a base (input 0), or some entries of that region, with input 1."""

    name = "an in-place write"
    consumes_grad = drops = True

    def __init__(self, view: Array, base: Array, entries: Indexer | None) -> None:
        self.region, self.entries, self.shape = Region(view, base), entries, base.shape

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        """Must be asked for the source's gradient first, since the base's erases it."""
        place = self.region._window(grad, self.region.shape)
        if index == 1:
            return place.copy() if self.entries is None else self.entries.forward(place)
        if self.entries is None:
            place.fill(0)
        else:
            assign(place, self.entries, library_of(grad).zeros((), grad.dtype))
        return grad

    def masked_vjp(
        self, index: int, grad: Array, kept: Any, shape: Shape, *saved: Array
    ) -> tuple[Array, Array]:
        return self.vjp(index, grad, shape), self.vjp(index, kept, shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array:
        return self.vjp(index, cast(Array, kept), shape)


def assign(place: Array, entries: Indexer | None, values: Array) -> None:
    """Write `values`, broadcast, to all of `place` or to those entries of it."""
    if entries is None:
        place[...] = values
    else:
        entries.write(place, np.broadcast_to(values, entries.result_shape(place)))
