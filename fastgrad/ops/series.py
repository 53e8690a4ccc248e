"""Rolling windows, exponential weights and filled gaps: operations along one axis.

Each gradient is made of NumPy calls and of other operations here, so it runs on tensors too.
"""

import copy
import math
import numbers
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.groups.rescaling import SERIES_SCALES, has_far, series_in_range
from fastgrad.backend.launch.select import select
from fastgrad.backend.launch.series import LEAST_DECAY, Lines, Window
from fastgrad.backend.layout.axes import degrees_of_freedom, reduced_axes
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.ops.base import bare, bind, is_array
from fastgrad.ops.rearranging import BinSums
from fastgrad.ops.scans import Scan
from fastgrad.ops.ufuncs import cusp

ROLLING = "sum", "mean", "var", "std", "min", "max", "median", "count"
_DEGREES = {"std": 1, "var": 2}
_ENDLESS = 2**62  # Entries: more than any axis has.


def along(shape: Shape, axis: int, mask: Any) -> AxisGroups:
    """Return the lines along `axis` as groups."""
    if not _is_integer(axis):
        raise TypeError(f"This function runs along one axis, an integer, but got {axis!r}.")
    return AxisGroups(shape, reduced_axes(len(shape), axis)[0], mask=mask)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_integer(value: Any) -> bool:
    return _is_real(value) and isinstance(value, numbers.Integral)


def _entries(name: str, value: Any, least: int) -> int:
    if not _is_integer(value):
        raise TypeError(f"{name} must be a whole number of entries, but got {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return min(int(value), _ENDLESS)


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def _only(mask: Array | None, values: Any) -> Any:
    """Return an array or a tensor in float64, with zeros where `mask` is False."""
    values = values.astype(np.float64, copy=False)
    if mask is None:
        return values
    return select(mask, values) if is_array(values) else np.where(mask, values, 0)


def _too_wide() -> None:
    raise OverflowError(
        "This weighted variance follows an entry that is too large beside the others for float64 "
        "to hold their squares and weights together; hide that outlier."
    )


class Series(Scan):
    """A result for each entry. One that is missing is `fill`, and passes on no gradient."""

    groups: AxisGroups

    def __init__(self, groups: AxisGroups, fill: float) -> None:
        super().__init__(groups)
        self.axis, self.fill, self.drops = groups.axes[0], fill, True

    @property
    def present(self) -> Array:
        """Which results are not missing. The mask must not be NaN's rule."""
        raise NotImplementedError

    def pull(self, grad: Any, counted: Array, *saved: Any) -> Any:
        """Return the gradient, which for entries that no `counted` result reads may be anything.

        `grad` is 0 for the other results, and a saved input for those entries. Both are float64.
        """
        raise NotImplementedError

    def gradient(self, grad: Any, kept: Array | None, read: Array | None, *saved: Any) -> Any:
        """Return `pull` for what the backward pass holds."""
        counted = mask_and(self.present, kept)
        return self.pull(_only(counted, grad), counted, *(_only(read, x) for x in saved))

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array:
        return mask_and(self.groups.valid, self.reach(mask_and(self.present, kept)))

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array]:
        read = self.reads(index, kept, shape)
        return select(read, self.gradient(grad, kept, read, *saved)), read

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self.masked_vjp(index, grad, None, shape, *saved)[0]

    def _lines(self, x: Array) -> Lines:
        return Lines(x, self.axis, self.groups.mask)

    def _valid(self) -> Array:
        return broadcast_mask(self.groups.valid, self.groups.shape)

    def _count(self, window: Window) -> Array:
        """Return the number of valid entries in each window, in a shape that broadcasts."""
        valid = self.groups.valid
        return self._lines(self._positions() if valid is None else valid).counts(window)

    def _positions(self) -> Array:
        shape = [n if axis == self.axis else 1 for axis, n in enumerate(self.groups.shape)]
        return library().arange(self.groups.length).astype(np.float64).reshape(shape)

    def _run(self, terms: Any, factors: Array, reverse: bool = False) -> Any:
        return bind(terms, Recurrence(self.groups, factors, reverse))

    def _run_back(self, grad: Any, factors: Array, reverse: bool = False) -> Any:
        return bind(grad, Recurrence(self.groups, factors, reverse).adjoint())


class Statistic(Series):
    """A series whose variances and deviations are rescaled where their squares leave the range."""

    statistic: str
    rescales = True

    def compute(self, x: Array) -> Array:
        """Return the results, without rescaling."""
        raise NotImplementedError

    def forward(self, x: Array) -> Array:
        return self._in_range(x)[0] if self._has_squares() else self.compute(x)

    def gradient(self, grad: Any, kept: Array | None, read: Array | None, *saved: Any) -> Any:
        if not self._has_squares():
            return super().gradient(grad, kept, read, *saved)
        (x,), unscaled, total = saved, copy.copy(self), 0
        unscaled.rescales = False
        if not has_far(bare(x), self.groups.mask) or (scales := self._in_range(bare(x))[1]) is None:
            return unscaled.gradient(grad, kept, read, x)
        for scale in (1, *SERIES_SCALES):
            own = mask_and(scales == scale, kept)
            read = self.reads(0, own, x.shape)
            part = _only(read, unscaled.gradient(grad, own, read, _only(read, x) * scale))
            total = total + (part / scale if self.statistic == "var" else part)
        return total

    def _has_squares(self) -> bool:
        return self.rescales and self.statistic in _DEGREES

    def _in_range(self, x: Array) -> tuple[Array, Array | None]:
        return series_in_range(self.compute, _DEGREES[self.statistic], x, self.groups.mask)


