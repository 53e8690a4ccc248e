"""Points that are evenly spaced on a logarithmic scale."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend.layout.axes import named_axis
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import linspace
from fastgrad.tensor.dispatch import plain_tensor
from fastgrad.tensor.shapes import astype, broadcast_arrays, moveaxis

__all__ = ["geomspace", "logspace"]


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    dim: int | None = None,
) -> Tensor:
    """Return `base` to each of the powers that `linspace` gives."""
    powers = linspace(start, stop, num, endpoint)
    spare = (1,) * (np.ndim(base) + 1 - powers.ndim)
    points = np.power(base, powers.reshape(num, *spare, *powers.shape[1:]))
    return _finished(points, named_axis(axis, dim, 0), dtype)


def geomspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    dim: int | None = None,
) -> Tensor:
    """Return points with a constant ratio, between two ends of one sign."""
    ends = (astype(plain_tensor(end, "geomspace"), np.float64) for end in (start, stop))
    first, last = broadcast_arrays(*ends)
    if ((first == 0) | (last == 0)).any():
        raise ValueError("A geometric sequence cannot include zero.")
    sign = first.detach().sign()
    points = logspace((first * sign).log10(), (last * sign).log10(), num, endpoint) * sign
    points[:1] = first  # The logarithms would round the ends.
    if endpoint and num > 1:
        points[-1] = last
    return _finished(points, named_axis(axis, dim, 0), dtype)


def _finished(points: Any, axis: int, dtype: DTypeLike | None) -> Tensor:
    return astype(moveaxis(points, 0, axis), points.dtype if dtype is None else dtype)
