"""Operations that copy entries into a new arrangement. Views need no operation of their own."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.backend.owners import SampleIds, reshaped, tidy
from fastgrad.ops.base import Op


class Movement(Op):
    """Masks move as values do, and back as gradients do."""

    linear = True

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        whole = (broadcast_mask(mask, x.shape) for x, mask in zip(inputs, masks, strict=True))
        return self.forward(*inputs), self.forward(*whole)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return self.gradient(index, kept, shape)


class Reshape(Movement):
    """A reshape that had to copy, which only carrying it out can tell. `result` is that copy."""

    name = "reshape"

    def __init__(self, result: Array, order: Literal["C", "F"]) -> None:
        self.result, self.shape, self.order = result, result.shape, order

    def forward(self, x: Array) -> Array:
        result, self.result = self.result, None  # The gradient must not keep it alive.
        return x.reshape(self.shape, order=self.order) if result is None else result

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad.reshape(shape, order=self.order)

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        if self.order == "C":
            return reshaped(owners, self.shape, shape)
        return reshaped(owners.T, self.shape[::-1], shape[::-1]).T


class Concatenate(Movement):
    name = "concatenate"

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *parts: Array) -> Array:
        out = np.concatenate(parts, self.axis)
        self.starts = [0, *itertools.accumulate(part.shape[self.axis] for part in parts)]
        return out

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad[(slice(None),) * self.axis + (slice(*self.starts[index : index + 2]),)]

    formula = gradient

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        return owners if owners.shape[self.axis] == 1 else tidy(self.gradient(index, owners, shape))


class Stack(Movement):
    name = "stack"

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *parts: Array) -> Array:
        return np.stack(parts, self.axis)

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad[(slice(None),) * self.axis + (index, ...)]

    formula = gradient

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        return tidy(self.gradient(index if owners.shape[self.axis] > 1 else 0, owners, shape))
