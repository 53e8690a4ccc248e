"""Moving a sparse tensor's list of values to and from dense arrays or other such lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.gather import put, summed_rows, take
from fastgrad.backend.layout.masks import broadcast_mask, is_all_true
from fastgrad.backend.sparse.partition import Partition
from fastgrad.ops.base import Op, Patch
from fastgrad.ops.movement import Movement


class Lookup(Movement):
    """Gathers `x.ravel()[sources.labels]`. `unique` promises that no label repeats.

    With `spare`, the label `x.size` gives a zero, which is hidden if there is a mask.
    """

    name = "a sparse lookup"
    drops = fresh = True

    def __init__(
        self, sources: Partition, *, unique: bool, spare: bool = False, cover: Array | None = None
    ) -> None:
        self.sources, self.unique, self.spare, self.cover = sources, unique, spare, cover

    def forward(self, x: Array) -> Array:
        flat = x.reshape(-1)
        if self.spare:
            flat = np.concatenate([flat, np.zeros_like(flat, shape=1)])
        return take(flat, self.sources.labels)

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        if self.spare or not is_all_true(masks[0]):
            return super().masked(inputs, masks)
        return self.forward(*inputs), broadcast_mask(None, (self.sources.size,))

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array | Patch:
        if self.unique:
            flat = put(grad, self.sources.labels, np.zeros_like(grad, shape=self.sources.count))
        else:
            statistic = "any" if grad.dtype == bool else "sum"
            flat = LabelGroups(self.sources).reduce(statistic, grad).values
        return self.shaped(flat, shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | Patch | None:
        if kept is None:
            return self.shaped(self.sources.is_occupied, shape)
        return self.vjp(index, kept, shape)

    def shaped(self, flat: Array, shape: Shape) -> Array:
        return (flat[:-1] if self.spare else flat).reshape(shape)


class Places(NamedTuple):
    """Some places along an array's first axis, as int64. They may repeat."""

    numbers: Array

    def add(self, array: Array, values: Array) -> None:
        numbers, sums = summed_rows(self.numbers, values, len(array))
        total = array[numbers] + sums.reshape(len(numbers), *values.shape[1:])
        array[numbers] = total.astype(array.dtype, copy=False)

    def mark(self, mask: Array, kept: Array | None) -> None:
        if kept is None:
            mask[self.numbers] = True
        else:
            self.add(mask, kept)


class Pick(Lookup):
    """Gathers a few entries of a vector. Its gradient costs no more than those."""

    def vjp(self, index: int, grad: Array, shape: Shape) -> Patch:
        return Patch(Places(self.sources.labels.astype(np.int64)), grad)

    reads = Movement.reads


class Scatter(Movement):
    """Puts values at distinct flat positions among zeros. Input 1 gets those zeros' gradient."""

    name = "to_dense"
    fresh = True

    def __init__(self, positions: Array, shape: Shape) -> None:
        self.positions, self.shape = positions, shape

    def forward(self, values: Array, zeros: Array | None = None) -> Array:
        out = library_of(values).zeros(self.shape, values.dtype)
        put(values, self.positions, out.reshape(-1))
        return out

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        if index == 0:
            return take(grad.reshape(-1), self.positions)
        rest = library_of(grad).array(grad, order="C")
        rest.reshape(-1)[self.positions] = 0
        return rest


class ZerosLeftOut(Op):
    """Raises in backward if an operation read tracked zeros that `to_sparse` had left out."""

    name = "to_sparse"

    def vjp(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "to_sparse() left out tracked zeros, which would get no gradient. Choose the places "
            "that should get one with x.sparse_mask(places), or keep x dense."
        )
