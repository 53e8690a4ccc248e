"""Operations between a sparse tensor's list of values, and dense arrays or other such lists."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.gather import put, take
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import (
    any_along,
    any_to,
    broadcast_mask,
    is_all_true,
    is_surely_full,
    mask_and,
)
from fastgrad.backend.owners import SampleIds, at_labels, by_label, fold
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.products import sampled_product, sparse_product
from fastgrad.backend.sparse.segments import LabelGroups
from fastgrad.ops.base import Factors, Op
from fastgrad.ops.movement import Movement
from fastgrad.ops.multilinear import Product


class Lookup(Movement):
    """Gives each entry the flattened input's value at its label.

    With `spare`, the label after the last stands for a zero, which is hidden if there is a mask.
    """

    name = "a sparse lookup"
    drops = fresh = looks_up = True

    def __init__(self, sources: Partition, *, unique: bool, spare: bool = False) -> None:
        self.sources, self.unique, self.spare = sources, unique, spare

    def forward(self, x: Array) -> Array:
        flat = x.reshape(-1)
        if self.spare:
            flat = np.concatenate([flat, np.zeros_like(flat, shape=1)])
        return take(flat, self.sources.labels)

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        if self.spare or not is_all_true(masks[0]):
            return super().masked(inputs, masks)
        return self.forward(*inputs), broadcast_mask(None, (self.sources.size,))

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        if self.unique:
            flat = put(grad, self.sources.labels, np.zeros_like(grad, shape=self.sources.count))
        else:
            flat = (
                LabelGroups(self.sources)
                .reduce("any" if grad.dtype == bool else "sum", grad)
                .values
            )
        return self._shaped(flat, shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None:
            return self._shaped(self.sources.is_occupied, shape)
        return self.gradient(index, kept, shape)

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        flat = by_label(owners, self.sources.labels, self.sources.count)
        return None if flat is None else self._shaped(flat, shape)

    def terms(
        self, index: int, owners: SampleIds, grad: Array, shape: Shape, *saved: Array
    ) -> Factors | None:
        return None if self.spare else Factors(self.sources.labels, grad[:, None, None], owners)

    def _shaped(self, flat: Array, shape: Shape) -> Array:
        return (flat[:-1] if self.spare else flat).reshape(shape)


class Scatter(Movement):
    """Puts values at distinct flat positions among zeros. Input 1, if given, stands for those."""

    name = "to_dense"
    fresh = True

    def __init__(self, positions: Array, shape: Shape) -> None:
        self.positions, self.shape = positions, shape

    def forward(self, values: Array, zeros: Array = None) -> Array:
        out = library_of(values).zeros(self.shape, values.dtype)
        put(values, self.positions, out.reshape(-1))
        return out

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        if index == 0:
            return take(grad.reshape(-1), self.positions)
        rest = library_of(grad).array(grad, order="C")
        rest.reshape(-1)[self.positions] = 0
        return rest

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        return owners if index else at_labels(owners, self.shape, self.positions)


def _matrix(x: Array, groups: Partition) -> Array:
    return x.reshape(groups.count, x.shape[-1])


def _rows_reached(groups: Partition, entries: Array | None, shape: Shape) -> Array:
    """Return, in `shape`, the rows whose groups hold one of these entries, or any entry at all."""
    whole = is_all_true(entries)
    reached = groups.is_occupied if whole else LabelGroups(groups).reduce("any", entries).values
    return broadcast_mask(reached.reshape(*shape[:-1], 1), shape)


def _entries_reached(groups: Partition, mask: Array | None) -> Array | None:
    """Return the entries whose group's row of `mask` holds anywhere."""
    if mask is None:
        return None
    return LabelGroups(groups).spread(any_along(mask, (mask.ndim - 1,)))


def _row_owners(groups: Partition, entries: SampleIds | None, shape: Shape) -> SampleIds | None:
    rows = None if entries is None else by_label(entries, groups.labels, groups.count)
    return None if rows is None else rows.reshape(*shape[:-1], 1)


