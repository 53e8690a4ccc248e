"""Checks of the settings that operations take."""

import numbers
from typing import Any

ENDLESS = 2**62  # Entries: more than any axis has.


def is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_integer(value: Any) -> bool:
    return is_real(value) and isinstance(value, numbers.Integral)


def entry_count(name: str, value: Any, least: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be a whole number of entries, but got {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return min(int(value), ENDLESS)


def one_of(value: Any, name: str, *choices: str) -> str:
    """Return `value`, which must be among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value
