"""What each optimizer is made of: its checked options, its state, and its sweeps of the kernels.

The functions on plain arrays, the classes and `fastgrad.torch` all start from these. A recipe
takes a parameter group's options, and ignores those that are not its own.
"""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.optim.slots import REMAINDER, Scalar, state_dtype
from fastgrad.optim.update import Limits, Sweep

_B = Scalar("b", is_count=False)
_STEP = Scalar("step", is_count=True)

# A mean of squares needs each to fit. A sum cannot overflow by terms that it would round away.
_FLOATS = np.finfo(np.float32), np.finfo(np.float64)
_MEAN_OF_SQUARES = Limits(*(math.sqrt(info.max) / 2 for info in _FLOATS))
_SUM = Limits(*(float(info.max * info.eps / 8) for info in _FLOATS))
_SUM_OF_SQUARES = Limits(*map(math.sqrt, _SUM))


class Recipe(NamedTuple):
    sweeps: tuple[Sweep, ...]
    scalar: Scalar
    moments: tuple[str | None, ...]  # In the rule's order, with None for one that is not kept.
    first_scalar: float = 0.0
    first_moment: float = 0.0
    per_row: bool = False
    squares: tuple[str, ...] = ()  # The moments, kept or not, that cannot be negative.
    limits: Limits = Limits()
    least_lr: float = 0.0

    def state_names(self) -> list[str]:
        return [self.scalar.name, *filter(None, self.moments)]

    def kept_names(self, param: Array) -> list[str]:
        """Return the names of all that a class keeps: for float16, a remainder too."""
        return self.state_names() + [REMAINDER] * (param.itemsize == 2)

    def scalar_shape(self, param: Array) -> tuple[int]:
        return (len(param) if self.per_row and param.ndim else 1,)

    def admits(self, name: str, value: float) -> bool:
        """Return whether an entry of a piece of state can be stepped from."""
        if not math.isfinite(value):
            return False
        if name == self.scalar.name:
            return value >= 0 and value % 1 == 0 if self.scalar.is_count else value > 0
        return value >= 0 or name not in self.squares

    def fresh(self, name: str, param: Array) -> Array:
        """Return a piece of state as it is before the first step, laid out like `param`."""
        if name == self.scalar.name:
            return library_of(param).full(self.scalar_shape(param), self.first_scalar, np.float64)
        return np.full_like(
            param, 0 if name == REMAINDER else self.first_moment, state_dtype(param)
        )


def wngrad(
    *,
    lr: Any,
    variant: str,
    epsilon: float,
    momentum: float,
    weight_decay: float,
    b0: float = 1.0,
    per_row: bool = False,
    **_: Any,
) -> Recipe:
    epsilon, momentum = number("epsilon", epsilon), number("momentum", momentum)
    step = _sweep("wngrad", lr, (epsilon, momentum, 0.0, 0.0), weight_decay)
    if variant not in ("paper", "caffe2"):
        raise ValueError(f'variant must be "paper" or "caffe2", got {variant!r}.')
    paper = step._replace(rule="wngrad_growth"), step._replace(advances=False)
    sweeps = paper if variant == "paper" else (step,)
    moments = ("momentum_buffer" if momentum else None,)
    b0, per_row = positive("b0", b0), flag("per_row", per_row)
    # b is float64, and grows by the square of this times the norm, over b.
    gain = max(step.lr, 1) if variant == "paper" and not on_device(lr) else 1
    most = _SUM_OF_SQUARES.float64 * math.sqrt(min(b0, 1)) / gain
    limits = Limits(min(most, _SUM.float32) if momentum else most, most)
    return Recipe(sweeps, _B, moments, b0, per_row=per_row, limits=limits)


def sgd(
    *,
    lr: Any,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool = False,
    **_: Any,
) -> Recipe:
    momentum, dampening = number("momentum", momentum), number("dampening", dampening)
    if flag("nesterov", nesterov) and (dampening or not momentum):
        raise ValueError("nesterov needs a momentum above 0, and no dampening.")
    options = momentum, dampening if momentum else 0.0, float(nesterov), 0.0
    # Only steps with momentum are counted: the first of those fills the buffer, undampened.
    sweep = _sweep("sgd", lr, options, weight_decay, maximize)._replace(advances=momentum > 0)
    if not momentum:
        return Recipe((sweep,), _STEP, (None,))
    return Recipe((sweep,), _STEP, ("momentum_buffer",), limits=_SUM)


def adam(
    *,
    lr: Any,
    betas: Any,
    eps: float,
    weight_decay: float,
    decoupled_weight_decay: bool,
    amsgrad: bool,
    maximize: bool = False,
    **_: Any,
) -> Recipe:
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers, got {betas!r}.")
    beta1, beta2 = (number("Each of betas", beta, below=1) for beta in betas)
    coupled, decoupled = number("weight_decay", weight_decay), 0.0
    if flag("decoupled_weight_decay", decoupled_weight_decay):
        coupled, decoupled = decoupled, coupled
    sweep = _sweep("adam", lr, (beta1, beta2, number("eps", eps), decoupled), coupled, maximize)
    square, peak = squares = "exp_avg_sq", "max_exp_avg_sq"
    moments = "exp_avg", square, peak if flag("amsgrad", amsgrad) else None
    return Recipe((sweep,), _STEP, moments, squares=squares, limits=_MEAN_OF_SQUARES)


def adamw(**options: Any) -> Recipe:
    if not options["decoupled_weight_decay"]:
        raise ValueError("AdamW's decay is always decoupled; use Adam for this group or state.")
    return adam(**options)


def adagrad(
    *,
    lr: Any,
    eps: float,
    lr_decay: float,
    weight_decay: float,
    initial_accumulator_value: float = 0.0,
    maximize: bool = False,
    **_: Any,
) -> Recipe:
    options = number("eps", eps), number("lr_decay", lr_decay), 0.0, 0.0
    sweep = _sweep("adagrad", lr, options, weight_decay, maximize)
    first = number("initial_accumulator_value", initial_accumulator_value)
    return Recipe(
        (sweep,), _STEP, ("sum",), first_moment=first, squares=("sum",), limits=_SUM_OF_SQUARES
    )


def _sweep(rule: Any, lr: Any, options: Any, weight_decay: float, maximize: bool = False) -> Sweep:
    lr = lr if on_device(lr) else number("lr", lr)
    sign = -1.0 if flag("maximize", maximize) else 1.0
    return Sweep(rule, lr, options, number("weight_decay", weight_decay), sign)


def number(name: str, value: Any, below: float = math.inf) -> float:
    if not (_is_real(value) and 0 <= value < below):
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be a number, {limit} and not negative, got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not (_is_real(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be positive and finite, got {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def _is_real(value: Any) -> bool:
    return isinstance(value, float | numbers.Real)
