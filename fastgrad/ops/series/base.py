"""What the operations along one axis share."""

import copy
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.groups.rescaling import SERIES_SCALES, has_far, series_in_range
from fastgrad.backend.launch.select import select
from fastgrad.backend.launch.series import Lines, Window
from fastgrad.backend.layout.axes import reduced_axes
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.ops.arguments import is_integer
from fastgrad.ops.base import bare, bind, is_array
from fastgrad.ops.scans import Scan

DEGREES = {"std": 1, "var": 2}


def along(shape: Shape, axis: int, mask: Any) -> AxisGroups:
    """Return the lines along `axis` as groups."""
    if not is_integer(axis):
        raise TypeError(f"This function runs along one axis, an integer, but got {axis!r}.")
    return AxisGroups(shape, reduced_axes(len(shape), axis)[0], mask=mask)


def float64_where(mask: Array | None, values: Any) -> Any:
    """Return an array or a tensor in float64, with zeros where `mask` is False."""
    values = values.astype(np.float64, copy=False)
    if mask is None:
        return values
    return select(mask, values) if is_array(values) else np.where(mask, values, 0)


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
        return self.pull(
            float64_where(counted, grad), counted, *(float64_where(read, x) for x in saved)
        )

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
            part = float64_where(
                read, unscaled.gradient(grad, own, read, float64_where(read, x) * scale)
            )
            total = total + (part / scale if self.statistic == "var" else part)
        return total

    def _has_squares(self) -> bool:
        return self.rescales and self.statistic in DEGREES

    def _in_range(self, x: Array) -> tuple[Array, Array | None]:
        return series_in_range(self.compute, DEGREES[self.statistic], x, self.groups.mask)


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
