"""`PerSampleGrad`, and the forms that hold per-sample gradients until they are asked for."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastgrad.autograd.node import Node
from fastgrad.autograd.regions import Region
from fastgrad.backend import Array, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library, library_of
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.rescaling import norms, reduce_in_range
from fastgrad.backend.launch.products import matmul
from fastgrad.backend.launch.select import ordered_like, select
from fastgrad.backend.sparse.partition import Partition
from fastgrad.ops.base import Patch
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds, merge
from fastgrad.per_sample.sketch import Sketch
from fastgrad.per_sample.tiling import geometry

CHUNK = 1 << 20
"""The most entries that are formed at once for a norm or a sum, unless one sample has more."""


class PerSampleGrad:
    """One tensor's gradient for each of `batch` samples, in arrays of the library `xp`.

    A subclass must define `form`, which computes the gradients themselves. By default, norms and
    sums call it for a few samples at a time. A subclass with a shortcut must use it for both
    `norms` and `weighted_sum`, so that clipping scales the same values that it measured.
    """

    takes_passes = False
    """Whether `form` runs a backward pass, or a part of one, for each sample."""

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

    def gram(self, other: "PerSampleGrad") -> Array:
        """Return the inner products with the gradients of `other`, or with these, in float64."""
        out = self.xp.zeros((self.batch, other.batch))
        chunks, other_chunks = (list(grad.chunks(self.size // 16)) for grad in (self, other))
        for i, first in enumerate(chunks):
            rows = self.rows(first).astype(np.float64)
            for second in chunks[i:] if other is self else other_chunks:
                out[first, second] = matmul(
                    rows, (rows if second is first else other.rows(second)).T
                )
                if other is self:
                    out[second, first] = out[first, second].T.copy()
        return out

    def project(self, sketch: Sketch) -> Array:
        """Return the sketch of each sample's gradient."""
        return self.joined(lambda samples: sketch.entries.of_rows(self.rows(samples)))

    def variance(self) -> Array:
        """Return the variance over the samples, in float64."""
        parts = (Moments.of(self.rows(samples)) for samples in self.chunks())
        return functools.reduce(Moments.merged, parts).variance().reshape(self.shape)

    def merged(self, other: "PerSampleGrad") -> "PerSampleGrad | None":
        """Return the sum of these gradients and `other`, if that keeps their form."""
        return None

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


class Moments(NamedTuple):
    """How many gradients there are, their mean, and the sum of their squared deviations."""

    samples: int
    mean: Array
    squares: Array

    @staticmethod
    def of(rows: Array) -> "Moments":
        mean = rows.sum(0, np.float64) / len(rows)
        return Moments(len(rows), mean, np.square(rows - mean).sum(0))

    def merged(self, other: "Moments") -> "Moments":
        count, gap = self.samples + other.samples, other.mean - self.mean
        share = other.samples / count
        squares = self.squares + other.squares + gap * gap * (self.samples * share)
        return Moments(count, self.mean + gap * share, squares)

    def variance(self) -> Array:
        return self.squares / self.samples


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
        self._grad, self._host_ids, self._ids = grad, ids, self.xp.asarray(ids)

    def merged(self, other: PerSampleGrad) -> PerSampleGrad | None:
        if (
            not isinstance(other, Disjoint)
            or (ids := merge(self._host_ids, other._host_ids)) is None
        ):
            return None
        dtype = np.promote_types(other._grad.dtype, np.float32)
        return Disjoint(
            self.xp.asarray(np.add(self._grad, other._grad, dtype=dtype)), ids, self.batch
        )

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

    def gram(self, other: PerSampleGrad) -> Array:
        return np.diag(self.norms() ** 2) if other is self else super().gram(other)

    def project(self, sketch: Sketch) -> Array:
        ids = np.broadcast_to(self._ids, self.shape).reshape(-1)
        return sketch.entries.of_entries(self._grad.reshape(-1), ids, self.batch)


class Patched(PerSampleGrad):
    """Gradients that come sample by sample, and may each cover only a part of `node`."""

    def __init__(self, batch: int, node: Node) -> None:
        super().__init__(batch, node.shape)
        self.node = node

    def patches(self, samples: slice) -> Iterator[tuple[int, Array | Patch]]:
        """Yield the parts of those samples' gradients, each with its sample's place among them."""
        raise NotImplementedError

    def sketch_of_patch(self, sketch: Sketch) -> Sketch | None:
        """Return the part of `sketch` that lets these be projected without placing them, if any."""
        return None

    def form(self, samples: slice) -> Array:
        totals: list[Any] = [None] * len(range(self.batch)[samples])
        for row, part in self.patches(samples):
            totals[row] = self.node.plus(totals[row], part)
        out = pool.empty(self.xp, (len(totals), *self.shape), totals[0][0].dtype)
        for row, (total, _) in enumerate(totals):
            out[row] = ordered_like(out[row, ...], total)
        return out


class Patchwork(Patched):
    """The sum over many uses such as `w[t]`, at the cost of what each of them covers."""

    def __init__(self, parts: Sequence[Patched]) -> None:
        super().__init__(parts[0].batch, parts[0].node)
        self._parts, self.takes_passes = parts, any(part.takes_passes for part in parts)

    def patches(self, samples: slice) -> Iterator[tuple[int, Array | Patch]]:
        for part in self._parts:
            yield from part.patches(samples)

    def project(self, sketch: Sketch) -> Array:
        if any(part.sketch_of_patch(sketch) is None for part in self._parts):
            return super().project(sketch)
        return functools.reduce(np.add, (part.project(sketch) for part in self._parts))


