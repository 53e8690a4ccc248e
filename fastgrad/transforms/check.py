"""Comparing gradients with finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.autograd.mode import no_grad
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import to_host
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import asarray, tensor
from fastgrad.tensor.dispatch import plain_tensor
from fastgrad.tensor.masked import MaskedTensor
from fastgrad.transforms.derivatives import grad

__all__ = ["check_grad"]


def check_grad(f: Callable[..., Any], *arrays: Any, rtol: float = 1e-5, atol: float = 1e-7) -> None:
    """Raise AssertionError unless the gradients of `f` match central differences in float64.

    A result that is not scalar is summed with fixed random weights. This calls `f` twice for
    each entry of `arrays`.
    """
    if not arrays:
        raise TypeError("check_grad needs the arrays at which to check f.")
    points = [to_host(plain_tensor(x, "check_grad")._array).astype(np.float64) for x in arrays]

    def scalar(*args: Any) -> Tensor:
        result = asarray(f(*args)).to_dense()
        result = result.filled(0) if isinstance(result, MaskedTensor) else result
        return (result * np.random.default_rng(0).uniform(0.5, 1.5, result.shape)).sum()

    @no_grad()
    def shifted(point: Array, place: Shape, step: float) -> float:
        moved = point.copy()
        moved[place] += step
        return float(scalar(*(tensor(moved if other is point else other) for other in points)))

    computed = grad(scalar, range(len(points)))(*points)
    for position, (point, gradient) in enumerate(zip(points, computed, strict=True)):
        for place in np.ndindex(point.shape):
            step = 1e-6 * max(1.0, abs(float(point[place])))
            above, below = shifted(point, place, step), shifted(point, place, -step)
            estimate = (above - below) / (2 * step)
            rounding = 4 * np.spacing(abs(above)) / step
            if not abs(gradient[place] - estimate) <= atol + rtol * abs(estimate) + rounding:
                raise AssertionError(
                    f"The gradient of argument {position} at {place} is {gradient[place]}, "
                    f"but finite differences give {estimate}."
                )
