"""Operations that copy entries into a new arrangement. Views need no operation of their own."""

import itertools
import math
from typing import Literal

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.memory import Shape
from fastgrad.ops.base import Op, no_sample_rule


class Reshape(Op):
    """A reshape that had to copy, which only carrying it out can tell. `result` is that copy."""

    name = "reshape"

    def __init__(self, result: Array, order: Literal["C", "F"]) -> None:
        self.result, self.order = result, order

    def forward(self, x: Array) -> Array:
        result, self.result = self.result, None  # The gradient must not keep it alive.
        return result

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad.reshape(shape, order=self.order)

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        for own, n in enumerate(shape):  # In either order, the axes on each side keep their size.
            if n == out_shape[axis] and math.prod(shape[:own]) == math.prod(out_shape[:axis]):
                return own
        raise no_sample_rule("a reshape that splits or merges the samples' axis")


class Concatenate(Op):
    name = "concatenate"

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *parts: Array) -> Array:
        out = np.concatenate(parts, self.axis)
        self.starts = [0, *itertools.accumulate(part.shape[self.axis] for part in parts)]
        return out

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad[(slice(None),) * self.axis + (slice(*self.starts[index : index + 2]),)]

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        if axis == self.axis:
            raise no_sample_rule("joining tensors along the samples' axis")
        return axis


class Stack(Op):
    name = "stack"

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *parts: Array) -> Array:
        return np.stack(parts, self.axis)

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad[(slice(None),) * self.axis + (index, ...)]

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        if axis == self.axis:
            raise no_sample_rule("joining tensors along the samples' axis")
        return axis - (axis > self.axis)
