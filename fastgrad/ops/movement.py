"""Operations that copy entries into a new arrangement. Views need no operation of their own."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.ops.base import Op, Patch


class Movement(Op):
    """An operation that only moves entries, so `forward` and `vjp` can move masks as well."""

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        whole = (broadcast_mask(mask, x.shape) for x, mask in zip(inputs, masks, strict=True))
        return self.forward(*inputs), self.forward(*whole)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | Patch | None:
        return self.vjp(index, kept, shape)


class Reshape(Movement):
    """A reshape that has to copy."""

    name = "reshape"

    def __init__(self, shape: Shape, order: Literal["C", "F"]) -> None:
        self.shape, self.order = shape, order

    def forward(self, x: Array) -> Array:
        return x.reshape(self.shape, order=self.order)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad.reshape(shape, order=self.order)


class Concatenate(Movement):
    name = "concatenate"

    def __init__(self, axis: int, shapes: Iterable[Shape]) -> None:
        lengths = (sum(shape[axis : axis + 1]) for shape in shapes)  # NumPy refuses a lower rank.
        self.axis, self.starts = axis, [0, *itertools.accumulate(lengths)]

    def forward(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad[(slice(None),) * self.axis + (slice(*self.starts[index : index + 2]),)]


class Stack(Movement):
    name = "stack"

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *parts: Array) -> Array:
        return np.stack(parts, self.axis)

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad[(slice(None),) * self.axis + (index, ...)]
