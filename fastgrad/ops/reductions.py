"""Operations that give one result for each group of entries."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape, Statistic
from fastgrad.backend.device.arrays import as_array, to_host
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.groups import Groups
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.launch.rescaling import gradient_in_range, reduce_in_range
from fastgrad.backend.layout.masks import mask_and
from fastgrad.backend.owners import SampleIds
from fastgrad.ops.base import Op


class OverGroups(Op):
    """Relates the valid entries of each group. Its rule sees the unread ones as hidden."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.drops = groups.valid is not None

    def slopes(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        """Return the gradient of the entries; 0 for those that `groups` hides."""
        raise NotImplementedError

    def gradient(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self.slopes(self.groups, grad, *saved)

    def kept_gradient(
        self, index: int, grad: Array, kept: Array, shape: Shape, *saved: Array
    ) -> tuple[Array, Array]:
        read = self.reads(index, kept, shape)
        return self.slopes(self.groups.under(read) if saved else self.groups, grad, *saved), read


class Reduction(OverGroups):
    """A group with no more than `ddof` valid entries gets `fill`, and no gradient."""

    counts: Array
    """The number of valid entries in each group, known after `forward`."""

    def __init__(self, groups: Groups, fill: Any = 0, ddof: float = 0) -> None:
        super().__init__(groups)
        self.fill, self.ddof, self._valid = fill, ddof, None

    def valid(self) -> Array:
        """Return which groups had enough valid entries."""
        if self._valid is None:
            self._valid = library_of(self.counts).asarray(self.counts > self.ddof)
        return self._valid

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        whole = kept is None or (kept is self._valid and not self.ddof)
        return self.groups.valid if whole else mask_and(self.groups.valid, self.groups.spread(kept))

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        return self.groups.spread_owners(owners)


class Summary(Reduction):
    """One of the statistics that the kernels know."""

    name: Statistic

    def __init__(self, name: Statistic, groups: Groups, fill: Any = 0, ddof: float = 0) -> None:
        super().__init__(groups, fill, ddof)
        self.name = name
        self.fresh = self.drops or name not in ("sum", "mean")

    def forward(self, x: Array) -> Array:
        reduced = reduce_in_range(self.name, self.groups, x, self.fill, self.ddof, count=True)
        result, self.counts, self._scales = reduced
        return result

    def saves(self, index: int) -> tuple[int, ...]:
        return () if self.name in ("sum", "mean") else (0,)

    def slopes(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        if saved:
            slopes = gradient_in_range(self.name, groups, saved[0], grad, self.ddof, self._scales)
            if self.ddof and groups.valid is None:  # Nothing hides a NaN result, so it shows.
                slopes += groups.spread(np.zeros_like(grad) / (self.counts > self.ddof))
            return slopes
        if self.name == "mean":  # A count may be too large for float16.
            grad = (grad.astype(np.float64) / self.counts).astype(grad.dtype)
        return groups.filled(groups.spread(grad), 0)


def quantile_levels(q: Any, whole: float = 1) -> Array:
    """Return `q / whole` as a host array of levels from 0 to 1."""
    levels = to_host(as_array(q, np.float64))
    if not ((levels >= 0) & (levels <= whole)).all():
        raise ValueError(f"Quantiles must be in the range [0, {whole}], got {levels}.")
    return levels / whole


def quantile_dtype(dtype: np.dtype[Any], q: Any, whole: float = 1) -> np.dtype[Any]:
    """Return that of NumPy's result. Integers stay so only for an integer `q`, which is an end."""
    if dtype.kind == "b" or type(q) is float:
        return result_dtype("mean", dtype)
    q = q if type(q) is int else to_host(as_array(q))
    found: np.dtype[Any] = (np.quantile if whole == 1 else np.percentile)(
        np.zeros(1, dtype), q
    ).dtype
    return found


class Ranking:
    """Each group's valid values in rising order, which all of its quantiles share."""

    def __init__(self, groups: Groups, values: Array) -> None:
        values = values.astype(result_dtype("mean", values.dtype), copy=False)
        self.largest, self.counts = groups.reduce("max", values, count=True)
        self.sorted = groups.rowwise(np.sort, groups.filled(values, math.inf), pad=math.inf)


class Quantile(Reduction):
    """The `q`-th quantile, by linear interpolation. Equal entries share their gradient."""

    name = "quantile"

    def __init__(self, q: float, ranking: Ranking, groups: Groups, fill: Any = 0) -> None:
        super().__init__(groups, fill)
        self.q, self.ranking = q, ranking

    @np.errstate(invalid="ignore")
    def forward(self, x: Array) -> Array:
        ranking = self.ranking
        del self.ranking  # The gradient must not keep it alive.
        xp, largest = library_of(x), ranking.largest
        self.counts = np.broadcast_to(xp.asarray(ranking.counts), largest.shape)
        place = self.q * np.maximum(self.counts - 1, 0)
        ranks = (xp.asarray(rank.astype(np.int64)) for rank in (np.floor(place), np.ceil(place)))
        # A NaN sorts last, but spoils every quantile.
        self.ends = [
            np.where(largest == largest, self.groups.pick(ranking.sorted, rank), largest)
            for rank in ranks
        ]
        low, high = self.ends
        self.weights = 1 - place % 1, place % 1
        between = np.where(low == high, low, self.weights[0] * low + self.weights[1] * high)
        return np.where(self.valid(), between, self.fill).astype(largest.dtype)

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def slopes(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        total: Array = 0
        for end, weight in zip(self.ends, self.weights, strict=True):
            found, ties = groups.matches(saved[0], end)
            share = np.where(weight > 0, grad * weight / ties, 0)
            total = total + np.where(found, groups.spread(share), 0)
        return total
