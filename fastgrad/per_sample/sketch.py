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

    def of_entries(self, values: Array, owners: Array, count: int) -> Array:
        """Return `count` sketches. Each of `values` goes to that of its owner, or none for -1."""
        labels = np.where(owners < 0, -1, owners.astype(np.int64) * self.dim + self.buckets)
        groups = ScatteredGroups(labels, count * self.dim, None, ())
        return groups.reduce("sum", values * self.signs).values.reshape(count, self.dim)


class Sketch:
    """The map for the parameter at `position`. It depends on these arguments alone."""

    def __init__(self, shape: Shape, dim: int, seed: int, position: int, xp: Any) -> None:
        self.dim, self._shape, self._key, self._xp = dim, shape, (seed, position), xp

    @cached_property
    def _axes(self) -> list[Hash]:
        # Unlike a Generator's, this stream is the same in every version of NumPy.
        seed, position = self._key
        stream = np.random.RandomState(
            np.random.MT19937(np.random.SeedSequence(seed, spawn_key=(position,)))
        )
        axes = []
        for length in self._shape:
            # Positions along one axis share buckets as little as they can, which lowers the error.
            buckets = stream.permutation(max(length, self.dim))[:length] % self.dim
            signs = np.where(stream.random_sample(length) < 0.5, -1, 1)
            axes.append(self._hash(buckets, signs))
        return axes or [self._hash(stream.randint(self.dim, size=1), stream.choice([-1, 1], 1))]

    def _hash(self, buckets: Any, signs: Any) -> Hash:
        xp = self._xp
        return Hash(xp.asarray(buckets, np.int32), xp.asarray(signs, np.float32), self.dim)

    def _of_axes(self, axes: list[Hash]) -> Hash:
        return functools.reduce(Hash.outer, axes) if axes else self._hash([0], [1])

    @cached_property
    def entries(self) -> Hash:
        """The hash of the parameter's entries, in C order."""
        return self._of_axes(self._axes)

    def split(self, n: int) -> tuple[Hash, Hash] | None:
        """Return the hashes of the rows and of the columns of the parameter, reshaped to (-1, n).

        There are none if those columns are not whole axes.
        """
        for cut in range(len(self._shape) + 1):
            if math.prod(self._shape[cut:]) == n:
                return self._of_axes(self._axes[:cut]), self._of_axes(self._axes[cut:])
        return None


def convolved(left: Array, right: Array) -> Array:
    """Return the circular convolutions of two arrays of shape (B, T, dim), summed over T."""
    if tape := recording():  # A replay knows no complex numbers.
        return tape.call(convolved, left, right)
    spectrum = np.fft.rfft(left) * np.fft.rfft(right)
    return library_of(left).ascontiguousarray(np.fft.irfft(spectrum.sum(1), left.shape[2]))