class ThroughView(Patched):
    """The gradients of a view, as gradients of its base."""

    def __init__(self, of_view: PerSampleGrad, region: Region, base: Node) -> None:
        super().__init__(of_view.batch, base)
        self._of_view, self._region = of_view, region
        self._one_to_one = region.is_one_to_one and region.mask is None
        self.takes_passes = of_view.takes_passes

    def _placed(self, grad: Array) -> Array:
        whole = self.node.zeros()
        self._region.add(whole, grad)
        return whole

    def patches(self, samples: slice) -> Iterator[tuple[int, Array | Patch]]:
        mask = self._region.mask
        for row, grad in enumerate(self._of_view.form(samples)):
            yield row, Patch(self._region, grad if mask is None else select(mask, grad))

    def norms(self) -> Array:
        return self._of_view.norms() if self._one_to_one else super().norms()

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        if not self._one_to_one:
            return super().weighted_sum(weights, kept)
        return self._placed(self._of_view.weighted_sum(weights, kept))

    def gram(self, other: PerSampleGrad) -> Array:
        if isinstance(other, ThroughView) and self._one_to_one and self._place == other._place:
            return self._of_view.gram(other._of_view)
        return super().gram(other)

    def sketch_of_patch(self, sketch: Sketch) -> Sketch | None:
        return sketch.of_view(geometry(self._region, self.shape)) if self._one_to_one else None

    def project(self, sketch: Sketch) -> Array:
        own = self.sketch_of_patch(sketch)
        return super().project(sketch) if own is None else self._of_view.project(own)

    @property
    def _place(self) -> tuple[object, ...]:
        region = self._region
        layout = region.offset, region.shape, region.strides, region.base_strides, region.itemsize
        return *layout, self._one_to_one

    def variance(self) -> Array:
        return self._placed(self._of_view.variance()) if self._one_to_one else super().variance()


class SumOfUses(PerSampleGrad):
    """The sum over a parameter's uses."""

    def __init__(self, parts: Sequence[PerSampleGrad], dtype: np.dtype[Any]) -> None:
        super().__init__(parts[0].batch, parts[0].shape)
        self._parts, self._dtype = parts, np.promote_types(dtype, np.float32)
        self.takes_passes = any(part.takes_passes for part in parts)

    def form(self, samples: slice) -> Array:
        total = self._parts[0].form(samples).astype(self._dtype, copy=False)
        for part in self._parts[1:]:
            total += part.rows(samples).reshape(total.shape)
        return total

    def project(self, sketch: Sketch) -> Array:
        first, *others = (part.project(sketch) for part in self._parts)
        return sum(others, first)


class Grouped(PerSampleGrad):
    """A batch in `groups`: rising sample numbers, each with the gradients of just those samples."""

    def __init__(self, groups: Sequence[tuple[NDArray[np.int64], PerSampleGrad]]) -> None:
        first = groups[0][1]
        super().__init__(sum(grad.batch for _, grad in groups), first.shape, first.xp)
        self.groups = groups

    def _collected(self, compute: Callable[[PerSampleGrad], Array]) -> Array:
        order = np.concatenate([samples for samples, _ in self.groups]).argsort()
        return np.concatenate([compute(grad) for _, grad in self.groups])[self.xp.asarray(order)]

    def form(self, samples: slice) -> Array:
        start, stop, _ = samples.indices(self.batch)
        out = None
        for own, grad in self.groups:
            part = slice(*np.searchsorted(own, (start, stop)).tolist())
            if len(own[part]):
                formed = grad.form(part)
                out = (
                    self.xp.empty((stop - start, *self.shape), formed.dtype) if out is None else out
                )
                out[self.xp.asarray(own[part] - start)] = formed
        assert out is not None
        return out

    def norms(self) -> Array:
        return self._collected(lambda grad: grad.norms())

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        total: Any = None
        for samples, grad in self.groups:
            own = self.xp.asarray(samples)
            part = grad.weighted_sum(weights[own], None if kept is None else kept[own])
            total = part if total is None else total + part
        return total

    def gram(self, other: PerSampleGrad) -> Array:
        return self._collected(lambda grad: gram(grad, other))

    def project(self, sketch: Sketch) -> Array:
        return self._collected(lambda grad: grad.project(sketch))

    def variance(self) -> Array:
        def moments(grad: PerSampleGrad) -> Moments:
            mean = grad.weighted_sum(self.xp.full(grad.batch, 1 / grad.batch), None)
            return Moments(grad.batch, mean.astype(np.float64), grad.variance() * grad.batch)

        return functools.reduce(Moments.merged, (moments(g) for _, g in self.groups)).variance()


class Zeros(PerSampleGrad):
    """The gradients of a parameter that no loss reads."""

    def form(self, samples: slice) -> Array:
        return self.xp.zeros((len(range(self.batch)[samples]), *self.shape), np.float32)

    def norms(self) -> Array:
        return self.xp.zeros(self.batch)

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        return self.xp.zeros(self.shape, np.float32)

    def gram(self, other: PerSampleGrad) -> Array:
        return self.xp.zeros((self.batch, other.batch))

    def project(self, sketch: Sketch) -> Array:
        return self.xp.zeros((self.batch, sketch.dim), np.float32)

    def variance(self) -> Array:
        return self.xp.full(self.shape, 0 if self.batch else math.nan)


def gram(first: PerSampleGrad, second: PerSampleGrad) -> Array:
    """Return `first.gram(second)`, asking `second` instead if it has the shortcut."""
    is_flipped = isinstance(second, Zeros | Grouped) and not isinstance(first, Zeros | Grouped)
    return second.gram(first).T if is_flipped else first.gram(second)
