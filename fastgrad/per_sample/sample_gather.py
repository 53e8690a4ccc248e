"""Regrouping the entries of an array by sample."""

import functools
import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.select import select
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds, varying_axes


@functools.lru_cache(maxsize=8)
def _in_blocks(batch: int, length: int, dtype: np.dtype[Any]) -> bytes:
    """Return the ids of samples that come in order, each in a block of this length."""
    return np.arange(batch, dtype=dtype).repeat(length).tobytes()


class SampleGather:
    """Groups the positions of an array's leading axes, of shape `grid`, by their sample `ids`.

    `max_count` is the largest number of positions that any of the `batch` samples has.
    """

    def __init__(self, ids: SampleIds, grid: Shape, batch: int) -> None:
        self.grid, self.batch = grid, batch
        axes, self._axis = varying_axes(ids), None
        if len(axes) == 1 and ids.tobytes() == _in_blocks(batch, ids.size // batch, ids.dtype):
            self._axis, self.max_count = axes[0], math.prod(grid) // batch  # Slicing will do.
            return
        flat = np.broadcast_to(ids, grid).reshape(-1)
        self._counts = np.bincount(flat - NO_SAMPLE, minlength=batch + 1)[1:]
        self._order = np.argsort(flat, kind="stable")[len(flat) - self._counts.sum() :]
        self._starts = self._counts.cumsum() - self._counts
        self.max_count = int(self._counts.max(initial=0))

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