def _row_terms(
    own: Partition,
    values: Array,
    others: Partition,
    dense: Array,
    owners: SampleIds,
    kept: Array,
) -> Factors:
    """Each `kept` entry adds its value times its row of `dense` to its own row of the gradient."""
    dense, by_row = _matrix(dense, others), by_label(owners, others.labels, others.count)
    if by_row is None or others.count * own.count > values.size * dense.shape[1]:
        rows = values[:, None] * take(dense, others.labels)
        rows = rows if is_surely_full(kept) else select(kept[:, None], rows)
        return Factors(own.labels, rows[:, None], owners)
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    left = np.zeros_like(values, shape=(others.count, 1, own.count))  # Smaller than the terms.
    library_of(left).add.at(left, (others.labels, 0, own.labels), values)
    return Factors(left, dense[:, None], by_row)


class SparseProduct(Product):
    """Sums each value times its row of input 1 into its row of a result of `shape`."""

    name = "a product with a sparse tensor"
    drops = fresh = looks_up = True

    def __init__(self, targets: Partition, sources: Partition, shape: Shape) -> None:
        self.targets, self.sources, self.shape = targets, sources, shape

    def forward(self, values: Array, dense: Array) -> Array:
        rows = _matrix(dense, self.sources)
        return sparse_product(values, self.targets, rows, self.sources).reshape(self.shape)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def gradient(self, index: int, grad: Array, shape: Shape, other: Array) -> Array:
        grad = _matrix(grad, self.targets)
        if index == 0:
            return sampled_product(grad, self.targets, _matrix(other, self.sources), self.sources)
        return sparse_product(other, self.sources, grad, self.targets).reshape(shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        entries = _entries_reached(self.targets, kept)
        if index == 0:
            return entries
        columns = None if kept is None else any_to(any_to(kept, shape[-1:]), shape)
        return mask_and(_rows_reached(self.sources, entries, shape), columns)

    def reached(self, entries: Array) -> Array:
        """Return the results to which one of these entries adds."""
        return _rows_reached(self.targets, entries, self.shape)

    def paired(self, index: int, other: Array | None, shape: Shape) -> Array | None:
        if index == 0:
            return _entries_reached(self.sources, other)
        return _rows_reached(self.sources, other, shape)

    def _entry_owners(self, owners: SampleIds) -> SampleIds | None:
        rows = fold(owners, [owners.ndim - 1])
        return None if rows is None else at_labels(rows, (*self.shape[:-1], 1), self.targets.labels)

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        entries = self._entry_owners(owners)
        return _row_owners(self.sources, entries, shape) if index else entries

    def terms(
        self, index: int, owners: SampleIds, grad: Array, shape: Shape, *saved: Array
    ) -> Factors | None:
        if not index or (entries := self._entry_owners(owners)) is None or not self.sources.size:
            return None
        return _row_terms(self.sources, saved[0], self.targets, grad, entries, None)


class SampledProduct(Product):
    """For each entry, the dot product of its row of input 0 and its row of input 1."""

    name = "masked_matmul"
    drops = fresh = looks_up = True

    def __init__(self, rows: Partition, columns: Partition) -> None:
        self.sides = rows, columns

    def forward(self, left: Array, right: Array) -> Array:
        rows, columns = self.sides
        return sampled_product(_matrix(left, rows), rows, _matrix(right, columns), columns)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def gradient(self, index: int, grad: Array, shape: Shape, other: Array) -> Array:
        own, others = self.sides[index], self.sides[1 - index]
        return sparse_product(grad, own, _matrix(other, others), others).reshape(shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return _rows_reached(self.sides[index], kept, shape)

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        return _row_owners(self.sides[index], owners, shape)

    def kept_terms(
        self, index: int, owners: SampleIds, grad: Array, kept: Array, shape: Shape, *saved: Array
    ) -> Factors | None:
        (other,) = self.cleaned(index, kept, saved)
        return _row_terms(self.sides[index], grad, self.sides[1 - index], other, owners, kept)


class ZerosLeftOut(Op):
    """Stands before whatever counts absent entries as zeros, when those zeros were tracked."""

    name, linear = "to_sparse", True

    def gradient(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "to_sparse() left out tracked zeros, which would get no gradient. Choose the places "
            "that should get one with x.sparse_mask(places), or keep x dense."
        )

    owners = gradient
