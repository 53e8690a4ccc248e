"""The axes of a reduction, and the other arguments that reductions share, in each spelling."""

import functools
import math
from typing import Any, TypeAlias

from numpy.lib.array_utils import normalize_axis_tuple

from fastgrad.backend import Shape

Axis: TypeAlias = int | tuple[int, ...] | None


def reduced_axes(
    ndim: int,
    axis: Axis,
    *,
    keepdims: bool = False,
    dim: Axis = None,
    keepdim: bool = False,
    **unknown: object,
) -> tuple[tuple[int, ...], bool]:
    """Return the axes to reduce, sorted and not negative, and whether to keep them."""
    if unknown:
        raise TypeError(f"This reduction takes no argument named {', '.join(unknown)}.")
    if dim is not None:
        axis = named_axis(axis, dim)
    if type(axis) is int and -ndim <= axis < ndim:  # Most calls, and several times quicker.
        return (axis % ndim,), bool(keepdims or keepdim)
    if isinstance(axis, str):
        raise TypeError(f"Axes go by number; for xarray's, pass data.get_axis_num({axis!r}).")
    if isinstance(axis, float | bool):  # PyTorch's `x.var(False)` must not pass for axis 0.
        raise TypeError(
            f"axis must be an integer or a tuple of them, got {axis}; give other options by name."
        )
    axes = range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim))
    return tuple(axes), bool(keepdims or keepdim)


def named_axis(axis: Any, dim: Any, default: Any = None) -> Any:
    """Return `dim` if it is given, else `axis`."""
    if dim is not None and axis != default:
        raise TypeError("Got both axis and dim, which are two spellings of one argument.")
    return axis if dim is None else dim


@functools.lru_cache(maxsize=1024)
def broadcast_axes(shape: tuple[int, ...], result: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes of `result` to reduce, in order to undo a broadcast from `shape`."""
    lead = len(result) - len(shape)
    return tuple(i for i, n in enumerate(result) if i < lead or n != shape[i - lead])


def degrees_of_freedom(ddof: float, correction: float | None) -> float:
    """Return `ddof` or its other spelling, `correction`, checked and as a float."""
    if correction is not None and ddof:
        raise TypeError("Got both ddof and correction, which are two spellings of one argument.")
    value = float(ddof if correction is None else correction)
    if not 0 <= value < math.inf:
        raise ValueError(f"ddof must be finite and not negative, got {value}.")
    return value


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Return whether `shape` stretches to exactly `target`."""
    if shape == target:
        return True
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(m in (1, n) for m, n in pairs)
