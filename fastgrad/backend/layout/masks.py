"""Logic on masks that leaves their broadcast axes broadcast. None stands for all True."""

import functools
from typing import cast, overload

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of, on_device, untraced_library
from fastgrad.backend.device.tracing import Tracer, recording
from fastgrad.backend.layout.axes import broadcast_axes
from fastgrad.backend.layout.memory import broadcast, compact

SHORT = 1 << 12
"""Up to this many entries, `count_nonzero` is done before `all` or `any` has started."""


@functools.cache
def _true() -> Array:
    return untraced_library().ones(1, bool)


def is_all_true(mask: Array | None) -> bool:
    """Return whether `mask` is None or a broadcast of the shared True. No entry is read."""
    return mask is None or mask.base is _true()


def broadcast_mask(mask: Array | None, shape: Shape) -> Array:
    """Return `mask` as an array of `shape`; itself, if it is one."""
    mask = _true().reshape(()) if mask is None else library_of(mask).asarray(mask)
    return mask if mask.shape == shape else broadcast(mask, shape)


@overload
def mask_and(a: Array, b: Array | None) -> Array: ...
@overload
def mask_and(a: Array | None, b: Array) -> Array: ...
@overload
def mask_and(a: Array | None, b: Array | None) -> Array | None: ...
def mask_and(a: Array | None, b: Array | None) -> Array | None:
    """Return where two masks of one shape both hold."""
    if a is None or b is None or a is b:
        return b if a is None else a
    if is_all_true(a) or is_all_true(b):
        return b if is_all_true(a) else a
    return broadcast_mask(compact(a) & compact(b), a.shape)


def mask_or(a: Array, b: Array) -> Array:
    """Return where at least one of two masks of one shape holds."""
    return a if a is b else broadcast_mask(compact(a) | compact(b), a.shape)


def negated(mask: Array) -> Array:
    """Return where `mask` does not hold."""
    return broadcast_mask(~compact(mask), mask.shape)


def any_along(mask: Array, axes: tuple[int, ...]) -> Array:
    """Return whether `mask` holds anywhere along `axes`, which keep length 1."""
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(mask.shape))
    return broadcast_mask(cast(Array, compact(mask).any(axes, keepdims=True)), shape)


def any_to(mask: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape` with `any`, as `sum_to` does with `sum`."""
    if mask.shape == shape:
        return mask
    mask = broadcast_mask(mask, np.broadcast_shapes(mask.shape, shape))
    return any_along(mask, broadcast_axes(shape, mask.shape)).reshape(shape)


def is_surely_full(mask: Array | None) -> bool:
    """Return whether `mask` is all True, as far as can be told without waiting for a device.

    Nor does it look at a mask that may be another when `fg.jit` replays the call.
    """
    if type(mask) is np.ndarray and mask.size <= SHORT:
        return bool(np.count_nonzero(mask) == mask.size)
    if mask is None or is_all_true(mask):
        return True
    return _is_known(mask) and bool(compact(mask).all())


def is_surely_empty(mask: Array) -> bool:
    """Return whether `mask` is all False, with the caution of `is_surely_full`."""
    if type(mask) is np.ndarray and mask.size <= SHORT:
        return not np.count_nonzero(mask)
    return _is_known(mask) and not compact(mask).any()


def _is_known(mask: Array) -> bool:
    return not (on_device(mask) or (isinstance(mask, Tracer) and recording().varies(mask)))
