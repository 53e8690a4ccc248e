"""Operations that send entries to given places."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.ops.base import Op
from fastgrad.ops.indexing import Selection
from fastgrad.ops.movement import Movement

_WIDE = {"f": np.float64, "u": np.uint64}


class Permutation(Movement):
    """Reorders each slice along `axis`: a sort, given its `order`."""

    name = "sort"

    def __init__(self, order: Array, axis: int) -> None:
        self.order, self.axis = order, axis

    def forward(self, x: Array) -> Array:
        return np.take_along_axis(x, self.order, self.axis)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        restored = library().empty(shape, grad.dtype)
        np.put_along_axis(restored, self.order, grad, self.axis)
        return restored


class BinSums(Op):
    """Adds up the input in an array of `shape`, at the places that an index `key` picks."""

    name = "add.at"

    def __init__(self, key: tuple[Any, ...], shape: Shape) -> None:
        self.places, self.shape = Selection(key, shape), shape

    def forward(self, x: Array) -> Array:
        sums = library().zeros(self.shape, _WIDE.get(x.dtype.kind, np.int64))
        self.places.add(sums, x)
        return sums.astype(x.dtype, copy=False)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return self.places.forward(grad)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else self.places.forward(kept)
