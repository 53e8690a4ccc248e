"""The values that parameters start from."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend import Shape
from fastgrad.nn.module import Parameter
from fastgrad.rng import drawing


def parameter(values: Any, dtype: DTypeLike | None) -> Parameter:
    """Return a parameter of that dtype, by default float32."""
    return Parameter(values.astype(np.float32 if dtype is None else dtype, copy=False))


def weight_and_bias(
    shape: Shape, bias: bool, dtype: DTypeLike | None
) -> tuple[Parameter, Parameter | None]:
    """Draw both uniformly within `1 / sqrt(n)` of zero, where each output has n inputs."""
    inputs = math.prod(shape[1:])
    bound = 1 / math.sqrt(inputs) if inputs > 0 else 0

    def uniform(shape: Shape) -> Parameter:
        with drawing() as generator:
            return parameter(generator.uniform(-bound, bound, shape), dtype)

    return uniform(shape), uniform(shape[:1]) if bias else None


def scale_and_shift(
    shape: Shape, affine: bool, bias: bool, dtype: DTypeLike | None
) -> tuple[Parameter | None, Parameter | None]:
    """Return a norm's weight (ones) and bias (zeros), or None for each that is not wanted."""
    if not affine:
        return None, None
    return parameter(np.ones(shape), dtype), parameter(np.zeros(shape), dtype) if bias else None
