"""The places at which a sparse tensor stores entries."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device.choice import library_of, untraced_library
from fastgrad.backend.launch.gather import index_dtype, take
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.backend.layout.slicing import kernels_by_size
from fastgrad.backend.sparse.partition import Partition

MAX_SIZE = (1 << 63) - 1
"""The most places that a shape may have, so that int64 can number them."""


def checked_shape(shape: Shape) -> Shape:
    """Return `shape`, or raise ValueError if its places cannot be numbered."""
    if any(n < 0 for n in shape):
        raise ValueError(f"A shape cannot have negative lengths, but got {shape}.")
    if math.prod(max(n, 1) for n in shape) > MAX_SIZE:
        raise ValueError(
            f"The shape {shape} is too large to index: a sparse tensor may have 2**63 - 1 places. "
            "Renumber the ids along its axes without gaps."
        )
    return shape


class Pattern:
    """Distinct places within `shape`, in C order. It never changes, so tensors share it.

    It is stored as partitions of the entries by their coordinates along some axes, as CSR groups
    them by row. `by` derives any other such partition on demand, and caches it.
    """

    def __init__(self, shape: Shape, nnz: int, known: dict[Shape, Partition]) -> None:
        """`known` maps axes to `by(axes)`: for all axes together, or else for each single one."""
        self.shape, self.nnz, self._partitions = shape, nnz, known
        self._transposes: dict[Shape, tuple[Pattern, Array]] = {}
        self._stack: tuple[Pattern, Array] | None = None

    @classmethod
    def from_positions(cls, shape: Shape, positions: Array) -> Pattern:
        """Return the pattern with these rising flat positions."""
        whole = Partition(math.prod(checked_shape(shape)), positions, is_sorted=True)
        return cls(shape, whole.size, {tuple(range(len(shape))): whole})

    @classmethod
    def from_rows(cls, shape: Shape, offsets: Array, columns: Array) -> Pattern:
        """Return the pattern of a matrix, from int64 row pointers and each row's rising columns."""
        rows = Partition.from_offsets(offsets, len(columns))
        return cls(
            checked_shape(shape), rows.size, {(0,): rows, (1,): Partition(shape[1], columns)}
        )

    @classmethod
    def from_mask(cls, mask: Array) -> Pattern:
        """Return the places at which a dense mask holds."""
        xp = library_of(mask)
        if mask.ndim != 2:
            return cls.from_positions(mask.shape, np.flatnonzero(mask))
        mask, offsets = xp.ascontiguousarray(mask), xp.zeros(len(mask) + 1, np.int64)
        offsets[1:] = reduce_all("sum", mask, (1,)).cumsum()
        columns = xp.empty(int(offsets[-1]), index_dtype(mask.shape[1]))
        if columns.size:
            kernels_by_size(mask).compress(mask, offsets, columns)
        return cls.from_rows(mask.shape, offsets, columns)

    def by(self, axes: Shape) -> Partition:
        """Return the entries grouped by their flat position along `axes`, taken in that order."""
        if (found := self._partitions.get(axes)) is None:
            found = self._partitions[axes] = self._derive(axes)
        return found

    def _derive(self, axes: Shape) -> Partition:
        if not axes:
            return Partition.from_offsets(
                untraced_library().asarray([0, self.nnz], np.int64), self.nnz
            )
        lengths = [self.shape[axis] for axis in axes]
        if len(axes) == 1:
            after = math.prod(self.shape[axes[0] + 1 :])
            labels = self.positions // after % lengths[0] if self.nnz else self.positions
        else:
            labels = flat_positions([self.coordinates(axis) for axis in axes], lengths)
        return Partition(math.prod(lengths), labels, is_sorted=axes == tuple(range(len(axes))))

    def by_operand(self, shape: Shape) -> Partition:
        """Return the entries grouped by what they meet in an array of `shape` that is broadcast."""
        lead = len(self.shape) - len(shape)
        return self.by(tuple(i for i, n in enumerate(shape, lead) if n == self.shape[i]))

    def coordinates(self, axis: int) -> Array:
        """Return each entry's index along `axis`."""
        return self.by((axis,)).labels

    @property
    def positions(self) -> Array:
        """Each entry's index into the flattened dense array."""
        return self.by(tuple(range(len(self.shape)))).labels

    @cached_property
    def everything(self) -> Array:
        """The mask that holds for every entry."""
        return broadcast_mask(None, (self.nnz,))

    def find(self, positions: Array) -> Array:
        """Return the entry at each of these flat positions, or `nnz` where there is none."""
        if not self.nnz:
            return np.zeros_like(positions)
        own = self.positions
        entries = np.minimum(np.searchsorted(own, positions), self.nnz - 1)
        return np.where(own[entries] == positions, entries, self.nnz)

    def same_places(self, other: Pattern) -> bool:
        """Return whether another pattern of this shape has exactly these places."""
        return other is self or bool(np.array_equal(self.positions, other.positions))

    def union(self, other: Pattern) -> Pattern:
        """Return the places that either of two patterns of one shape has."""
        if self.same_places(other):
            return self
        joined = np.sort(np.concatenate([self.positions, other.positions]))
        return Pattern.from_positions(self.shape, joined[first_of_runs(joined)])

    def transposed(self, axes: Shape) -> tuple[Pattern, Array]:
        """Return the transposed pattern, and the `order` that makes its values `values[order]`."""
        if axes not in self._transposes:
            shape = tuple(self.shape[axis] for axis in axes)
            if axes == (1, 0) and (columns := self.by((1,))).economical() is columns:
                order = columns.entries(
                    untraced_library().arange(self.nnz, dtype=index_dtype(self.nnz))
                )
                moved = Pattern.from_rows(shape, columns.offsets, take(self.coordinates(0), order))
                self._transposes[axes] = moved, order
            else:
                self._transposes[axes] = in_order(shape, self._derive(axes).labels)
        return self._transposes[axes]

    def stretched(self, shape: Shape) -> tuple[Pattern, Array]:
        """Return the pattern broadcast to `shape`, and which entry each of its entries repeats.

        The last one over a stack of matrices is kept, as every step of a loop asks for it again.
        """
        if self._stack is not None and self._stack[0].shape == shape:
            return self._stack
        xp, lead = untraced_library(), len(shape) - len(self.shape)
        positions, copies = xp.zeros((self.nnz, 1), np.int64), 1
        for axis, n in enumerate(checked_shape(shape), -lead):
            stored = axis >= 0 and self.shape[axis] == n
            along = self.coordinates(axis)[:, None, None] if stored else xp.arange(n)
            copies *= 1 if stored else n
            positions = (along + positions[:, :, None] * n).reshape(self.nnz, copies)
        pattern, order = in_order(shape, positions.reshape(-1))
        found = pattern, (order // max(copies, 1)).astype(index_dtype(self.nnz))
        if shape[-2:] == self.shape[-2:]:
            self._stack = found
        return found


class RowPattern(Pattern):
    """All the places in some rising int64 `rows`, which are listed only if they are asked for."""

    def __init__(self, shape: Shape, rows: Array) -> None:
        self.rows, self._width = rows, math.prod(shape[1:])
        super().__init__(shape, len(rows) * self._width, {})

    def _derive(self, axes: Shape) -> Partition:
        if axes != tuple(range(len(self.shape))):
            return super()._derive(axes)
        positions = self.rows[:, None] * self._width + untraced_library().arange(self._width)
        return Partition(math.prod(self.shape), positions.reshape(-1), is_sorted=True)


def flat_positions(coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    """Return the int64 C-order positions of places that have at least one coordinate."""
    positions = coordinates[0].astype(np.int64)
    for along, n in zip(coordinates[1:], shape[1:], strict=True):
        positions = positions * n + along
    return positions


def in_order(shape: Shape, positions: Array) -> tuple[Pattern, Array]:
    """Return the pattern of distinct, unsorted flat positions, and the order that sorts them."""
    order = np.argsort(positions, kind="stable")
    return Pattern.from_positions(shape, positions[order]), order


def first_of_runs(rising: Array) -> Array:
    """Return which values of a sorted array differ from the one before."""
    first = library_of(rising).ones(len(rising), bool)
    first[1:] = rising[1:] != rising[:-1]
    return first
