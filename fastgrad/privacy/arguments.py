"""Checks on the numbers that the guarantee rests on."""

import math
import numbers
from typing import Any

import numpy as np

from fastgrad.per_sample.arguments import integer as integer
from fastgrad.per_sample.arguments import limits


def real(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> float:
    """Return `value` as a float, if `0 < value < below`. With `zero`, 0 is allowed too."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    number = float(value)
    if not (0 < number < below or (zero and number == 0)):
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(
            f"{name} must be {'at least' if zero else 'above'} 0 and {upper}, got {value}."
        )
    return number


def max_norm(value: Any, count: int) -> float | list[float]:
    """Return one limit, or a list of one for each of `count` parameters."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple):
        return limits([real("max_norm", limit) for limit in value], count)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"max_norm must be a number or a list, not {type(value).__name__}.")
    return real("max_norm", value)


def rate(value: Any) -> float:
    """Return the probability with which a row joins a batch."""
    if real("sample_rate", value) > 1:
        raise ValueError(f"sample_rate is batch_size / dataset_size, at most 1, but got {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Return True or False."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value
