"""Gathering the cells of a grid by the samples that own them."""

import math

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.select import select
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds, varying


class SampleGather:
    """Which cells of `grid` each of `batch` samples owns. `most` is the largest number."""

    def __init__(self, owners: SampleIds, grid: Shape, batch: int) -> None:
        self.grid, self.batch = grid, batch
        axes, self._axis = varying(owners), None
        if len(axes) == 1 and owners.size % batch == 0:
            blocks = owners.reshape(batch, -1)
            self._axis = axes[0] if (blocks == np.arange(batch)[:, None]).all() else None
        if self._axis is not None:
            self.most = math.prod(grid) // batch
            return
        flat = np.broadcast_to(owners, grid).reshape(-1)
        self._counts = np.bincount(flat - NO_SAMPLE, minlength=batch + 1)[1:]
        self._order = np.argsort(flat, kind="stable")[len(flat) - self._counts.sum() :]
        self._starts = self._counts.cumsum() - self._counts
        self.most = int(self._counts.max(initial=0))

    def gather(self, array: Array, samples: slice) -> Array:
        """Rearrange (*grid, *rest) as (samples, cells, *rest), padded with zeros."""
        rest = array.shape[len(self.grid) :]
        if self._axis is not None:
            array = np.moveaxis(array, self._axis, 0) if self._axis else array
            start, stop, _ = samples.indices(self.batch)
            block = len(array) // self.batch
            return array[start * block : stop * block].reshape(stop - start, self.most, *rest)
        xp, counts = library_of(array), self._counts[samples]
        steps = np.arange(counts.max(initial=0))
        real = steps < counts[:, None]
        places = self._order[np.where(real, self._starts[samples, None] + steps, 0)]
        cells = array[None][tuple(map(xp.asarray, np.unravel_index(places, (1, *self.grid))))]
        if real.all():
            return cells
        return select(xp.asarray(real.reshape(real.shape + (1,) * len(rest))), cells)
