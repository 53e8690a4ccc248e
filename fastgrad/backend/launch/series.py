"""Rolling windows, exponential weights and filled gaps, along one axis of any array."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.floats import working_dtype
from fastgrad.backend.launch.reduce import narrowed, result_dtype
from fastgrad.backend.layout.memory import inverse_order, memory_order
from fastgrad.backend.layout.slicing import kernels_by_size
from fastgrad.kernels.formulas import sweeps

LEAST_DECAY = sweeps.LEAST_DECAY
_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)


class Window(NamedTuple):
    """How many entries a window holds before its own, and after it."""

    back: int
    ahead: int


class Lines:
    """The lines along `axis` of arrays that are shaped like `model`. Results lie as it does.

    `mask` hides entries. A result that has fewer than `least` valid entries is `fill`.
    """

    def __init__(self, model: Array, axis: int, mask: Array | Hidden = Hidden.NOTHING) -> None:
        self._xp, self._order = library_of(model), memory_order(model.strides, range(model.ndim))
        self._stored = tuple(model.shape[i] for i in self._order)
        at = self._order.index(axis)
        before, (length, *after) = self._stored[:at], self._stored[at:]
        self._shape: Shape = math.prod(before), length, math.prod(after)
        self._mask = None if isinstance(mask, Hidden) else self._arranged(mask, np.dtype(bool))
        self._skips_nan = mask is Hidden.NAN

    def counts(
        self, window: Window, least: int = 0, fill: float = 0, x: Array | None = None
    ) -> Array:
        """Return the valid entries in each window as float64. Only NaN's rule needs `x`."""
        inputs = [self._real(x)] if x is not None and self._skips_nan else []
        sweep = sweeps.count(*(array.dtype for array in inputs))
        return self._restored(self._rolled(sweep, inputs, window, (least, fill), _FLOAT)[0])

    def rolling(
        self, name: str, x: Array, window: Window, least: int, fill: float, ddof: float = 0
    ) -> Array:
        """Return a reducer's statistic of each window, or its "median"."""
        real = self._real(x)
        if name == "median":
            out = self._medians(real, window, least, fill, self._room(1, real.dtype))
        else:
            sweep = sweeps.statistic(name, real.dtype, sum(self._clipped(window)) < sweeps.SHORT)
            out = self._rolled(sweep, [real], window, (least, fill, ddof), real.dtype)
        return self._result(out, x)

    def sources(self, name: str, x: Array, window: Window, least: int) -> list[Array]:
        """Return how far ahead a window's "max" or "min" lies, or both entries of its "median"."""
        real = self._real(x)
        if name == "median":
            out = self._medians(real, window, least, 0, self._room(2, _INTEGER))
        else:
            sweep = sweeps.statistic(f"arg{name}", real.dtype, True)
            out = self._rolled(sweep, [real], window, (least, 0, 0), _INTEGER)
        return [self._restored(out[i]) for i in range(len(out))]

    def weighted(self, name: str, x: Array, decay: float, least: float, fill: float) -> Array:
        """Return the exponentially weighted "mean", "var" or "std"."""
        real = self._real(x)
        sweep = sweeps.weighted(name, real.dtype)
        return self._result(self._run(sweep, [real], (least, fill, decay), False, real.dtype), x)

    def latest(self, x: Array, reverse: bool, limit: float, fill: float) -> Array:
        """Return the last valid entry, or if `reverse` the next, if it is within `limit`."""
        wide = self._real(x) if x.dtype.kind == "f" else self._arranged(x, _INTEGER)
        out = self._run(sweeps.latest(wide.dtype), [wide], (limit, fill), reverse, wide.dtype)
        return self._restored(narrowed(out[0], x.dtype))

    def interpolated(self, x: Array, limit: float, fill: float) -> Array:
        """Return `x` with straight lines across its gaps, for up to `limit` entries of each."""
        real = self._real(x)
        dtype = real.dtype
        following = self._run(sweeps.latest(dtype, True), [real], (math.inf, math.nan), True, dtype)
        inputs = [real, following[0], following[1]]
        out = self._run(sweeps.interpolation(dtype), inputs, (limit, fill), False, dtype)
        return self._result(out, x)

    def recurrence(self, terms: Array, factors: Array, reverse: bool) -> Array:
        """Return `y[i] = terms[i] + factors[i] * y[i - 1]` in float64; if `reverse`, `y[i + 1]`."""
        inputs = [self._arranged(array, _FLOAT) for array in (terms, factors)]
        return self._restored(self._run(sweeps.recurrence(), inputs, (), reverse, _FLOAT)[0])

    def _rolled(
        self, sweep: Any, inputs: list[Array], window: Window, numbers: Sequence[float], dtype: Any
    ) -> Array:
        out = self._room(len(sweep.finish.outputs), dtype)
        if out.size:
            given = sweep, inputs, self._mask, self._numbers(*numbers), *self._clipped(window)
            kernels_by_size(out[0]).rolling(*given, out)
        return out

    def _run(
        self, sweep: Any, inputs: list[Array], numbers: Sequence[float], reverse: bool, dtype: Any
    ) -> Array:
        out = self._room(len(sweep.finish.outputs), dtype)
        if out.size:
            given = sweep, inputs, self._mask, self._numbers(*numbers), reverse
            kernels_by_size(out[0]).running(*given, out)
        return out

    def _medians(self, x: Array, window: Window, least: int, fill: float, out: Array) -> Array:
        if out.size:
            given = x, self._mask, self._numbers(least, fill), *self._clipped(window)
            kernels_by_size(x).rolling_median(*given, out)
        return out

    def _numbers(self, *numbers: float) -> tuple[float, ...]:
        return tuple(map(float, (self._skips_nan, *numbers)))

    def _clipped(self, window: Window) -> Window:
        return Window(*(min(reach, self._shape[1] - 1) for reach in window))

    def _real(self, x: Array) -> Array:
        return self._arranged(x, working_dtype(x) if x.dtype.kind == "f" else _FLOAT)

    def _arranged(self, x: Array, dtype: np.dtype[Any]) -> Array:
        return self._xp.ascontiguousarray(x.transpose(self._order), dtype).reshape(self._shape)

    def _room(self, results: int, dtype: np.dtype[Any]) -> Array:
        return pool.empty(self._xp, (results, *self._shape), dtype)

    def _result(self, out: Array, x: Array) -> Array:
        return self._restored(narrowed(out[0], result_dtype("mean", x.dtype)))

    def _restored(self, out: Array) -> Array:
        return out.reshape(self._stored).transpose(inverse_order(self._order))
