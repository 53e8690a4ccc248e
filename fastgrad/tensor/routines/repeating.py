"""Repeating and shifting entries."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.backend.layout.memory import window
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor, view
from fastgrad.tensor.routines.arguments import along, integers, on_host, part, strided, with_axis
from fastgrad.tensor.shapes import (
    as_lengths,
    broadcast_arrays,
    broadcast_to,
    concatenate,
    copy,
    expand_dims,
    flip,
    reshape,
    swapaxes,
)

__all__ = ["meshgrid", "repeat", "roll", "rot90", "sliding_window_view", "tile"]


def _stretched(x: Tensor, counts: dict[int, int], shape: Shape) -> Tensor:
    """Return a copy in `shape`, after adding axes of these lengths at these positions."""
    x = expand_dims(x, tuple(counts))
    x = reshape(broadcast_to(x, [counts.get(i, n) for i, n in enumerate(x.shape)]), shape)
    return copy(x, "C") if x._read_only else x  # Unless the reshape has copied already.


def repeat(a: Any, repeats: Any, axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Repeat each entry along `axis`, by default flattened: all as often, or each by its count."""
    axis = named_axis(axis, dim)
    x = own_tensor(unlabelled(a))
    x, axis = with_axis(x if x.ndim else x.reshape(1), axis)
    counts = np.asarray(repeats) if type(repeats) is int else to_host(integers(repeats, "repeat"))
    if (counts < 0).any():
        raise ValueError("repeats cannot be negative.")
    if counts.shape not in ((), (1,)):
        return x[(slice(None),) * axis + (np.arange(x.shape[axis]).repeat(counts),)]
    shape = tuple(n * counts.item() if i == axis else n for i, n in enumerate(x.shape))
    return _stretched(x, {axis + 1: counts.item()}, shape)


def tile(A: Any, reps: Any) -> Tensor:
    """Repeat the whole tensor, `reps` times along its last axes."""
    x, reps = own_tensor(unlabelled(A)), as_lengths(reps)
    x = expand_dims(x, tuple(range(len(reps) - x.ndim)))
    reps = (1,) * (x.ndim - len(reps)) + reps
    counts = {2 * axis: count for axis, count in enumerate(reps)}
    return _stretched(x, counts, tuple(map(operator.mul, reps, x.shape)))


def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tensor, ...]:
    """Return each vector's coordinate at every point of the grid that they span.

    With `indexing` "xy" rather than "ij", the first two swap axes. `sparse` leaves each one with
    length 1 along the others' axes.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing must be "xy" or "ij", got {indexing!r}.')
    axes = (1, 0, *range(2, len(xi))) if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [along(i, reshape(x, -1), len(xi)) for i, x in zip(axes, xi, strict=True)]
    return tuple(x.copy() if copy else x for x in (grids if sparse else broadcast_arrays(*grids)))


def roll(a: Any, shift: Any, axis: Any = None, *, dim: Any = None) -> Tensor:
    """Shift the entries along `axis`, by default flattened. Those that leave come in again."""
    axis = named_axis(axis, dim)
    x = source = own_tensor(unlabelled(a))
    if axis is None:
        return reshape(roll(x.ravel(), shift, 0), x.shape)
    shifts = on_host(shift, "shift")
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    if shifts.ndim > 1:
        raise ValueError("shift must be a number, or a sequence with one for each axis.")
    for step, axis in np.broadcast(shifts, axes):
        if cut := -int(step) % max(x.shape[axis], 1):
            x = concatenate([part(x, axis, cut, None), part(x, axis, None, cut)], int(axis))
    return copy(x) if x is source else x


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    """Return the view turned by `k` right angles, from the first of `axes` towards the second."""
    x, k = own_tensor(unlabelled(m)), operator.index(k) % 4
    if len(axes := normalize_axis_tuple(axes, x.ndim, "axes")) != 2:
        raise ValueError(f"rot90 turns in the plane of two axes, but got {axes}.")
    x = flip(x, ((), axes[1:], axes, axes[:1])[k])
    return swapaxes(x, *axes) if k % 2 else x


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, dim: Any = None) -> Tensor:
    """Return a read-only view of every window along `axis`, by default along all axes.

    The axes within a window come last.
    """
    axis = named_axis(axis, dim)
    x, widths = strided(unlabelled(x), "sliding_window_view"), as_lengths(window_shape)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, "axis", True)
    if len(widths) != len(axes):
        raise ValueError(f"window_shape is {widths}, but needs one length for each of axes {axes}.")
    places = list(x.shape)
    for axis, width in zip(axes, widths, strict=True):
        if not 0 <= width <= places[axis]:
            raise ValueError(f"A window of shape {widths} does not fit into shape {x.shape}.")
        places[axis] -= width - 1

    def windows(array: Array) -> Array:
        strides = (*array.strides, *(array.strides[axis] for axis in axes))
        return window(array, 0, (*places, *widths), strides)

    result = view(x, windows)
    result._read_only = True
    return result
