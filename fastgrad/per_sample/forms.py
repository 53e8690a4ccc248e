"""`PerSampleGrad`, and the forms that hold per-sample gradients until they are asked for."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.autograd.regions import Region
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library, library_of
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.rescaling import norms, reduce_in_range
from fastgrad.backend.launch.products import matmul
from fastgrad.backend.launch.select import select
from fastgrad.backend.sparse.partition import Partition
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds

CHUNK = 1 << 20
"""The most entries that are formed at once for a norm or a sum, unless one sample has more."""


class PerSampleGrad:
    """One tensor's gradient for each of `batch` samples, in arrays of the library `xp`.

    A subclass must define `form`, which computes the gradients themselves. By default, norms and
    sums call it for a few samples at a time. A subclass with a shortcut must use it for both
    `norms` and `weighted_sum`, so that clipping scales the same values that it measured.
    """

    def __init__(self, batch: int, shape: Shape, xp: Any = None) -> None:
        self.batch, self.shape, self.xp = batch, shape, xp or library()
        self.size = math.prod(shape)

    def form(self, samples: slice) -> Array:
        """Return those samples' gradients, in new memory."""
        raise NotImplementedError

    def rows(self, samples: slice) -> Array:
        """Return those samples' gradients as the rows of a matrix, only to be read."""
        formed = self.form(samples)
        return formed.reshape(len(formed), self.size)

    def norms(self) -> Array:
        """Return each sample's norm, in float64."""
        return self.joined(lambda samples: norms(self.rows(samples), (1,)))

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        """Return the sum over the samples, or over the `kept` ones, with these `weights`."""
        total = self.xp.zeros(self.size)
        for samples in self.chunks():
            total += matmul(weights[samples], zero_dropped(kept, samples, self.rows(samples)))
        return total.reshape(self.shape)

    def gram(self) -> Array:
        """Return the inner products between the samples' gradients, in float64."""
        out, chunks = self.xp.zeros((self.batch, self.batch)), list(self.chunks(self.size // 16))
        for i, first in enumerate(chunks):
            rows = self.rows(first).astype(np.float64)
            for second in chunks[i:]:
                others = rows if second is first else self.rows(second)
                out[first, second] = matmul(rows, others.T)
                out[second, first] = out[first, second].T.copy()
        return out

    def variance(self) -> Array:
        """Return the variance over the samples, in float64."""
        total = PerSampleGrad.weighted_sum(self, self.xp.ones(self.batch), None)
        mean = total.reshape(-1) / self.batch
        squares: Any = sum(((self.rows(samples) - mean) ** 2).sum(0) for samples in self.chunks())
        return (squares / self.batch).reshape(self.shape)

    def for_base(self, region: Region, base: Node) -> "PerSampleGrad":
        """Return these gradients, which are those of a view, as gradients of its base."""
        return ThroughView(self, region, base)

    def chunks(self, cost: int | None = None) -> Iterator[slice]:
        """Yield slices of the batch that fit in `CHUNK`, at `cost` (or `size`) entries a sample."""
        step = max(CHUNK // max(self.size if cost is None else cost, 1), 1)
        return (slice(start, start + step) for start in range(0, max(self.batch, 1), step))

    def joined(self, compute: Callable[[slice], Array], cost: int | None = None) -> Array:
        """Return the results for all of `chunks`, one after another."""
        parts = list(map(compute, self.chunks(cost)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def joint_norm(parts: Sequence[Array]) -> Array:
    """Return each sample's norm, given those of its parts."""
    return functools.reduce(np.hypot, parts)


def zero_dropped(kept: Array | None, samples: slice, rows: Array) -> Array:
    """Zero the dropped samples by selection, since a zero weight would let their NaN through."""
    return rows if kept is None else select(kept[samples].reshape(-1, *[1] * (rows.ndim - 1)), rows)


class Dense(PerSampleGrad):
    """Gradients that are stored in full, as an array of shape (B, *shape)."""

    def __init__(self, values: Array) -> None:
        super().__init__(len(values), values.shape[1:], library_of(values))
        self._values = values.reshape(self.batch, self.size)

    def form(self, samples: slice) -> Array:
        rows = self.rows(samples)
        return rows.copy().reshape(len(rows), *self.shape)

    def rows(self, samples: slice) -> Array:
        return self._values[samples]


class Disjoint(PerSampleGrad):
    """Gradients that do not overlap: sample b has `grad` where `ids == b`, and 0 elsewhere."""

    def __init__(self, grad: Array, ids: SampleIds, batch: int) -> None:
        super().__init__(batch, grad.shape)
        self._grad, self._ids = grad, self.xp.asarray(ids)

    def form(self, samples: slice) -> Array:
        wanted = self.xp.arange(self.batch)[samples].reshape(-1, *[1] * len(self.shape))
        return select(self._ids == wanted, self._grad)

    def norms(self) -> Array:
        constant_axes = tuple(axis for axis, n in enumerate(self._ids.shape) if n == 1)
        groups = LabelGroups(Partition(self.batch + 1, self._ids.reshape(-1) - NO_SAMPLE))
        parts = norms(self._grad, constant_axes).reshape(-1)
        return reduce_in_range("norm", groups, parts, 0, 0, False).values[1:]

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        counted = self._ids != NO_SAMPLE
        counted = counted if kept is None else counted & kept[self._ids]
        return np.where(counted, self._grad * weights[self._ids], 0)

    def gram(self) -> Array:
        return np.diag(self.norms() ** 2)


class ThroughView(PerSampleGrad):
    """The gradients of a view, as gradients of its base."""

    def __init__(self, of_view: PerSampleGrad, region: Region, base: Node) -> None:
        super().__init__(of_view.batch, base.shape)
        self._of_view, self._region, self._base = of_view, region, base
        self._one_to_one = region.is_one_to_one and region.mask is None

    def _placed(self, grad: Array) -> Array:
        whole, mask = self._base.zeros(), self._region.mask
        self._region.add(whole, grad if mask is None else select(mask, grad))
        return whole

    def form(self, samples: slice) -> Array:
        return np.stack([self._placed(grad) for grad in self._of_view.form(samples)])

    def norms(self) -> Array:
        return self._of_view.norms() if self._one_to_one else super().norms()

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        if not self._one_to_one:
            return super().weighted_sum(weights, kept)
        return self._placed(self._of_view.weighted_sum(weights, kept))

    def gram(self) -> Array:
        return self._of_view.gram() if self._one_to_one else super().gram()

    def variance(self) -> Array:
        return self._placed(self._of_view.variance()) if self._one_to_one else super().variance()


class Total(PerSampleGrad):
    """The sum over a parameter's uses."""

    def __init__(self, parts: Sequence[PerSampleGrad], dtype: np.dtype[Any]) -> None:
        super().__init__(parts[0].batch, parts[0].shape)
        self._parts, self._dtype = parts, np.promote_types(dtype, np.float32)

    def form(self, samples: slice) -> Array:
        total = self._parts[0].form(samples).astype(self._dtype, copy=False)
        for part in self._parts[1:]:
            total += part.rows(samples).reshape(total.shape)
        return total


class Zeros(PerSampleGrad):
    """The gradients of a parameter that no loss reads."""

    def form(self, samples: slice) -> Array:
        return self.xp.zeros((len(range(self.batch)[samples]), *self.shape), np.float32)

    def norms(self) -> Array:
        return self.xp.zeros(self.batch)

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        return self.xp.zeros(self.shape, np.float32)

    def gram(self) -> Array:
        return self.xp.zeros((self.batch, self.batch))

    def variance(self) -> Array:
        return self.xp.full(self.shape, 0 if self.batch else math.nan)
