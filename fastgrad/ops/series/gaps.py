"""Filling gaps from the valid entries beside them."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, cached_property
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.ops.arguments import ENDLESS, entry_count, one_of
from fastgrad.ops.series.base import Series, float64_where


class FillGaps(Series):
    """Gives each hidden entry the valid one before it, the one after it, or a point between."""

    name = "fill_gaps"

    def __init__(self, groups: AxisGroups, fill: float, method: str, limit: int | None) -> None:
        super().__init__(groups, fill)
        self.method = one_of(method, "method", "forward", "backward", "linear")
        self.limit = ENDLESS if limit is None else entry_count("limit", limit, 1)

    def forward(self, x: Array) -> Array:
        return self._filled(x, self.fill if x.dtype.kind == "f" or self.method == "linear" else 0)

    @cached_property
    def present(self) -> Array:
        return self._filled(np.ones_like(self._valid(), np.float32), 0) > 0

    def reach(self, kept: Array) -> Array:
        return self.pull(float64_where(None, kept), kept) > 0

    def pull(self, grad: Any, counted: Array, *saved: Any) -> Any:
        hidden = ~self._valid()
        if self.method != "linear":
            return self._run_back(grad, hidden, self.method == "backward")
        behind, ahead = (self._run(hidden, hidden, reverse) for reverse in (False, True))
        part = behind / np.maximum(behind + ahead, 1)
        later = self._run_back(float64_where(hidden, grad * part), hidden, True)
        return self._run_back(grad * (1 - part), hidden) + later

    def _filled(self, x: Array, fill: float) -> Array:
        if self.method == "linear":
            return self._lines(x).interpolated(x, self.limit, fill)
        return self._lines(x).latest(x, self.method == "backward", self.limit, fill)
