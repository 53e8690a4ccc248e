"""Operations that give one result for each group of entries."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device.choice import library, library_of
from fastgrad.backend.groups.dense import AxisGroups, Groups
from fastgrad.backend.groups.rescaling import gradient_in_range, reduce_in_range
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.layout.masks import mask_and
from fastgrad.backend.layout.memory import broadcast
from fastgrad.ops.base import Op


class OverGroups(Op):
    """An operation within each group. In its vjp, entries that no kept output reads are hidden."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.drops = groups.valid is not None

    def group_vjp(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        """Return the gradient of the entries; 0 for those that `groups` hides."""
        raise NotImplementedError

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self.group_vjp(self.groups, grad, *saved)

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        read: Any = self.reads(index, kept, shape)
        return self.group_vjp(self.groups.under(read) if saved else self.groups, grad, *saved), read


class GroupReduction(OverGroups):
    """A group with no more than `ddof` valid entries gets `fill`, and no gradient."""

    def __init__(self, groups: Groups, counts: Array, fill: Any, ddof: float) -> None:
        super().__init__(groups)
        self.counts, self.fill, self.ddof = counts, fill, ddof  # `counts` are of valid entries.

    @cached_property
    def valid(self) -> Array:
        """Which groups have enough valid entries."""
        return library_of(self.counts).asarray(self.counts > self.ddof)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or (kept is vars(self).get("valid") and not self.ddof):
            return self.groups.valid
        return mask_and(self.groups.valid, self.groups.spread(kept))


class Summary(GroupReduction):
    """A statistic that the kernels compute, such as "sum", "var" or "max"."""

    _scales: Array | None = None  # Of groups whose squares would have left the range.

    def __init__(
        self, name: str, groups: Groups, counts: Any, fill: Any = 0, ddof: float = 0
    ) -> None:
        super().__init__(groups, counts, fill, ddof)
        self.name = name
        self.fresh = self.drops or name not in ("sum", "mean")

    @staticmethod
    def run(
        name: str, groups: Groups, x: Array, fill: Any = 0, ddof: float = 0
    ) -> tuple["Summary", Array]:
        """Return the operation and its result. One pass also finds the counts for the gradient."""
        found = reduce_in_range(name, groups, x, fill, ddof, count=True)
        op = Summary(name, groups, found.counts, fill, ddof)
        op._scales = found.scales
        return op, found.values

    def forward(self, x: Array) -> Array:
        return reduce_in_range(self.name, self.groups, x, self.fill, self.ddof, count=False).values

    def saves(self, index: int) -> tuple[int, ...]:
        return () if self.name in ("sum", "mean") else (0,)

    def group_vjp(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        if saved:
            x_grad = gradient_in_range(self.name, groups, saved[0], grad, self.ddof, self._scales)
            if self.ddof and groups.valid is None:  # Nothing hides a NaN result, so it shows.
                x_grad += groups.spread(np.zeros_like(grad) / (self.counts > self.ddof))
            return x_grad
        if self.name == "mean":  # A count may be too large for float16.
            grad = (grad.astype(np.float64) / self.counts).astype(grad.dtype)
        return groups.filled(groups.spread(grad), 0)


class Total(Summary):
    """The sum, mean or logsumexp of slices in which nothing is hidden. Most graphs have some."""

    groups: AxisGroups

    def __init__(self, name: str, groups: AxisGroups) -> None:
        super().__init__(name, groups, groups.length)
        self._aligned = tuple(1 if i in groups.axes else n for i, n in enumerate(groups.shape))

    def forward(self, x: Array) -> Array:
        return reduce_all(self.name, x, self.groups.axes, self.groups.keepdims)

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        if saved:
            return self.groups.reduce_gradient(self.name, saved[0], grad, 0)
        if self.name == "mean":
            if grad.itemsize == 2:
                return super().vjp(index, grad, shape)
            grad = grad / self.counts
        return broadcast(library().asarray(grad).reshape(self._aligned), shape)
