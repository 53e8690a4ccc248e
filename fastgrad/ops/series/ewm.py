"""Exponentially weighted statistics."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, cached_property
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.launch.series import LEAST_DECAY, Window
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.ops.arguments import ENDLESS, is_real, one_of
from fastgrad.ops.base import bare, bind, is_array
from fastgrad.ops.series.base import Statistic, float64_where
from fastgrad.ops.ufuncs import cusp


def _too_wide() -> None:
    raise OverflowError(
        "This weighted variance follows an entry that is too large beside the others for float64 "
        "to hold their squares and weights together; hide that outlier."
    )


class Ewm(Statistic):
    """A statistic of all entries so far, whose weights fall by a part `alpha` at each step."""

    def __init__(self, groups: AxisGroups, fill: float, alpha: float, op: str) -> None:
        super().__init__(groups, fill)
        if not is_real(alpha):
            raise TypeError(f"alpha must be a number, but got {type(alpha).__name__}.")
        if not 0 < float(alpha) <= 1:
            raise ValueError(
                f"alpha must be above 0 and at most 1, but got {alpha}. For a span, pass "
                "2 / (span + 1)."
            )
        self.statistic = one_of(op, "op", "mean", "var", "std")
        self.decay: float = 1 - float(alpha)
        self.least: float = 1 if op == "mean" else 2 if self.decay else math.inf
        self.name = f"ewm {op}"

    def compute(self, x: Array) -> Array:
        lines = self._lines(x)
        if self.statistic == "mean" and not self.decay:  # No weight is left, even for an infinity.
            return lines.latest(x if x.dtype.kind == "f" else x * 1.0, False, math.inf, self.fill)
        return lines.weighted(self.statistic, x, self.decay, self.least, self.fill)

    def _in_range(self, x: Array) -> tuple[Array, Array | None]:
        result, scales = super()._in_range(x)
        if scales is not None:
            # An entry is never forgotten, so its weight or the others' squares may underflow.
            peaks = self.groups.reduce("max", np.where(np.isfinite(x), abs(x), 0)).values
            least = np.maximum(self.groups.spread(peaks) * 2.0**-500, 2.0**150)
            roots = np.sqrt(abs(result)) if self.statistic == "var" else result
            checks.require(~((scales < 1) & (roots < least)).any(), _too_wide)
        return result, scales

    @cached_property
    def present(self) -> Array:
        return broadcast_mask(self._count(Window(ENDLESS, 0)) >= self.least, self.groups.shape)

    def saves(self, index: int) -> tuple[int, ...]:
        return () if self.statistic == "mean" else (0,)

    def reach(self, kept: Array) -> Array:
        factors = broadcast_mask(None, kept.shape) if self.decay else ~self._valid()
        return self._run_back(kept, factors) > 0

    def pull(self, grad: Any, counted: Array, *saved: Any) -> Any:
        # At each step, a part `old` of the weight stays with the past and `new` goes to the entry.
        valid = self._valid()
        past = np.roll(
            self._run(valid, library().full(valid.shape, self.decay, float)), 1, self.axis
        )
        past = past * (self.decay * (self._positions() > 0))
        if saved:
            past = np.maximum(past, LEAST_DECAY * (self._count(Window(ENDLESS, 0)) > 1))
        old, new = np.where(valid, past / (past + 1), 1), float64_where(valid, 1 / (past + 1))
        if not saved:
            return self._run_back(grad, old) * new
        # The variance is `spread / pairs`, where `spread = old * (spread + new * jump**2)`.
        (x,), corner = saved, 0
        if self.statistic == "std":
            std = bind(x, self)
            grad = float64_where(counted & (bare(std) != 0), grad / (2 * std))
            if not is_array(x):
                corner = cusp(float64_where(self.reach(counted & (bare(std) == 0)), x))
        pairs = self._run(2 * old * new, old * old)
        # Steps between valid entries, unlike their mean, lose nothing far from zero.
        step = float64_where(valid & (old > 0), x - np.roll(self._run(x, ~valid), 1, self.axis))
        jump = step + np.roll(self._run(step * old, old), 1, self.axis)
        to_spread = self._run_back(float64_where(counted, grad / pairs), old) * (2 * old * new)
        to_jump = float64_where(self.reach(counted) & (old * new > 0), to_spread * jump)
        return to_jump - self._run_back(np.roll(to_jump, -1, self.axis), old) * new + corner
