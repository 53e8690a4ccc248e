"""Statistics of rolling windows."""

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from fastgrad.backend import Array, cached_property
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.launch.series import Lines, Window
from fastgrad.backend.layout.axes import degrees_of_freedom
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.ops.arguments import entry_count, one_of
from fastgrad.ops.base import bare, bind, is_array
from fastgrad.ops.rearranging import BinSums
from fastgrad.ops.series.base import Statistic, float64_where
from fastgrad.ops.ufuncs import cusp

ROLLING = "sum", "mean", "var", "std", "min", "max", "median", "count"


class Rolling(Statistic):
    """A statistic of each entry's window."""

    def __init__(
        self,
        groups: AxisGroups,
        fill: float,
        window: int,
        op: str,
        min_count: int | None = None,
        center: bool = False,
        ddof: float = 0,
    ) -> None:
        super().__init__(groups, fill)
        size, self.statistic = entry_count("window", window, 1), one_of(op, "op", *ROLLING)
        self.name, self.ddof = f"rolling {op}", degrees_of_freedom(ddof, None)
        self.least = size if min_count is None else entry_count("min_count", min_count, 0)
        if self.least > size:
            raise ValueError(f"min_count is {min_count}, but a window has only {window} entries.")
        if self.ddof and op not in ("var", "std"):
            raise ValueError(f"ddof is for 'var' and 'std', not {op!r}; leave it out.")
        if op not in ("sum", "count"):
            self.least = max(self.least, math.floor(self.ddof) + 1)
        ahead = (size - 1) // 2 if center else 0
        self.window = Window(size - 1 - ahead, ahead)

    def compute(self, x: Array) -> Array:
        if self.statistic == "count":
            return self._lines(x).counts(self.window, self.least, self.fill, x)
        return self._lines(x).rolling(
            self.statistic, x, self.window, self.least, self.fill, self.ddof
        )

    @cached_property
    def present(self) -> Array:
        return broadcast_mask(self._count(self.window) >= self.least, self.groups.shape)

    def saves(self, index: int) -> tuple[int, ...]:
        return () if self.statistic in ("sum", "mean") else (0,)

    def reach(self, kept: Array) -> Array:
        return Lines(kept, self.axis, kept).counts(Window(*self.window[::-1])) > 0

    def pull(self, grad: Any, counted: Array, *saved: Any) -> Any:
        if self.statistic == "sum":
            return self._spread(grad)
        if self.statistic in ("min", "max", "median"):
            return self._to_sources(grad, bare(saved[0]))
        grad = float64_where(counted, grad / (self._count(self.window) - self.ddof))
        if self.statistic == "mean":
            return self._spread(grad)
        (x,), corner = saved, 0
        if self.statistic == "var":
            grad, std = 2 * grad, np.sqrt(self.compute(bare(x)))
        else:
            std = bind(x, self)
            grad = float64_where(counted & (bare(std) != 0), grad / std)
            if not is_array(x):  # One entry's deviation stays 0.
                is_flat = counted & (bare(std) == 0) & (self._count(self.window) > 1)
                corner = cusp(float64_where(self.reach(is_flat), x))
        mean = float64_where(counted, bind(x, self._mean()))
        if not (counted & (bare(std) > 0) & (abs(bare(mean)) > bare(std) * 2.0**16)).any():
            return x * self._spread(grad) - self._spread(grad * mean) + corner
        for own, centres in self._centres(bare(x), bare(mean)):  # Or those two would cancel.
            part, near = float64_where(counted & own, grad), x - centres
            mean = float64_where(counted & own, bind(near, self._mean()))
            corner = corner + (near * self._spread(part) - self._spread(part * mean))
        return corner

    def _centres(self, x: Array, means: Array) -> Iterator[tuple[Array, Array]]:
        """Yield four sets of windows, each with centres that are constant and near in any of them.

        A window holds one multiple of its size, its anchor, and so the valid entry before that or
        the one after. The windows of every other anchor do not overlap.
        """
        last, places = self.groups.length - 1, self._positions().astype(np.int64)
        back, ahead = (min(reach, last) for reach in self.window)
        size, lines = back + ahead + 1, Lines(x, self.axis, self._valid() & np.isfinite(x))
        sides = [lines.latest(x, reverse, math.inf, 0) for reverse in (False, True)]
        for odd in (0, 1):
            anchors = (places + (1 - odd) * size) // (2 * size) * (2 * size) + odd * size
            anchors = np.minimum(anchors, last).reshape(-1)
            before, after = (np.take(side, anchors, self.axis) for side in sides)
            own = (places + ahead) // size % 2 == odd
            is_nearer = abs(means - before) <= abs(means - after)
            yield own & is_nearer, before
            yield own & ~is_nearer, after

    def _mean(self) -> Self:
        mean = copy.copy(self)
        mean.statistic, mean.ddof = "mean", 0
        return mean

    def _spread(self, grad: Any) -> Any:
        """Give each entry the sum over the windows that hold it."""
        total = Rolling(self.groups.under(None), 0, 1, "sum", 0)
        total.window = Window(*self.window[::-1])
        return bind(grad, total)

    def _to_sources(self, grad: Any, x: Array) -> Any:
        """Add each result's gradient to the entry that it is, or half to each of a median's two."""
        sources = self._lines(x).sources(self.statistic, x, self.window, self.least)
        own = library().arange(x.size).reshape(x.shape)
        step = math.prod(x.shape[self.axis + 1 :])
        parts = [bind(grad, BinSums((own + step * ahead,), (x.size,))) for ahead in sources]
        return (parts[0] if len(parts) == 1 else (parts[0] + parts[1]) / 2).reshape(x.shape)
