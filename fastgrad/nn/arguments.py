"""Checks that the layers share."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from fastgrad.backend import Shape
from fastgrad.ops.base import takes_no_mask, takes_no_sparse
from fastgrad.tensor.dispatch import is_masked, is_sparse, operand

Lengths: TypeAlias = int | Sequence[int]
"""One for each axis, or one for all."""


def floats(value: Any, function: str) -> Any:
    """Return `operand(value)`, which must hold floats. `function` names the caller in errors."""
    value = operand(value)
    if value.dtype.kind != "f":
        raise TypeError(
            f"{function} needs floats, but got {value.dtype}; convert with astype(np.float32)."
        )
    return value


def plain_floats(value: Any, function: str) -> Any:
    """Return `floats(value)`, which must also be strided and have no mask."""
    value = floats(value, function)
    if is_masked(value):
        raise takes_no_mask(function)
    if is_sparse(value):
        raise takes_no_sparse(function)
    return value


def shaped(value: Any, shape: Shape, name: str, function: str) -> Any:
    """Return `plain_floats(value)`, which must have this shape, or None for None."""
    if value is not None and (value := plain_floats(value, function)).shape != shape:
        raise ValueError(f"{function}'s {name} must have shape {shape}, but has {value.shape}.")
    return value


def per_axis(value: Lengths, rank: int, name: str, least: int = 1) -> Shape:
    """Return a setting such as `stride` as `rank` integers, none below `least`."""
    given: Any = value if isinstance(value, Sequence) else [value]
    lengths = tuple(map(operator.index, given)) * (rank if len(given) == 1 else 1)
    if len(lengths) != rank or any(n < least for n in lengths):
        raise ValueError(
            f"{name} must be an integer of at least {least}, or {rank} of them, but got {value}."
        )
    return lengths


def probability(value: float, name: str) -> float:
    """Return `value`, which must lie between 0 and 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, but got {value}.")
    return float(value)
