"""Advanced indexing, with NumPy's meaning on every backend.

CuPy wraps indices that are out of range, and neither library promises which of two writes to one
place wins. So a key is checked here, and reduced to a flat list of coordinates.
"""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, checks
from fastgrad.backend.arrays import to_host, to_library
from fastgrad.backend.choice import library, library_of, on_device
from fastgrad.backend.memory import Shape
from fastgrad.ops.base import Op, Patch


class Selection(Op):
    """The entries that `key` picks from an array of `shape`. As an operation, it reads them.

    `key` holds slices, None, an Ellipsis and at least one array; its integers are 0-d arrays.
    The coordinates are copies, so later changes to the key's arrays do not matter.
    """

    name = "indexing"

    def __init__(self, key: tuple[Any, ...], shape: Shape, *, for_writing: bool = False) -> None:
        basic: list[slice | None] = []  # Leaves whole the axes that the arrays index.
        self._axes: list[int] = []
        slots, indices, lengths = [], [], []
        axis, skipped = 0, _ellipsis_length(key, shape)
        for slot, part in enumerate(key):
            if part is Ellipsis:
                basic += [slice(None)] * skipped
                axis += skipped
            elif part is None or isinstance(part, slice):
                basic.append(part)
                axis += part is not None
            else:
                slots.append(slot)
                # A write must be refused before it starts, so it cannot wait for a late verdict.
                for index, n in _coordinates(to_host(part) if for_writing else part, shape, axis):
                    self._axes.append(len(basic))
                    basic.append(slice(None) if _axes_taken(part) else None)
                    indices.append(index)
                    lengths.append(n)
                axis += _axes_taken(part)
        self._basic = (*basic, ...)

        try:
            self._picked = np.broadcast_shapes(*(index.shape for index in indices))
        except ValueError:
            shapes = ", ".join(str(index.shape) for index in indices)
            raise IndexError(f"Index arrays of shapes {shapes} do not broadcast.") from None
        # The picked axes stay where the arrays stood if those are neighbours, else they go first.
        adjacent = slots[-1] - slots[0] + 1 == len(slots)
        self._position = self._axes[0] if adjacent else 0
        indices = [np.broadcast_to(index, self._picked).reshape(-1) for index in indices]
        self._unique = len(slots) == 1 and key[slots[0]].dtype == bool
        self._winners = None
        if for_writing and not self._unique:
            winners = _last_occurrences(indices, lengths)
            if len(winners) < len(indices[0]):
                indices = [index[winners] for index in indices]
                self._winners = to_library(winners, library())
        self._indices = tuple(to_library(index, library()) for index in indices)

    def _front(self, array: Array) -> Array:
        return np.moveaxis(array[self._basic], self._axes, range(len(self._axes)))

    def _result_axes(self) -> range:
        return range(self._position, self._position + len(self._picked))

    def _listed(self, values: Array) -> Array:
        """Rearrange values from the result's shape to one row for each coordinate."""
        values = np.moveaxis(values, self._result_axes(), range(len(self._picked)))
        return values.reshape(math.prod(self._picked), *values.shape[len(self._picked) :])

    def result_shape(self, array: Array) -> Shape:
        rest: Shape = self._front(array).shape[len(self._axes) :]
        return rest[: self._position] + self._picked + rest[self._position :]

    def forward(self, array: Array) -> Array:
        """Read the entries; with `for_writing`, zeros stand in for writes that were overwritten."""
        rows = self._front(array)[self._indices]
        if self._winners is not None:
            won = rows
            rows = library_of(won).zeros((math.prod(self._picked), *won.shape[1:]), won.dtype)
            rows[self._winners] = won
        rows = rows.reshape(self._picked + rows.shape[1:])
        return np.moveaxis(rows, range(len(self._picked)), self._result_axes())

    def gradient(self, index: int, grad: Array, shape: Shape) -> Patch:
        return Patch(self, grad)

    def add(self, array: Array, values: Array) -> None:
        target, rows = self._front(array), self._listed(values)
        if self._unique:
            target[self._indices] += rows
            return
        # A float16 would stop growing after 2,048 repeats.
        wide = target.astype(np.promote_types(target.dtype, np.float32), copy=False)
        library_of(array).add.at(wide, self._indices, rows.astype(wide.dtype, copy=False))
        if wide.dtype != target.dtype:
            target[...] = wide

    def write(self, array: Array, values: Array) -> None:
        """Assign `values`, which have the result's shape. With a repeated index the last wins."""
        rows = self._listed(values)
        self._front(array)[self._indices] = rows if self._winners is None else rows[self._winners]


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return int(part.ndim) if not isinstance(part, slice) and part.dtype == bool else 1


def _ellipsis_length(key: tuple[Any, ...], shape: Shape) -> int:
    taken = sum(map(_axes_taken, key))
    if sum(part is Ellipsis for part in key) > 1:
        raise IndexError("An index can have only one ellipsis.")
    if taken > len(shape):
        raise IndexError(f"too many indices: {taken} were given for a tensor of shape {shape}.")
    return len(shape) - taken


def _coordinates(part: Array, shape: Shape, axis: int) -> list[tuple[Array, int]]:
    """Return the positions that an index array names on each of its axes, with that length."""
    if part.dtype == bool:
        covered = shape[axis : axis + part.ndim]
        if part.shape != covered:
            raise IndexError(
                f"A boolean index of shape {part.shape} does not match axes {covered}."
            )
        # A lone True or False indexes a new axis of length 1.
        return list(zip(part.reshape(covered or 1).nonzero(), covered or (1,), strict=True))
    if part.dtype.kind not in "iu":
        raise IndexError(f"An index array must hold integers or booleans, not {part.dtype}.")
    n = shape[axis]
    if on_device(part) and n == 0:
        part = to_host(part)  # There is nothing that a bad index could be made to read instead.
    checks.in_range(part, -n, n, f"axis {axis} with size {n}")
    return [(library_of(part).asarray(part.astype(np.int64) % max(n, 1)), n)]


def _last_occurrences(indices: list[Array], lengths: list[int]) -> Array:
    if not len(indices[0]):
        return indices[0]
    places: Array = np.ravel_multi_index(indices, lengths)
    return len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
