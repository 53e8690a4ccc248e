"""What the normalising layers share."""

import math
import weakref
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.launch.norms import Norm, standardize, standardize_gradient
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import any_along, broadcast_mask
from fastgrad.ops.base import Op

_FAR = 2.0**300


class Standardize(Op):
    """Scales the last axes to unit variance, multiplies by a weight and adds a bias.

    The weight and the bias are numbers or have the shape `parameters`, which has one length for
    each normalised axis. The first such axis is split into `norm.groups` groups.
    """

    fresh = True

    def __init__(self, name: str, parameters: Shape, norm: Norm, x: Array) -> None:
        self.name, self.parameters, self.norm = name, parameters, norm
        self._rescaling = self._find_rescaling(x)
        self._latest: tuple[Any, list[Array]] = lambda: None, []

    def as_rows(self, shape: Shape) -> Shape:
        """Return the shape in which each row is standardised on its own."""
        first, groups = -len(self.parameters), self.norm.groups
        return *shape[:first], groups, math.prod(shape[first:]) // groups

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        return standardize(self.norm, self.parameters, self.in_range(x), weight, bias)

    @np.errstate(all="ignore")
    def _find_rescaling(self, x: Array) -> tuple[Array, Array] | None:
        """Return a shift and a scale for each row, if squares may leave the range of float64.

        Neither changes the result. A row that is scaled down still dwarfs `epsilon`.
        """
        if x.dtype != np.float64 or not x.size:
            return None
        may_scale_up = not self.norm.epsilon
        test_first = not (may_scale_up or on_device(x))  # The test would wait for a device.
        if test_first and reduce_all("sum_squares", x, tuple(range(x.ndim))) < _FAR**3:
            return None
        rows = x.reshape(self.as_rows(x.shape)) / 2  # A difference of halves cannot overflow.
        shifts = rows[..., :1] if self.norm.centred else np.zeros_like(rows[..., :1])
        peaks = np.abs(rows - shifts).max(-1, keepdims=True)
        scales = np.where((peaks < 1 / _FAR) & may_scale_up, _FAR**2, 1.0)
        for power in (1, 2):
            scales = np.where(peaks > _FAR ** (power + 0.5), _FAR**-power, scales)
        return 2 * shifts, scales

    def in_range(self, x: Any) -> Any:
        """Return `x`, an array or a tensor, with its rows rescaled so that their squares fit."""
        if self._rescaling is None:
            return x
        shifts, scales = self._rescaling
        rows, down = x.reshape(self.as_rows(x.shape)), np.minimum(scales, 1)
        return ((rows * down - shifts * down) * np.maximum(scales, 1)).reshape(x.shape)

    def moved_back(self, grad: Any) -> Any:
        """Return the input's gradient, given that of `in_range`."""
        if self._rescaling is None:
            return grad
        return (grad.reshape(self.as_rows(grad.shape)) * self._rescaling[1]).reshape(grad.shape)

    def saves(self, index: int) -> tuple[int, ...]:
        return 0, 1

    def vjp(self, index: int, grad: Array, shape: Shape, x: Array, weight: Any) -> Array:
        last_grad, sums = self._latest
        if index == 0 or last_grad() is not grad:  # One pass serves all three inputs.
            inputs = self.in_range(x), weight, grad
            part, *sums = standardize_gradient(self.norm, self.parameters, *inputs)
            self._latest = weakref.ref(grad), sums
        return sums[index - 1].copy() if index else self.moved_back(part)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or index:
            return kept
        rows = kept.reshape(self.as_rows(shape))
        return broadcast_mask(any_along(rows, (rows.ndim - 1,)), rows.shape).reshape(shape)

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        (x, weight), read = saved, self.reads(index, kept, shape)
        if index == 2:
            return grad, read
        if index == 0:
            assert kept is not None  # This operation drops nothing by itself.
            part = self.vjp(0, select(kept, grad * weight), shape, x, 1)
            return select(broadcast_mask(read, shape), part), read
        part = standardize(self.norm, self.parameters, self.in_range(x), grad.dtype.type(1), 0)
        part *= grad
        return part if kept is None else select(kept, part), read