class Recurrence(Scan):
    """`y[i] = x[i] + factors[i] * y[i - 1]`, or from the other end. Gradients are made of it."""

    name = "recurrence"
    groups: AxisGroups

    def __init__(self, groups: AxisGroups, factors: Array, reverse: bool) -> None:
        super().__init__(groups.under(None))
        self.axis, self.factors, self.reverse = groups.axes[0], factors, reverse

    def forward(self, x: Array) -> Array:
        return Lines(x, self.axis).recurrence(x, self.factors, self.reverse)

    def adjoint(self) -> "Recurrence":
        """Return the transposed operation. The factor that rolls round meets no term."""
        factors = np.roll(self.factors, 1 if self.reverse else -1, self.axis)
        return Recurrence(self.groups, factors, not self.reverse)

    def reach(self, kept: Array) -> Array:
        return Recurrence(self.groups, self.factors != 0, self.reverse).adjoint().forward(kept) > 0

    def group_vjp(self, groups: Any, grad: Array, *saved: Array) -> Array:
        return bind(grad, self.adjoint())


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
        size, self.statistic = _entries("window", window, 1), _one_of("op", op, ROLLING)
        self.name, self.ddof = f"rolling {op}", degrees_of_freedom(ddof, None)
        self.least = size if min_count is None else _entries("min_count", min_count, 0)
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
        grad = _only(counted, grad / (self._count(self.window) - self.ddof))
        if self.statistic == "mean":
            return self._spread(grad)
        (x,), corner = saved, 0
        if self.statistic == "var":
            grad, std = 2 * grad, np.sqrt(self.compute(bare(x)))
        else:
            std = bind(x, self)
            grad = _only(counted & (bare(std) != 0), grad / std)
            if not is_array(x):  # One entry's deviation stays 0.
                is_flat = counted & (bare(std) == 0) & (self._count(self.window) > 1)
                corner = cusp(_only(self.reach(is_flat), x))
        mean = _only(counted, bind(x, self._mean()))
        if not (counted & (bare(std) > 0) & (abs(bare(mean)) > bare(std) * 2.0**16)).any():
            return x * self._spread(grad) - self._spread(grad * mean) + corner
        for own, centres in self._centres(bare(x), bare(mean)):  # Or those two would cancel.
            part, near = _only(counted & own, grad), x - centres
            mean = _only(counted & own, bind(near, self._mean()))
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


class Ewm(Statistic):
    """A statistic of all entries so far, whose weights fall by a part `alpha` at each step."""

    def __init__(self, groups: AxisGroups, fill: float, alpha: float, op: str) -> None:
        super().__init__(groups, fill)
        if not _is_real(alpha):
            raise TypeError(f"alpha must be a number, but got {type(alpha).__name__}.")
        if not 0 < float(alpha) <= 1:
            raise ValueError(
                f"alpha must be above 0 and at most 1, but got {alpha}. For a span, pass "
                "2 / (span + 1)."
            )
        self.statistic = _one_of("op", op, ("mean", "var", "std"))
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
        return broadcast_mask(self._count(Window(_ENDLESS, 0)) >= self.least, self.groups.shape)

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
            past = np.maximum(past, LEAST_DECAY * (self._count(Window(_ENDLESS, 0)) > 1))
        old, new = np.where(valid, past / (past + 1), 1), _only(valid, 1 / (past + 1))
        if not saved:
            return self._run_back(grad, old) * new
        # The variance is `spread / pairs`, where `spread = old * (spread + new * jump**2)`.
        (x,), corner = saved, 0
        if self.statistic == "std":
            std = bind(x, self)
            grad = _only(counted & (bare(std) != 0), grad / (2 * std))
            if not is_array(x):
                corner = cusp(_only(self.reach(counted & (bare(std) == 0)), x))
        pairs = self._run(2 * old * new, old * old)
        # Steps between valid entries, unlike their mean, lose nothing far from zero.
        step = _only(valid & (old > 0), x - np.roll(self._run(x, ~valid), 1, self.axis))
        jump = step + np.roll(self._run(step * old, old), 1, self.axis)
        to_spread = self._run_back(_only(counted, grad / pairs), old) * (2 * old * new)
        to_jump = _only(self.reach(counted) & (old * new > 0), to_spread * jump)
        return to_jump - self._run_back(np.roll(to_jump, -1, self.axis), old) * new + corner


class FillGaps(Series):
    """Gives each hidden entry the valid one before it, the one after it, or a point between."""

    name = "fill_gaps"

    def __init__(self, groups: AxisGroups, fill: float, method: str, limit: int | None) -> None:
        super().__init__(groups, fill)
        self.method = _one_of("method", method, ("forward", "backward", "linear"))
        self.limit = _ENDLESS if limit is None else _entries("limit", limit, 1)

    def forward(self, x: Array) -> Array:
        return self._filled(x, self.fill if x.dtype.kind == "f" or self.method == "linear" else 0)

    @cached_property
    def present(self) -> Array:
        return self._filled(np.ones_like(self._valid(), np.float32), 0) > 0

    def reach(self, kept: Array) -> Array:
        return self.pull(_only(None, kept), kept) > 0

    def pull(self, grad: Any, counted: Array, *saved: Any) -> Any:
        hidden = ~self._valid()
        if self.method != "linear":
            return self._run_back(grad, hidden, self.method == "backward")
        behind, ahead = (self._run(hidden, hidden, reverse) for reverse in (False, True))
        part = behind / np.maximum(behind + ahead, 1)
        later = self._run_back(_only(hidden, grad * part), hidden, True)
        return self._run_back(grad * (1 - part), hidden) + later

    def _filled(self, x: Array, fill: float) -> Array:
        if self.method == "linear":
            return self._lines(x).interpolated(x, self.limit, fill)
        return self._lines(x).latest(x, self.method == "backward", self.limit, fill)
