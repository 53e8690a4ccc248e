"""The random linear map behind `project`: a tensor sketch (Pham and Pagh, 2013).

Each entry of a gradient is added, with a random sign, to one of `dim` buckets. Each position along
each axis draws a bucket and a sign, and an entry gets the sum of its positions' buckets, modulo
`dim`, and the product of their signs. So an outer product's sketch is the circular convolution of
its two factors' sketches, and the map is the same whether or not a gradient is formed.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.tracing import recording
from fastgrad.backend.groups.scattered import ScatteredGroups
from fastgrad.backend.layout.memory import is_dense
from fastgrad.per_sample.tiling import Geometry


class Hash(NamedTuple):
    """A bucket below `dim`, and a sign, for each of some positions."""

    buckets: Array
    signs: Array
    dim: int

    def at(self, places: Array | slice) -> "Hash":
        return Hash(self.buckets[places], self.signs[places], self.dim)

    def outer(self, other: "Hash") -> "Hash":
        """Return the hash of every pair of one of these positions and one of `other`'s, flat."""
        buckets = self.buckets.reshape(-1, 1) + other.buckets
        buckets -= np.int32(self.dim) * (buckets >= self.dim)
        signs = self.signs.reshape(-1, 1) * other.signs
        return Hash(buckets.reshape(-1), signs.reshape(-1), self.dim)

    def of_rows(self, rows: Array) -> Array:
        """Return the sketch of each row of a matrix, whose columns are these positions."""
        groups = ScatteredGroups(self.buckets, self.dim, None, (len(rows),))
        return groups.reduce("sum", (rows * self.signs).T).values.T

    def of_entries(self, values: Array, ids: Array, count: int) -> Array:
        """Return `count` sketches. Each of `values` goes to that of its id, or to none for -1."""
        labels = np.where(ids < 0, -1, ids.astype(np.int64) * self.dim + self.buckets)
        groups = ScatteredGroups(labels, count * self.dim, None, ())
        return groups.reduce("sum", values * self.signs).values.reshape(count, self.dim)


class Sketch:
    """The map for one tensor, given the hash of each of its `axes` on the host."""

    def __init__(self, axes: list[Hash], xp: Any) -> None:
        self._axes, self._xp, self.dim = axes, xp, axes[0].dim

    @staticmethod
    def drawn(shape: Shape, dim: int, seed: int, position: int, xp: Any) -> "Sketch":
        """Return the map for the parameter at `position`. It depends on these arguments alone."""
        # Unlike a Generator's, this stream is the same in every version of NumPy.
        sequence = np.random.SeedSequence(seed, spawn_key=(position,))
        stream, axes = np.random.RandomState(np.random.MT19937(sequence)), []
        for length in shape or (1,):
            # Positions along one axis share buckets as little as they can, which lowers the error.
            buckets = stream.permutation(max(length, dim))[:length] % dim
            signs = np.where(stream.random_sample(length) < 0.5, -1, 1)
            axes.append(Hash(buckets.astype(np.int32), signs.astype(np.float32), dim))
        return Sketch(axes, xp)

    def _of_axes(self, axes: list[Hash]) -> Hash:
        xp, dim = self._xp, self.dim
        placed = (Hash(xp.asarray(axis.buckets), xp.asarray(axis.signs), dim) for axis in axes)
        return functools.reduce(
            Hash.outer, placed, Hash(xp.zeros(1, np.int32), xp.ones(1, np.float32), dim)
        )

    @cached_property
    def entries(self) -> Hash:
        """The hash of all the entries, in C order."""
        return self._of_axes(self._axes)

    def split(self, n: int) -> tuple[Hash, Hash] | None:
        """Return the hashes of the rows and of the columns of the tensor, reshaped to (-1, n).

        There are none if those columns are not whole axes.
        """
        for cut in range(len(self._axes) + 1):
            if math.prod(len(axis.signs) for axis in self._axes[cut:]) == n:
                return self._of_axes(self._axes[:cut]), self._of_axes(self._axes[cut:])
        return None

    def of_view(self, view: Geometry) -> "Sketch | None":
        """Return the same map for a view, unless two of its axes run along one of the base's."""
        shape, strides = view.base_shape, view.base_strides
        if not view.shape or not is_dense(shape, strides) or min(strides, default=0) <= 0:
            return None
        lines = [
            view.offset + step * np.arange(n)
            for n, step in zip(view.shape, view.strides, strict=True)
        ]
        buckets = [np.zeros(n, np.int32) for n in view.shape]
        signs = [np.ones(n, np.float32) for n in view.shape]
        for axis, length, stride in zip(self._axes, shape, strides, strict=True):
            places = [line // stride % length for line in lines]
            owner, *others = [i for i, along in enumerate(places) if np.ptp(along)] or [0]
            if others:
                return None
            buckets[owner] = (buckets[owner] + axis.buckets[places[owner]]) % self.dim
            signs[owner] *= axis.signs[places[owner]]
        return Sketch(
            [Hash(*pair, self.dim) for pair in zip(buckets, signs, strict=True)], self._xp
        )


def convolved(left: Array, right: Array) -> Array:
    """Return the circular convolutions of two arrays of shape (B, T, dim), summed over T."""
    if tape := recording():  # A replay knows no complex numbers.
        return tape.call(convolved, left, right)
    spectrum = np.fft.rfft(left) * np.fft.rfft(right)
    return library_of(left).ascontiguousarray(np.fft.irfft(spectrum.sum(1), left.shape[2]))
