"""What the normalising layers share."""

import math
import weakref
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.masks import any_along, stretched
from fastgrad.backend.memory import Shape
from fastgrad.backend.norms import Norm, standardize, standardize_gradient
from fastgrad.backend.owners import Owners, fold
from fastgrad.backend.select import select
from fastgrad.ops.base import Op, Terms


class Standardize(Op):
    """Scales the last axes to unit variance, multiplies by a weight and adds a bias.

    Each of those two is a number or has the shape `parameters`, which spans these axes. The first
    of them is cut into the norm's groups.
    """

    fresh = mixes = True

    def __init__(self, name: str, parameters: Shape, norm: Norm) -> None:
        self.name, self.parameters, self.norm = name, parameters, norm
        self._latest: tuple[Any, list[Array]] = lambda: None, []

    def as_rows(self, shape: Shape) -> Shape:
        """Return the shape in which each row is standardised on its own."""
        first, groups = -len(self.parameters), self.norm.groups
        return *shape[:first], groups, math.prod(shape[first:]) // groups

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        return standardize(self.norm, self.parameters, x, weight, bias)

    def saves(self, index: int) -> tuple[int, ...]:
        return 0, 1

    def gradient(self, index: int, grad: Array, shape: Shape, x: Array, weight: Array) -> Array:
        asked_for, sums = self._latest
        if index == 0 or asked_for() is not grad:  # One pass serves all three inputs.
            part, *sums = standardize_gradient(self.norm, self.parameters, x, weight, grad)
            self._latest = weakref.ref(grad), sums
        return sums[index - 1].copy() if index else part

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or index:
            return kept
        rows = kept.reshape(self.as_rows(shape))
        return stretched(any_along(rows, (rows.ndim - 1,)), rows.shape).reshape(shape)

    def kept_gradient(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array]:
        (x, weight), read = saved, self.reads(index, kept, shape)
        if index == 0:
            return select(read, self.gradient(0, select(kept, grad * weight), shape, x, 1)), read
        if index == 2:
            return grad, read
        part = self.forward(x, grad.dtype.type(1), 0)
        part *= grad
        return part if kept is None else select(kept, part), read

    def owners(self, index: int, owners: Owners, shape: Shape) -> Owners | None:
        if index:
            return owners
        first = owners.ndim - len(self.parameters)
        folded = fold(owners, range(first + 1, owners.ndim))
        if folded is None or folded.shape[first] == 1:
            return folded
        rows = fold(folded.reshape(self.as_rows(folded.shape)), [first + 1])
        members = shape[first] // self.norm.groups
        return None if rows is None else rows.repeat(members, -1).reshape(folded.shape)

    def kept_terms(
        self, index: int, owners: Owners, grad: Array, kept: Array, shape: Shape, *saved: Array
    ) -> Terms | None:
        own = tuple(axis for axis in range(-len(shape), 0) if shape[axis] > 1)
        if not index or (cells := fold(owners, own)) is None:
            return None
        parts = self.kept_gradient(index, grad, kept, shape, *saved)[0]
        parts = np.moveaxis(parts, own, range(-len(own), 0))
        parts = parts.reshape(*parts.shape[: parts.ndim - len(own)], 1, -1)
        return Terms(np.ones_like(parts[..., :1]), parts, cells.squeeze(own))
