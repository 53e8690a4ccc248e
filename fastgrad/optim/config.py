"""An optimizer's checked options: which kernels a step runs, and what state they need."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, address
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.kernels.formulas.updates import MOST_MOMENTS, UpdateRule
from fastgrad.kernels.interface import Update, state_dtype
from fastgrad.optim.arguments import flag, number, positive

REMAINDER = "remainder"
_LARGE, _PAGE, _STAGGER = 1 << 20, 4096, 13 * 64  # Bytes.


class Scalar(NamedTuple):
    """Describes the one number that a parameter's state holds: a step count, or WNGrad's `b`."""

    name: str
    is_count: bool  # A count may be an integer, or 0. Any other is positive, and may be per row.

    def check(self, values: Array) -> Array:
        """Raise if any of `values` is invalid, and return the flag. On a GPU it raises later."""
        if self.is_count:
            verdict = values.min() >= 0
        else:
            verdict = (values.min() > 0) & (values.max() < np.inf)  # Infinity stops every step.
        checks.require(verdict, self.refuse)
        return verdict

    def check_numbers(self, values: Iterable[float]) -> None:
        """`check`, for numbers that the host has."""
        is_count = self.is_count
        for value in values:
            if not (value >= 0 if is_count else 0 < value < math.inf):
                self.refuse()

    def refuse(self) -> None:
        """Raise the error for an invalid value."""
        if self.is_count:
            raise ValueError(f"{self.name} must not be negative or NaN. Start it at 0.")
        raise ValueError(
            f"{self.name} must be positive and finite, so nothing was changed. Start it at 1; "
            "if you did, an earlier gradient was not finite, or too large for its dtype."
        )


class Limits(NamedTuple):
    """The largest norm of a gradient that cannot overflow an optimizer's state, by its dtype."""

    float32: float = sys.float_info.max
    float64: float = sys.float_info.max


# A mean of squares needs each to fit. A sum cannot overflow by terms that it would round away.
_FLOATS = np.finfo(np.float32), np.finfo(np.float64)
MEAN_OF_SQUARES = Limits(*(math.sqrt(info.max) / 2 for info in _FLOATS))
MEAN = Limits(*(float(info.max / 2) for info in _FLOATS))
SUM = Limits(*(float(info.max * info.eps / 8) for info in _FLOATS))
SUM_OF_SQUARES = Limits(*map(math.sqrt, SUM))


class Config(NamedTuple):
    """What an optimizer does to the parameters of one group."""

    updates: tuple[Update, ...]
    moments: tuple[str | None, ...]  # Names in the rule's order; None for one that is not kept.
    scalar: Scalar = Scalar("step", is_count=True)
    first_scalar: float = 0.0
    first_moment: float = 0.0
    per_row: bool | None = None  # Whether each row has a scalar. With None, the state decides.
    squares: tuple[str, ...] = ()  # The moments, kept or not, that cannot be negative.
    limits: Limits = Limits()
    least_lr: float = 0.0
    has_remainder: bool = True  # Whether a 16-bit parameter's state does.

    def state_names(self) -> list[str]:
        return [self.scalar.name, *filter(None, self.moments)]

    def kept_names(self, param: Array) -> list[str]:
        """Return `state_names`, and the remainder if `param` has one."""
        return self.state_names() + [REMAINDER] * (self.has_remainder and param.itemsize == 2)

    def scalar_shape(self, param: Array) -> tuple[int]:
        return (len(param) if self.per_row and param.ndim else 1,)

    def admits(self, name: str, value: float) -> bool:
        """Return whether `value` is valid as an entry of the state called `name`."""
        if not math.isfinite(value):
            return False
        if name == self.scalar.name:
            return value >= 0 and value % 1 == 0 if self.scalar.is_count else value > 0
        return value >= 0 or name not in self.squares

    def fresh(self, name: str, param: Array) -> Array:
        """Return a piece of state as it is before the first step, laid out like `param`."""
        if name == self.scalar.name:
            return library_of(param).full(self.scalar_shape(param), self.first_scalar, np.float64)
        value = 0 if name == REMAINDER else self.first_moment
        place = self.moments.index(name) if name in self.moments else MOST_MOMENTS
        array = _empty_beside(param, place)
        array.fill(value)
        return array


def _empty_beside(param: Array, place: int) -> Array:
    """Return room for a piece of state, laid out like `param`.

    Large arrays all start at the same place in a page, so a step's streams would compete for the
    same sets of the cache, which can cost a sixth of its time. Each `place` starts elsewhere.
    """
    array = np.empty_like(param, state_dtype(param.dtype))
    if on_device(array) or array.nbytes < _LARGE:
        return array
    room = np.empty(array.nbytes + _PAGE, np.uint8)
    start = (_STAGGER * (place + 1) - address(room)) % _PAGE
    return np.ndarray(array.shape, array.dtype, room, start, array.strides)


class Policy(NamedTuple):
    """The options for all groups together: clipping, and what to do about a bad gradient."""

    max_norm: float | None = None
    skip_nonfinite: bool = False
    check_finite: bool = False


def policy_of(groups: Sequence[Mapping[str, Any]], check_finite: bool = False) -> Policy:
    """Return `max_grad_norm` and `skip_nonfinite`, which concern all the groups together."""
    first = groups[0]
    for name in ("max_grad_norm", "skip_nonfinite"):
        if any(group[name] != first[name] for group in groups[1:]):
            raise ValueError(f"{name} concerns the whole step; give every group the same.")
    max_norm, skip = first["max_grad_norm"], flag("skip_nonfinite", first["skip_nonfinite"])
    max_norm = None if max_norm is None else positive("max_grad_norm", max_norm)
    return Policy(max_norm, skip, flag("check_finite", check_finite))


def update(
    rule: UpdateRule, lr: Any, weight_decay: float = 0.0, maximize: bool = False, **options: Any
) -> Update:
    """Return the kernel call for `rule`. Each of its options must be a number, not negative."""
    if options.keys() != set(rule.options):
        raise TypeError(f"{rule.name} takes the options {rule.options}, not {list(options)}.")
    lr = lr if on_device(lr) else number("lr", lr)
    values = tuple([number(name, options[name]) for name in rule.options])
    sign = -1.0 if flag("maximize", maximize) else 1.0
    return Update(rule, lr, values, number("weight_decay", weight_decay), sign)
