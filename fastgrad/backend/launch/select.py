"""Copies that NumPy makes slowly: `where`, with a branch for each entry, and transpositions."""

from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import kernels_for, library, library_of
from fastgrad.backend.device.tracing import recording
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.memory import broadcast, memory_order

_UNCACHED = 1 << 16  # From this many entries, memory order matters: they outgrow the cache.
_SHARED_COPY = 1 << 20  # Bytes.


def select(mask: Array, values: Array, fill: Any = 0) -> Array:
    """Return `values` where `mask` holds and else `fill`, in new memory. The two broadcast."""
    fill = values.dtype.type(fill)
    if mask.shape != values.shape:
        shape = np.broadcast_shapes(mask.shape, values.shape)
        mask, values = broadcast(mask, shape), broadcast(values, shape)
    if recording():
        return library().where(mask, values, fill)
    if values.size <= slicing.SMALL:
        return library_of(mask).where(mask, values, fill)
    return _select(mask, values, fill, slicing.empty_entries(values.dtype, values, mask))


def copied(values: Array) -> Array:
    """Return a host array's copy in the same memory order. A large one is made by all threads."""
    if values.nbytes < _SHARED_COPY:
        return values.copy("K")
    return select(np.broadcast_to(True, values.shape), values)


def ordered_like(model: Array, values: Array) -> Array:
    """Return `values`, or a copy that runs through memory as `model` does if that pays.

    NumPy takes ten times as long to combine a large matrix with a transposed one.
    """
    if values.size < _UNCACHED or values.shape != model.shape or type(model) is not np.ndarray:
        return values
    if _innermost(model) == _innermost(values) or 0 in values.strides or 0 in model.strides:
        return values
    return copy_to(slicing.empty_entries(values.dtype, model), values)


def is_worth_sharing(values: Array) -> bool:
    """Return whether this is a host array so large that all threads should copy it."""
    return type(values) is np.ndarray and values.nbytes >= _SHARED_COPY


def copy_to(out: Array, values: Array) -> Array:
    """Fill a host array from another of its shape and dtype, on all threads, and return it."""
    return _select(np.broadcast_to(True, values.shape), values, values.dtype.type(0), out)


def _innermost(array: Array) -> tuple[int, ...]:
    spread = [axis for axis, n in enumerate(array.shape) if n > 1]
    return tuple(memory_order(array.strides, spread)[-1:])


def _select(mask: Array, values: Array, fill: np.generic, out: Array) -> Array:
    strides, bits = (out.strides, values.strides, mask.strides), np.dtype(f"u{out.itemsize}")
    plan = slicing.plan_slices(out.shape, strides, _innermost(out), False, False)
    slices = plan.slices(values.view(bits), mask)
    kernels_for(out).select(slices, plan.arrange(out.view(bits)), fill.view(bits))
    return out
