"""The arguments that reductions share, in each of their spellings."""

import math
from typing import TypeAlias

from numpy.lib.array_utils import normalize_axis_tuple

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
    if axis is not None and dim is not None:
        raise TypeError("Got both axis and dim, which are two spellings of one argument.")
    axis = dim if axis is None else axis
    if isinstance(axis, float):
        raise TypeError(f"axis must be an integer or a tuple of them, got {axis}.")
    axes = range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim))
    return tuple(axes), bool(keepdims or keepdim)


def degrees_of_freedom(ddof: float, correction: float | None) -> float:
    """Return what a variance takes off its count."""
    if correction is not None and ddof:
        raise TypeError("Got both ddof and correction, which are two spellings of one argument.")
    value = float(ddof if correction is None else correction)
    if not 0 <= value < math.inf:
        raise ValueError(f"ddof must be finite and not negative, got {value}.")
    return value
