"""The convolution of two vectors."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import portable
from fastgrad.ops.multilinear import Product


class Convolve(Product):
    """`numpy.convolve` of two vectors, of lengths `a` and `v`."""

    name = "convolve"

    def __init__(self, a: int, v: int, mode: Any) -> None:
        self.lengths, self.mode, spare = (a, v), mode, min(a, v) - 1
        # How many of the full convolution's outputs are left out, at either end.
        self.cut = {"full": (0, 0), "same": (spare // 2, spare - spare // 2)}.get(mode, spare)

    def forward(self, a: Array, v: Array) -> Array:
        return portable.convolve(a, v, self.mode)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def vjp(self, index: int, grad: Array, shape: Shape, other: Array) -> Array:
        if self.mode == "same":
            grad = np.pad(grad, self.cut)
        longer = self.mode == "valid" and shape[0] > len(other)
        return portable.convolve(grad, other[::-1], "full" if longer else "valid")

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None:
            return None
        width = self.lengths[1 - index]
        seen = np.pad(np.pad(kept, self.cut), (1, 0)).cumsum()
        return seen[width:] > seen[:-width]
