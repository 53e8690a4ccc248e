"""Advanced indexing, with NumPy's meaning on every backend.

CuPy wraps indices that are out of range, and neither library promises which of two writes to one
place wins. So a key is checked here, and reduced to a flat list of coordinates.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_host, to_library
from fastgrad.backend.device.choice import library, library_of, on_device
from fastgrad.backend.device.tracing import recording
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.gather import take
from fastgrad.backend.launch.select import ordered_like
from fastgrad.backend.layout.slicing import SMALL
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import flat_positions
from fastgrad.ops.base import Patch
from fastgrad.ops.movement import Movement


class Key:
    """An index into an array of `shape`, checked and taken apart.

    `key` holds slices, None, an Ellipsis and arrays; its integers are 0-d arrays. `basic` is what
    is left without the arrays, and they index `axes` of its result. `indices` are copies of them,
    which broadcast to `picked`; in the result, those axes start at `position`.
    """

    def __init__(self, key: tuple[Any, ...], shape: Shape, *, on_host: bool = False) -> None:
        basic: list[slice | None] = []  # Leaves whole the axes that the arrays index.
        self.axes: list[int] = []
        arrays_at, indices, lengths = [], [], []
        axis, skipped = 0, _ellipsis_length(key, shape)
        for position, part in enumerate(key):
            if part is Ellipsis:
                basic += [slice(None)] * skipped
                axis += skipped
            elif part is None or isinstance(part, slice):
                basic.append(part)
                axis += part is not None
            else:
                arrays_at.append(position)
                for index, n in _coordinates(to_host(part) if on_host else part, shape, axis):
                    self.axes.append(len(basic))
                    basic.append(slice(None) if _axes_taken(part) else None)
                    indices.append(index)
                    lengths.append(n)
                axis += _axes_taken(part)
        self.basic = (*basic, ...)

        try:
            self.picked = np.broadcast_shapes(*(index.shape for index in indices))
        except ValueError:
            shapes = ", ".join(str(index.shape) for index in indices)
            raise IndexError(f"Index arrays of shapes {shapes} do not broadcast.") from None
        # The picked axes stay where the arrays stood if those are neighbours, else they go first.
        adjacent = bool(arrays_at) and arrays_at[-1] - arrays_at[0] + 1 == len(arrays_at)
        self.position = self.axes[0] if adjacent else 0
        self.indices, self.lengths = tuple(indices), lengths
        self.unique = len(arrays_at) == 1 and key[arrays_at[0]].dtype == bool


class Selection(Key, Movement):
    """The entries that a `key` with at least one array picks. As an operation, it reads them."""

    name = "indexing"
    drops = True

    def __init__(self, key: tuple[Any, ...], shape: Shape, *, for_writing: bool = False) -> None:
        # A write must be refused before it starts, so its indices are checked on the host.
        super().__init__(key, shape, on_host=for_writing)
        indices = [np.broadcast_to(index, self.picked).reshape(-1) for index in self.indices]
        self.winners = None
        if for_writing and not self.unique:
            winners = _last_occurrences(indices, self.lengths)
            if len(winners) < len(indices[0]):
                indices = [index[winners] for index in indices]
                self.winners = to_library(winners, library())
        self.indices = tuple(to_library(index, library()) for index in indices)

    def _front(self, array: Array) -> Array:
        return _moved(array[self.basic], self.axes, range(len(self.axes)))

    def positions(self) -> Array:
        """Return where each coordinate lies, were the indexed axes flattened into one."""
        is_flat = len(self.indices) == 1
        return self.indices[0] if is_flat else flat_positions(self.indices, self.lengths)

    def _is_dense(self, target: Array) -> bool:
        """Return whether so many rows are picked that a pass over all is quicker than NumPy."""
        rest = target.shape[len(self.axes) :]
        size = len(self.indices[0]) * math.prod(rest)
        return bool(rest) and size > max(target.size // 4, SMALL)

    def result_axes(self) -> range:
        return range(self.position, self.position + len(self.picked))

    def listed(self, values: Array) -> Array:
        """Rearrange values from the result's shape to one row for each coordinate."""
        values = _moved(values, self.result_axes(), range(len(self.picked)))
        return values.reshape(math.prod(self.picked), *values.shape[len(self.picked) :])

    def result_shape(self, array: Array) -> Shape:
        rest = self._front(array).shape[len(self.axes) :]
        return rest[: self.position] + self.picked + rest[self.position :]

    def forward(self, array: Array) -> Array:
        """Read the entries; with `for_writing`, zeros stand in for writes that were overwritten."""
        front = self._front(array)
        if type(front) is np.ndarray and front.flags.c_contiguous and not recording():
            table = front.reshape(math.prod(self.lengths), *front.shape[len(self.axes) :])
            rows = take(table, self.positions())
        else:
            rows = front[self.indices]
        if self.winners is not None:
            won = rows
            rows = library_of(won).zeros((math.prod(self.picked), *won.shape[1:]), won.dtype)
            rows[self.winners] = won
        rows = rows.reshape(self.picked + rows.shape[1:])
        return _moved(rows, range(len(self.picked)), self.result_axes())

    def vjp(self, index: int, grad: Array, shape: Shape) -> Patch:
        return Patch(self, grad)

    def add(self, array: Array, values: Array) -> None:
        target, rows = self._front(array), self.listed(values)
        if self.unique:
            target[self.indices] += rows
            return
        if self._is_dense(target):
            groups = Partition(math.prod(self.lengths), self.positions())
            segments = LabelGroups(groups, None, rows.shape[1:], target.shape)
            totals = segments.reduce("any" if rows.dtype == bool else "sum", rows).values
            target += ordered_like(target, totals)
            return
        # A float16 would stop growing after 2,048 repeats, and CuPy scatters no booleans.
        narrow = target.dtype == np.float16 or (target.dtype == bool and on_device(target))
        wide = target.astype(np.float32) if narrow else target
        library_of(array).add.at(wide, self.indices, rows.astype(wide.dtype, copy=False))
        if narrow:
            target[...] = wide

    def mark(self, mask: Array, kept: Array | None) -> None:
        target = self._front(mask)
        if kept is not None:
            self.add(mask, kept)
        elif self._is_dense(target):
            rows = library_of(mask).zeros(self.lengths, bool)
            rows[self.indices] = True
            target |= rows[(..., *[None] * (target.ndim - rows.ndim))]
        else:
            target[self.indices] = True

    def write(self, array: Array, values: Array) -> None:
        """Assign `values`, which have the result's shape. With a repeated index the last wins."""
        rows = self.listed(values)
        self._front(array)[self.indices] = rows if self.winners is None else rows[self.winners]


def _moved(array: Array, axes: Sequence[int], places: Sequence[int]) -> Array:
    return array if list(axes) == list(places) else np.moveaxis(array, axes, places)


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
    places = library_of(part).array(part, np.int64)
    if on_device(part):  # Its range check raises late.
        places %= max(n, 1)
    elif recording() or (part.size and part.item(part.argmin()) < 0):
        places = np.where(places < 0, places + n, places)
    return [(places, n)]


def _last_occurrences(indices: list[Array], lengths: list[int]) -> Array:
    if not len(indices[0]):
        return indices[0]
    places: Array = np.ravel_multi_index(indices, lengths)
    return len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
