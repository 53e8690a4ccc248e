"""Operations that send entries to given places."""

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.ops.base import Op
from fastgrad.ops.indexing import Selection
from fastgrad.ops.movement import Movement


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
    """Adds each entry to one of `count` bins. `bins` has the input's shape."""

    name = "add.at"

    def __init__(self, bins: Array, count: int) -> None:
        self.places, self.count = Selection((bins,), (count,)), count

    def forward(self, x: Array) -> Array:
        sums = library().zeros(self.count, np.float64 if x.dtype.kind == "f" else np.int64)
        self.places.add(sums, x)
        return sums.astype(x.dtype, copy=False)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return self.places.forward(grad)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else self.places.forward(kept)
