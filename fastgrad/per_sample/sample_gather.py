"""Regrouping the entries of an array by sample."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.scattered import ScatteredGroups
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.launch.select import select
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds, unread, varying_axes


@functools.lru_cache(maxsize=8)
def _in_blocks(batch: int, length: int, dtype: np.dtype[Any]) -> bytes:
    """Return the ids of samples that come in order, each in a block of this length."""
    return np.arange(batch, dtype=dtype).repeat(length).tobytes()


class SampleGather:
    """Groups the positions of an array's leading axes, of shape `grid`, by their sample `ids`.

    `max_count` is the largest number of positions that any of the `batch` samples has.
    """

    def __init__(self, ids: SampleIds, grid: Shape, batch: int) -> None:
        self.ids, self.grid, self.batch = ids, grid, batch
        axes, self._axis = varying_axes(ids), None
        if len(axes) == 1 and ids.tobytes() == _in_blocks(batch, ids.size // batch, ids.dtype):
            self._axis, self.max_count = axes[0], math.prod(grid) // batch  # Slicing will do.
            return
        flat = np.broadcast_to(ids, grid).reshape(-1)
        self._counts = np.bincount(flat - NO_SAMPLE, minlength=batch + 1)[1:]
        self._order = np.argsort(flat, kind="stable")[len(flat) - self._counts.sum() :]
        self._starts = self._counts.cumsum() - self._counts
        self.max_count = int(self._counts.max(initial=0))

    @property
    def is_even(self) -> bool:
        """Whether the samples lie in order along one axis, each with `max_count` positions."""
        return self._axis is not None

    @property
    def counts(self) -> NDArray[np.int64]:
        """How many positions each sample has."""
        return np.full(self.batch, self.max_count) if self.is_even else self._counts

    def only(self, samples: NDArray[np.int64]) -> "SampleGather":
        """Return the grouping of a smaller batch, which has these samples in this order."""
        numbers = unread((self.batch + 1,))  # The last is NO_SAMPLE's.
        numbers[samples] = np.arange(len(samples))
        return SampleGather(np.asarray(numbers[self.ids]), self.grid, len(samples))

    def sums(self, array: Array) -> Array:
        """Sum (*grid, *rest) to (batch, *rest)."""
        if self.is_even or self.max_count <= 1:
            gathered = self.gather(array, slice(None))
            return gathered[:, 0] if self.max_count == 1 else reduce_all("sum", gathered, (1,))
        rest, labels = array.shape[len(self.grid) :], np.broadcast_to(self.ids, self.grid).flatten()
        groups = ScatteredGroups(library_of(array).asarray(labels), self.batch, None, rest)
        return groups.reduce("sum", array.reshape(len(labels), *rest)).values

    def gather(self, array: Array, samples: slice) -> Array:
        """Rearrange (*grid, *rest) as (samples, positions, *rest), padded with zeros."""
        rest = array.shape[len(self.grid) :]
        if self._axis is not None:
            array = np.moveaxis(array, self._axis, 0) if self._axis else array
            start, stop, _ = samples.indices(self.batch)
            block = len(array) // self.batch
            return array[start * block : stop * block].reshape(stop - start, self.max_count, *rest)
        xp, counts = library_of(array), self._counts[samples]
        offsets = np.arange(counts.max(initial=0))
        filled = offsets < counts[:, None]
        places = self._order[np.where(filled, self._starts[samples, None] + offsets, 0)]
        gathered = array[None][tuple(map(xp.asarray, np.unravel_index(places, (1, *self.grid))))]
        if filled.all():
            return gathered
        return select(xp.asarray(filled.reshape(filled.shape + (1,) * len(rest))), gathered)
