"""Carrying sample ids between a view and its base, without listing one for every entry."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fastgrad.autograd.regions import Region
from fastgrad.backend import Shape
from fastgrad.backend.layout.memory import Strides, is_dense, window, zeros_strided
from fastgrad.per_sample.sample_ids import SampleIds


class Geometry(NamedTuple):
    """A view within its base, counted in entries."""

    base_shape: Shape
    base_strides: Strides
    offset: int
    shape: Shape
    strides: Strides

    def tiled(
        self, view_varies: Collection[int], base_varies: Collection[int], *, whole_tiles: bool
    ) -> "Geometry":
        """Return a coarser geometry, in which each block of the base's innermost axes is one entry.

        Such a block is a *tile*. It spans as many axes as it can while its ids stay constant, given
        the axes along which the view's and the base's ids vary. With `whole_tiles`, the view must
        also cover each tile that it touches.
        """
        spread = (axis for axis, n in enumerate(self.base_shape) if n > 1)
        inward = sorted(spread, key=self.base_strides.__getitem__)
        for depth in range(len(inward) * is_dense(self.base_shape, self.base_strides), 0, -1):
            tile = math.prod(self.base_shape[axis] for axis in inward[:depth])
            inner = [i for i, s in enumerate(self.strides) if s % tile and self.shape[i] > 1]
            moves = [(self.shape[i] - 1) * self.strides[i] for i in inner]
            low, high = (self.offset % tile + sum(f(m, 0) for m in moves) for f in (min, max))
            covered = math.prod(self.shape[i] for i in inner) == tile
            steady = set(inner).isdisjoint(view_varies)
            steady = steady and set(inward[:depth]).isdisjoint(base_varies)
            if steady and low >= 0 and high < tile and (covered or not whole_tiles):
                return Geometry(
                    tuple(1 if i in inward[:depth] else n for i, n in enumerate(self.base_shape)),
                    tuple(s // tile for s in self.base_strides),
                    self.offset // tile,
                    tuple(1 if i in inner else n for i, n in enumerate(self.shape)),
                    tuple(s // tile for s in self.strides),
                )
        return self

    def laid_out(self, ids: SampleIds | int) -> tuple[SampleIds, SampleIds]:
        """Return a new array like the base, filled with `ids`, and this view of it."""
        dtype = np.dtype(np.int32)
        base_strides = tuple(s * dtype.itemsize for s in self.base_strides)
        strides = tuple(s * dtype.itemsize for s in self.strides)
        base = zeros_strided(np, self.base_shape, base_strides, dtype)
        base[...] = ids
        return base, window(base, self.offset * dtype.itemsize, self.shape, strides)


def geometry(region: Region, base_shape: Shape) -> Geometry:
    """Return where a view lies in a base of that shape."""
    base_strides = tuple(s // region.itemsize for s in region.base_strides)
    strides = tuple(s // region.itemsize for s in region.strides)
    offset = region.offset // region.itemsize
    return Geometry(base_shape, base_strides, offset, region.distinct_shape, strides)
