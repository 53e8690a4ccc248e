"""Reductions over any axes, with any strides."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Hidden, Statistic
from fastgrad.backend.choice import kernels_for, library_of
from fastgrad.backend.memory import Shape, Strides, inverse_order, memory_order
from fastgrad.kernels import interface

# Up to this size the array library is done before a kernel is launched, let alone compiled.
_SMALL = 1024


class Reduced(NamedTuple):
    """A statistic of each slice, and the number of valid entries behind it if that was wanted."""

    values: Array
    counts: Array


def result_dtype(statistic: Statistic, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype that NumPy gives this statistic. Squares need the range of float64."""
    if statistic == "sum_squares":
        return np.dtype(np.float64)
    if dtype.kind == "f":
        return dtype
    if statistic == "sum":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    return np.dtype(np.float64)


def reduce(
    statistic: Statistic,
    values: Array,
    mask: Array | Hidden,
    axes: tuple[int, ...],
    *,
    keepdims: bool = False,
    fill: Any = 0,
    ddof: float = 0,
    count: bool = False,
) -> Reduced:
    """Reduce `values` over `axes`, skipping what `mask` hides, without copying either.

    A mask has the shape of `values`. Slices with no more than `ddof` valid entries get `fill`.
    """
    xp = library_of(values)
    dtype = result_dtype(statistic, values.dtype)
    masked = not isinstance(mask, Hidden)
    plan = _plan(values.shape, values.strides, getattr(mask, "strides", None), axes, keepdims)

    # Kernels write float16 results wide, to be rounded once, and all integer sums as int64.
    wide = np.dtype(np.float64) if dtype == np.float16 else dtype
    written = np.dtype(np.int64) if dtype.kind == "u" else wide
    fill = wide.type(fill)
    if values.size:
        out = xp.empty(plan.slices, wide)
        counts = xp.empty(plan.slices, np.int64) if count else None
        slices = interface.Slices(
            plan.arrange(values), plan.arrange(mask) if masked else mask, plan.kept
        )
        kernels_for(values).reduce(
            statistic, slices, out.view(written), counts, fill.view(written), ddof
        )
    else:
        out = xp.full(plan.slices, fill, wide)
        counts = xp.zeros(plan.slices, np.int64)
    if wide != dtype:
        with np.errstate(over="ignore"):
            out = out.astype(dtype)
    return Reduced(plan.restore(out), plan.restore(counts) if count else None)


def reduce_all(
    statistic: Statistic,
    values: Array,
    axes: tuple[int, ...],
    keepdims: bool = False,
    ddof: float = 0,
) -> Array:
    """Reduce with nothing hidden. Unlike NumPy's, this sum is accurate along every axis."""
    if 0 < values.size <= _SMALL:
        result = _without_kernel(statistic, values, axes, keepdims, ddof)
        return result.astype(result_dtype(statistic, values.dtype), copy=False)
    fill = 0 if statistic in ("sum", "sum_squares") else np.nan
    return reduce(
        statistic, values, Hidden.NOTHING, axes, keepdims=keepdims, fill=fill, ddof=ddof
    ).values


def _without_kernel(
    statistic: Statistic, values: Array, axes: tuple[int, ...], keepdims: bool, ddof: float
) -> Array:
    if statistic == "sum":
        return values.sum(axes, np.float64 if values.dtype.kind == "f" else None, keepdims=keepdims)
    wide, count = values.astype(np.float64), math.prod(values.shape[axis] for axis in axes)
    if statistic == "mean":
        return wide.sum(axes, keepdims=keepdims) / count
    if statistic == "sum_squares":
        return (wide * wide).sum(axes, keepdims=keepdims)
    for _ in range(2):  # The second round removes the first mean's rounding error.
        wide -= wide.sum(axes, keepdims=True) / count
    divisor = count - ddof if count > ddof else math.nan
    variance = (wide * wide).sum(axes, keepdims=keepdims) / divisor
    return np.sqrt(variance) if statistic == "std" else variance


def sum_to(grad: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape` by summing."""
    lead = grad.ndim - len(shape)
    axes = tuple(i for i, n in enumerate(grad.shape) if i < lead or n != shape[i - lead])
    return (reduce_all("sum", grad, axes) if axes else grad).reshape(shape)


class _Plan(NamedTuple):
    order: list[int]  # Kept axes, then reduced ones, each in memory order.
    merged: Shape
    kept: int
    slices: int
    stored: Shape  # The result's shape in memory order.
    unsort: list[int]
    result: Shape

    def arrange(self, array: Array) -> Array:
        return array.transpose(self.order).reshape(self.merged)

    def restore(self, flat: Array) -> Array:
        return flat.reshape(self.stored).transpose(self.unsort).reshape(self.result)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: Shape,
    strides: Strides,
    mask_strides: Strides | None,
    axes: tuple[int, ...],
    keepdims: bool,
) -> _Plan:
    kept = memory_order(strides, [axis for axis in range(len(shape)) if axis not in axes])
    reduced = memory_order(strides, axes)
    both = (strides, mask_strides or strides)
    outer, inner = _merge(kept, shape, both), _merge(reduced, shape, both)
    stored = tuple(shape[axis] for axis in kept)
    result = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
    return _Plan(
        kept + reduced,
        outer + inner,
        len(outer),
        math.prod(stored),
        stored,
        inverse_order(kept),
        result,
    )


def _merge(axes: list[int], shape: Shape, all_strides: tuple[Strides, ...]) -> Shape:
    """Return the lengths of `axes`, with neighbours joined where no array has a gap between."""
    lengths: list[int] = []
    last = -1
    for axis in (axis for axis in axes if shape[axis] != 1):
        if lengths and all(s[last] == s[axis] * shape[axis] for s in all_strides):
            lengths[-1] *= shape[axis]
        else:
            lengths.append(shape[axis])
        last = axis
    return tuple(lengths) or (1,)
