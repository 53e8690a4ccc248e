"""Reductions over any axes, with any strides, and their gradients."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import STATISTICS, Array, Hidden, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.axes import broadcast_axes
from fastgrad.backend.layout.slicing import Operands, SliceCall, empty_entries, slice_call
from fastgrad.kernels.interface import Kernels, Slices

_WIDE = np.dtype(np.float64)


class Reduced(NamedTuple):
    """A statistic of each slice, and the number of valid entries behind it if that was wanted."""

    values: Array
    counts: Any  # An array, one number for all, or None.


@functools.cache
def result_dtype(statistic: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of a statistic of such entries."""
    return STATISTICS[statistic].dtype(dtype)


@functools.cache
def result_of_nothing(statistic: str, dtype: np.dtype[Any]) -> float:
    """Return a statistic of no entries: its identity, or else NaN if the result can hold that."""
    if (identity := STATISTICS[statistic].identity) is not None:
        return identity
    return math.nan if result_dtype(statistic, dtype).kind == "f" else 0


def written_as(dtype: np.dtype[Any], fill: Any) -> np.generic:
    """Return `fill` as kernels write results of `dtype`: integers as int64, and float16 wide."""
    if dtype.kind == "f":
        return np.float32(fill) if dtype.itemsize == 4 else np.float64(fill)
    return np.uint64(fill).view(np.int64) if dtype.kind == "u" else np.int64(fill)


def narrowed(out: Array, dtype: np.dtype[Any]) -> Array:
    """Return what a kernel wrote, rounded once to `dtype`."""
    if out.dtype == dtype:
        return out
    with np.errstate(over="ignore"):
        return out.view(dtype) if dtype == np.uint64 else out.astype(dtype)


def reduce(
    statistic: str,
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
    xp, dtype = library_of(values), result_dtype(statistic, values.dtype)
    call, valid = reduce_call(statistic, values, mask, axes, keepdims, ddof)
    plan, fill = call.plan, written_as(dtype, fill)
    if values.size:
        out = pool.empty(xp, (plan.size,), fill.dtype)
        counts: Any = xp.empty(plan.size, np.int64) if count else None
        call.run(values, valid, None, None, out, counts, fill)
    else:
        out = xp.full(plan.size, fill, fill.dtype)
        counts = xp.zeros(plan.size, np.int64)
    return Reduced(plan.restore(narrowed(out, dtype)), plan.restore(counts) if count else None)


def reduce_call(
    statistic: str,
    values: Array,
    mask: Array | Hidden,
    axes: tuple[int, ...],
    keepdims: bool,
    ddof: float,
) -> tuple[SliceCall, Array | None]:
    """Return the `slice_call` behind `reduce`."""
    call, positions = (_reduce, statistic, ddof), statistic.startswith("arg")
    return slice_call(call, axes, values, mask, keepdims=keepdims, c_order=positions)


def _reduce(kernels: Kernels, slices: Slices, arrays: Operands, statistic: str, ddof: float) -> Any:
    return kernels.reduce(statistic, slices, arrays.flat, arrays.counts, arrays.fill, ddof)


def _gradient(
    kernels: Kernels, slices: Slices, arrays: Operands, statistic: str, ddof: float
) -> Any:
    return kernels.reduce_gradient(statistic, slices, arrays.flat, arrays.out, ddof)


def reduce_gradient(
    statistic: str,
    values: Array,
    mask: Array | Hidden,
    axes: tuple[int, ...],
    grad: Array,
    ddof: float = 0,
) -> Array:
    """Return the gradient of `values`, given that of their statistic, in new memory."""
    out = empty_entries(values.dtype, values, mask)
    if values.size:
        call, valid = slice_call((_gradient, statistic, ddof), axes, values, mask, out)
        flat = library_of(values).ascontiguousarray(call.plan.flatten(grad), np.float64)
        call.run(values, valid, None, out, flat, None, 0.0)
    return out


def reduce_all(
    statistic: str, values: Array, axes: tuple[int, ...], keepdims: bool = False, ddof: float = 0
) -> Array:
    """Reduce with nothing hidden. Unlike NumPy's, this sum is accurate along every axis."""
    dtype = result_dtype(statistic, values.dtype)
    if statistic in ("sum", "mean") and 0 < values.size <= slicing.SMALL:  # Common in any graph.
        add: Any = np.add.reduce if type(values) is np.ndarray else np.sum
        total = add(values, axes, _WIDE if dtype.kind == "f" else None, keepdims=keepdims)
        total = total if statistic == "sum" else total / (values.size // total.size)
        return total if dtype is _WIDE else total.astype(dtype, copy=False)
    fill = result_of_nothing(statistic, values.dtype)
    found = reduce(statistic, values, Hidden.NOTHING, axes, keepdims=keepdims, fill=fill, ddof=ddof)
    return found.values


def sum_to(grad: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape` by summing."""
    axes = broadcast_axes(shape, grad.shape)
    total = reduce_all("sum", grad, axes) if axes else grad
    return total if total.shape == shape else total.reshape(shape)
