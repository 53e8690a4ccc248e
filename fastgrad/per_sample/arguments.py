"""Checks on the numbers that the queries take."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np


def integer(name: str, value: Any, least: int) -> int:
    """Return an int that is at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def limits(max_norm: Any, count: int) -> float | list[float]:
    """Return one limit on a norm, or a list of one for each of `count` parameters."""
    if not np.iterable(max_norm) or getattr(max_norm, "ndim", 1) == 0:
        return _limit(max_norm)
    if isinstance(max_norm, str | set | frozenset | Mapping):
        raise TypeError(f"max_norm must be a number or a list, not {type(max_norm).__name__}.")
    found = list(map(_limit, max_norm))
    if len(found) != count:
        raise ValueError(
            f"max_norm must be one number, or one for each of the {count} parameters in their "
            f"order, but has {len(found)}."
        )
    return found


def _limit(value: Any) -> float:
    if not 0 < (number := float(value)) < math.inf:
        raise ValueError(f"max_norm must be positive and finite, got {number}.")
    return number
