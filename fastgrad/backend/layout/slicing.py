"""Arranges arrays of any axes and strides as kernels take them: kept axes, then reduced ones."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import kernels_for, library_of, on_device, reference_kernels
from fastgrad.backend.device.tracing import recording
from fastgrad.backend.layout.memory import Strides, inverse_order, memory_order
from fastgrad.kernels import interface

SMALL = 1024
"""Up to this many entries, NumPy is done long before a kernel could be compiled."""

TINY = 32
"""The same for slices of floats. Calls in a loop soon repay it, and arrays typed by hand never."""


def kernels_by_size(values: Array) -> interface.Kernels:
    """Return the kernels for `values`, which for a small host array are the reference."""
    small = values.size <= SMALL and not on_device(values)
    return reference_kernels() if small else kernels_for(values)


class SlicePlan(NamedTuple):
    """How to transpose and merge axes for a reducing kernel, and to reshape its flat result."""

    order: list[int]  # Kept axes, then reduced ones.
    merged: Shape  # The shape in that order, with adjacent axes joined where possible.
    kept: int  # How many of the merged axes are kept.
    size: int  # Of the result.
    stored: Shape  # The result's shape in memory order.
    unsort: list[int]  # Transposes `stored` back to the order of the axes.
    result: Shape
    is_arranged: bool  # Whether the arrays are slices as they are.
    is_in_order: bool  # Whether the result lies in C order.

    def arrange(self, array: Array) -> Array:
        return array if self.is_arranged else array.transpose(self.order).reshape(self.merged)

    def slices(self, values: Array, mask: Array | Hidden) -> interface.Slices:
        arranged = mask if isinstance(mask, Hidden) else self.arrange(mask)
        return interface.Slices(self.arrange(values), arranged, self.kept)

    def restore(self, flat: Array) -> Array:
        if len(self.result) == 1:
            return flat
        if self.is_in_order:
            return flat.reshape(self.result)
        return flat.reshape(self.stored).transpose(self.unsort).reshape(self.result)

    def flatten(self, result: Array) -> Array:
        """Undo `restore`."""
        if self.is_in_order:
            return result.reshape(-1)
        unstored = [self.stored[axis] for axis in self.unsort]
        return result.reshape(unstored).transpose(inverse_order(self.unsort)).reshape(-1)


class Operands(NamedTuple):
    """What a kernel takes besides its slices, as `interface.Repeat` describes them."""

    grad: Any
    out: Any
    flat: Any
    counts: Any
    fill: Any


class SliceCall:
    """A kernel's call on arrays of one layout. `run` takes what an `interface.Repeat` does.

    `call(kernels, slices, operands, *settings)` makes it the long way.
    """

    def __init__(
        self, plan: SlicePlan, hidden: Hidden | None, call: Callable[..., Any], *settings: Any
    ) -> None:
        self.plan, self._hidden, self._call, self._settings = plan, hidden, call, settings

    def run(self, values: Array, mask: Any, grad: Any, out: Any, *rest: Any) -> None:
        plan, is_float = self.plan, values.dtype.char in "fd"
        kernels = (
            kernels_for(values) if is_float and values.size > TINY else kernels_by_size(values)
        )
        slices = plan.slices(values, self._hidden or mask)
        grad, out = (None if array is None else plan.arrange(array) for array in (grad, out))
        if repeat := self._call(kernels, slices, Operands(grad, out, *rest), *self._settings):
            vars(self)["run"] = repeat


def slice_call(
    call: tuple[Any, ...],
    axes: tuple[int, ...],
    values: Array,
    mask: Array | Hidden,
    *entries: Array,
    keepdims: bool = False,
    c_order: bool = False,
) -> tuple[SliceCall, Array | None]:
    """Return the `SliceCall` of a function and its settings, and the mask as its `run` takes it.

    It reduces `axes` of same-shaped arrays, following the memory of the values. With `c_order`, a
    slice's entries keep the order of `axes` instead.
    """
    hidden, valid = (mask, None) if isinstance(mask, Hidden) else (None, mask)
    strides: Any = (values.strides,) if valid is None else (values.strides, valid.strides)
    for array in entries:
        strides += (array.strides,)
    layout = values.shape, strides, axes, keepdims, c_order
    if recording():  # A `Repeat` would go round the tape.
        return SliceCall(plan_slices(*layout), hidden, *call), valid
    return _slice_call(on_device(values), values.dtype, layout, hidden, call), valid


@functools.lru_cache(maxsize=1024)
def _slice_call(on_gpu: bool, dtype: Any, layout: Any, hidden: Any, call: Any) -> SliceCall:
    return SliceCall(plan_slices(*layout), hidden, *call)


def empty_entries(dtype: np.dtype[Any], *arrays: Array | Hidden) -> Array:
    """Return an array with no gaps, in the memory order of the first that is not a broadcast."""
    first: Any = arrays[0]
    if first.flags.c_contiguous and 0 not in first.strides:
        return pool.empty(library_of(first), first.shape, dtype)
    present = [array for array in arrays if not isinstance(array, Hidden)]
    shape = present[0].shape
    strides = next((a.strides for a in present if 0 not in a.strides), (0,) * len(shape))
    order = memory_order(strides, range(len(shape)))
    stored = pool.empty(library_of(present[0]), tuple(shape[axis] for axis in order), dtype)
    return stored if order == sorted(order) else stored.transpose(inverse_order(order))


@functools.lru_cache(maxsize=256)
def plan_slices(
    shape: Shape, strides: tuple[Strides, ...], axes: tuple[int, ...], keepdims: bool, c_order: bool
) -> SlicePlan:
    """Return the plan for arrays with each of these strides. The first decide its order."""
    kept = memory_order(strides[0], [axis for axis in range(len(shape)) if axis not in axes])
    reduced = list(axes) if c_order else memory_order(strides[0], axes)
    outer, inner = _merge(kept, shape, strides), _merge(reduced, shape, strides)
    stored = tuple(shape[axis] for axis in kept)
    result = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
    order, merged, unsort = kept + reduced, outer + inner, inverse_order(kept)
    is_arranged = merged == shape and order == list(range(len(shape)))
    sizes = len(outer), math.prod(stored), stored
    return SlicePlan(order, merged, *sizes, unsort, result, is_arranged, kept == sorted(kept))


def as_columns(values: Array, mask: Array | Hidden, axes: int) -> interface.Columns:
    """Join the first `axes` axes into rows, and the rest into two. Where it can, this is a view."""
    strides = (values.strides,) if isinstance(mask, Hidden) else (values.strides, mask.strides)
    *outer, inner = _merge(list(range(axes, values.ndim)), values.shape, strides)
    shape = math.prod(values.shape[:axes]), math.prod(outer), inner
    mask = mask if isinstance(mask, Hidden) else mask.reshape(shape)
    return interface.Columns(values.reshape(shape), mask)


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
