"""The slices of a sparse tensor, as groups of its stored entries."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import STATISTICS, Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.render import GroupRenderer
from fastgrad.backend.launch.reduce import Reduced, result_dtype
from fastgrad.backend.launch.select import select
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern


class SparseGroups(LabelGroups):
    """Entries grouped by their flat position in a result of `shape`, which may be `sparse`."""

    def __init__(self, places: Partition, mask: Array | None, shape: Shape, sparse: bool) -> None:
        if sparse:
            places, positions = places.occupied
            self.pattern = Pattern.from_positions(shape, positions)
        super().__init__(places, mask, shape=None if sparse else shape)


class SparseAxisGroups(SparseGroups):
    """The slices over `axes`, in which absent entries are hidden."""

    def __init__(self, source: Pattern, axes: Shape, keepdims: bool, mask: Array | None) -> None:
        lengths = list(enumerate(source.shape))
        kept = tuple(axis for axis, _ in lengths if axis not in axes)
        shape = tuple(n if axis in kept else 1 for axis, n in lengths if keepdims or axis in kept)
        super().__init__(source.by(kept), mask, shape, sparse=len(kept) > 1)
        self.source, self.axes = source, axes
        self.length = math.prod(source.shape[axis] for axis in axes)

    def reduce(
        self, statistic: str, values: Array, fill: Any = 0, ddof: float = 0, count: bool = False
    ) -> Reduced:
        if statistic not in ("argmax", "argmin") or not values.size:
            return super().reduce(statistic, values, fill, ddof, count)
        entries, counts = super().reduce(statistic, values, 0, ddof, count=True)
        labels = library_of(entries).asarray(self.source.by(self.axes).labels)
        positions = labels[entries].astype(np.int64)
        return Reduced(np.where(counts > 0, positions, fill), counts)


class ZeroFilledGroups(SparseAxisGroups):
    """The slices over `axes`, with absent entries as zeros: the kernels' results are corrected."""

    def stored(self) -> LabelGroups:
        """Return the same groups without their absent zeros."""
        return LabelGroups(self.partition, self.valid, shape=self.shape)

    def absent(self) -> Array:
        """Return how many absent zeros each group has."""
        return self.length - np.diff(self.partition.offsets).reshape(self.shape)

    def _rendered(self, reduction: Any, values: Array, ddof: float, grad: Any = None) -> Array:
        stored, constant = self.stored(), library_of(values).asarray
        renderer = GroupRenderer(
            lambda *args: stored.reduce(*args).values, self.spread, constant, self.absent()
        )
        return renderer.render(reduction, _wide(values), ddof, grad)

    @np.errstate(all="ignore")
    def reduce(
        self, statistic: str, values: Array, fill: Any = 0, ddof: float = 0, count: bool = False
    ) -> Reduced:
        dtype, absent = result_dtype(statistic, values.dtype), self.absent()
        moment = statistic in ("mean", "var", "std")
        first: str = "mean" if moment else statistic
        empty = {"logsumexp": -math.inf, "prod": 1}.get(first, 0)
        result, stored = super().reduce(first, _wide(values) if moment else values, empty, 0, True)
        total = stored + absent
        if statistic == "mean":
            result = result * stored / total
        elif moment:
            spread = self.stored().reduce(statistic, _wide(values)).values
            shift, weight = result * np.sqrt(absent / total), stored / (total - ddof)
            if statistic == "std":
                result = np.hypot(spread, shift) * np.sqrt(weight)
            else:
                result = (spread + shift**2) * weight
        elif statistic == "logsumexp":
            result = np.logaddexp(result, np.log(absent))
        elif statistic in ("argmax", "argmin"):
            result = np.where(absent > 0, self._position(statistic, values, result, stored), result)
        elif statistic == "prod":  # Even where the stored factors overflow.
            times_zero = super().reduce("prod", values * dtype.type(0)).values
            result = np.where(absent > 0, times_zero, result)
        elif statistic in _WITH_ZERO:
            result = np.where(absent > 0, _WITH_ZERO[statistic](result, dtype.type(0)), result)
        elif statistic not in ("sum", "sum_squares", "norm", "any"):  # Zeros change none of these.
            result = self._rendered(STATISTICS[statistic].value, values, ddof)
        return Reduced(np.where(total > ddof, result.astype(dtype), dtype.type(fill)), total)

    def _position(self, statistic: str, values: Array, found: Array, stored: Array) -> Array:
        """Return the position of the extreme, in slices that have an absent entry."""
        xp, partition, groups = library_of(values), self.partition, self.stored()
        listed = partition.entries(xp.arange(partition.size))
        ranks = xp.empty(partition.size, np.int64)
        ranks[listed] = xp.arange(partition.size) - partition.offsets[partition.labels[listed]]
        # The entries that stand at their own rank are those ahead of the first gap.
        gap = groups.under(None).reduce("sum", ranks == self.source.by(self.axes).labels).values
        best = groups.reduce("max" if statistic == "argmax" else "min", values).values
        loses = best < 0 if statistic == "argmax" else best > 0
        return np.where((stored == 0) | loses | ((best == 0) & (gap < found)), gap, found)

    def reduce_gradient(self, statistic: str, values: Array, grad: Array, ddof: float) -> Array:
        if statistic == "norm":
            return super().reduce_gradient(statistic, values, grad, ddof)
        if statistic == "prod":
            x_grad = super().reduce_gradient(statistic, values, grad, ddof)
            return select(self.spread(self.absent() == 0), x_grad)
        values = _wide(values)
        result, total = self.reduce(statistic, values, ddof=ddof, count=True)
        if statistic == "logsumexp":
            x_grad = self.spread(grad) * np.exp(values - self.spread(result))
            return self.filled(np.where(values == -math.inf, 0, x_grad), 0)
        if statistic in ("max", "min"):
            found, ties = self.matches(values, result)
            return np.where(found, self.spread(grad / ties), 0)
        if statistic not in ("var", "std"):
            return self.filled(self._rendered(STATISTICS[statistic].vjp, values, ddof, grad), 0)
        scale = 2 * grad if statistic == "var" else np.where(result == 0, 0, grad / result)
        scale = np.where(total > ddof, scale / (total - ddof), 0)
        deviations = values - self.spread(self.reduce("mean", values).values)
        return self.filled(self.spread(scale) * deviations, 0)

    def matches(self, values: Array, wanted: Array) -> tuple[Array, Array]:
        found, ties = self.stored().matches(values, wanted)
        return found, ties + self.absent() * (wanted == 0)

    def order_statistics(self, values: Array, ranks: Array) -> Array:
        """The absent zeros come after the negative entries."""
        absent, negative = self.absent(), self.stored().reduce("sum", values < 0).values
        stored_ranks = np.where(ranks < negative, ranks, np.maximum(ranks - absent, negative))
        stored = super().order_statistics(values, stored_ranks)
        return np.where(
            (negative <= ranks) & (ranks < negative + absent), values.dtype.type(0), stored
        )


_WITH_ZERO = {"max": np.maximum, "min": np.minimum, "all": np.logical_and}


def _wide(values: Array) -> Array:
    return values.astype(np.float64, copy=False)
