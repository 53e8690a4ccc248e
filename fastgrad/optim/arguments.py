"""Checks of the optimizers' options."""

import math
import numbers
from typing import Any

import numpy as np


def number(name: str, value: Any, below: float = math.inf) -> float:
    if not (_is_real(value) and 0 <= value < below):
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be a number, {limit} and not negative, got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not (_is_real(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be positive and finite, got {value!r}.")
    return float(value)


def pair_of_betas(betas: Any) -> dict[str, float]:
    """Return the checked options `beta1` and `beta2`."""
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers, got {betas!r}.")
    return {f"beta{i}": number("Each of betas", beta, below=1) for i, beta in enumerate(betas, 1)}


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def _is_real(value: Any) -> bool:
    return isinstance(value, float | numbers.Real)
