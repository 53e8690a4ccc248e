"""Optimizer kernels on plain arrays.

They update NumPy and CuPy arrays, tensors, PyTorch tensors and writable DLPack exports in place,
where `param` lives. Everything is checked before anything is written.

The `*_step` functions are the classes' own updates, and descend. State with the shape of `param`
is float64 for a float64 `param`, else float32. With `indices`, `grad[i]` belongs to row
`indices[i]`: repeated rows are added first, and other rows are left as they are.

For a float16 or bfloat16 `param`, pass a `remainder`: float32 zeros of its shape. It keeps what
rounding takes off each step, so that updates too small for `param` add up.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, cast

import numpy as np

from fastgrad.backend import Array, atomic
from fastgrad.backend.device.arrays import checked_dtype, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.tracing import recording
from fastgrad.kernels.formulas import updates
from fastgrad.kernels.interface import BFLOAT16, Update
from fastgrad.optim import operands
from fastgrad.optim.arguments import number
from fastgrad.optim.config import REMAINDER, Config, Policy, Scalar
from fastgrad.optim.optimizers import SGD, Adagrad, Adam, Lion, RMSprop, WNGrad
from fastgrad.optim.plan import Plan
from fastgrad.optim.readings import Readings
from fastgrad.optim.state import State
from fastgrad.tensor.dispatch import bare_array, is_sparse

P = ParamSpec("P")
R = TypeVar("R")

_SEQ_B = Scalar("seq_b", is_count=False)


def _recorded_whole(function: Callable[P, R]) -> Callable[P, R]:
    """Have `fg.jit` note a step as one call, which writes to all of its arrays but the inputs."""

    @functools.wraps(function)
    def step(*args: P.args, **kwargs: P.kwargs) -> R:
        if tape := recording():
            return cast(R, tape.update(function, args, kwargs, inputs=("grad", "lr", "indices")))
        return function(*args, **kwargs)

    return step


@_recorded_whole
def wngrad(
    param: Any,
    seq_b: Any,
    grad: Any,
    lr: Any,
    *,
    epsilon: float = 1e-5,
    output_effective_lr: bool = False,
    output_effective_lr_and_update: bool = False,
) -> tuple[Any, ...]:
    """Apply Caffe2's Wngrad operator in one pass over memory, and return `(param, seq_b)`.

    With `b` the value of the one-element `seq_b` on entry::

        param += lr / (b + epsilon) * grad
        seq_b  = b + sum(grad**2) / (b + epsilon)

    The update is added, so a negative `lr` descends. `output_effective_lr` also returns
    `lr / (b + epsilon)`, shaped like `seq_b`; `output_effective_lr_and_update` returns that and
    what was added to `param`.
    """
    config, state = _caffe2(seq_b, lr, epsilon, is_sparse=False), {"seq_b": seq_b}
    extras = []
    if output_effective_lr or output_effective_lr_and_update:
        extras.append(operands.like(seq_b, _effective_lr(config, operands.target(seq_b, "seq_b"))))
    if output_effective_lr_and_update:
        array = operands.target(param, "param")
        config = config._replace(moments=(None, "update"))
        state["update"] = config.fresh("update", array)
    _step(config, param, state, grad, None)
    if output_effective_lr_and_update:
        dtype = np.float32 if array.dtype == BFLOAT16 else checked_dtype(array.dtype)
        with np.errstate(over="ignore"):
            update = state["update"].astype(dtype, copy=False)
        extras.append(operands.like(param, update))
    return param, seq_b, *extras


@_recorded_whole
def sparse_wngrad(
    param: Any, seq_b: Any, indices: Any, grad: Any, lr: Any, *, epsilon: float = 1e-5
) -> tuple[Any, Any]:
    """Apply Caffe2's SparseWngrad operator, and return `(param, seq_b)`.

    With `b` the value of the one-element `seq_b` on entry::

        param[indices[i]] += lr / (b + epsilon) * grad[i]
        seq_b = b + sum(grad**2) / b

    Indices run from 0 to `len(param) - 1`. Repeated ones each add their step.
    """
    if indices is None:
        raise TypeError("indices must be integers, got None; wngrad takes a dense gradient.")
    _step(_caffe2(seq_b, lr, epsilon, is_sparse=True), param, {"seq_b": seq_b}, grad, indices)
    return param, seq_b


@_recorded_whole
def wngrad_step(
    param: Any,
    b: Any,
    grad: Any,
    lr: Any = 1.0,
    *,
    variant: Literal["paper", "caffe2"] = "paper",
    indices: Any = None,
    epsilon: float = 1e-9,
    momentum: float = 0.0,
    momentum_buffer: Any = None,
    weight_decay: float = 0.0,
    remainder: Any = None,
) -> None:
    """Take a step of `WNGrad`. `b` has one element, or one for each row of `param`."""
    config = WNGrad._config(
        lr=operands.learning_rate(lr),
        variant=variant,
        epsilon=epsilon,
        momentum=momentum,
        weight_decay=weight_decay,
    )
    _step(config, param, {"b": b, **_buffer(momentum, momentum_buffer)}, grad, indices, remainder)


@_recorded_whole
def sgd_step(
    param: Any,
    grad: Any,
    lr: Any = 1e-3,
    *,
    indices: Any = None,
    momentum: float = 0.0,
    momentum_buffer: Any = None,
    dampening: float = 0.0,
    step: Any = None,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    remainder: Any = None,
) -> None:
    """Take a step of `SGD`. Only `dampening` needs `step`, a one-element count that starts at 0."""
    config = SGD._config(
        lr=operands.learning_rate(lr),
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
    )
    state = {"step": _count(step, param, dampening, "dampening")}
    _step(config, param, {**state, **_buffer(momentum, momentum_buffer)}, grad, indices, remainder)


@_recorded_whole
def adam_step(
    param: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    step: Any,
    grad: Any,
    lr: Any = 1e-3,
    *,
    indices: Any = None,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    max_exp_avg_sq: Any = None,
    remainder: Any = None,
) -> None:
    """Take a step of `Adam`, or of `AdamW` with `decoupled_weight_decay`.

    All the state starts at 0. `step` has one element, and is raised by 1. Giving `max_exp_avg_sq`
    makes this AMSGrad.
    """
    config = Adam._config(
        lr=operands.learning_rate(lr),
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        amsgrad=max_exp_avg_sq is not None,
    )
    state = zip(config.state_names(), (step, exp_avg, exp_avg_sq, max_exp_avg_sq), strict=False)
    _step(config, param, dict(state), grad, indices, remainder)


@_recorded_whole
def adagrad_step(
    param: Any,
    sum: Any,
    grad: Any,
    lr: Any = 1e-2,
    *,
    indices: Any = None,
    eps: float = 1e-10,
    lr_decay: float = 0.0,
    step: Any = None,
    weight_decay: float = 0.0,
    remainder: Any = None,
) -> None:
    """Take a step of `Adagrad`. Only `lr_decay` needs `step`, a one-element count from 0."""
    config = Adagrad._config(
        lr=operands.learning_rate(lr), eps=eps, lr_decay=lr_decay, weight_decay=weight_decay
    )
    state = {"step": _count(step, param, lr_decay, "lr_decay"), "sum": sum}
    _step(config, param, state, grad, indices, remainder)


@_recorded_whole
def rmsprop_step(
    param: Any,
    square_avg: Any,
    grad: Any,
    lr: Any = 1e-2,
    *,
    indices: Any = None,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    momentum_buffer: Any = None,
    grad_avg: Any = None,
    remainder: Any = None,
) -> None:
    """Take a step of `RMSprop`. All the state starts at 0. Giving `grad_avg` makes it centered."""
    config = RMSprop._config(
        lr=operands.learning_rate(lr),
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        momentum=momentum,
        centered=grad_avg is not None,
    )
    state = {"step": _count(None, param), "square_avg": square_avg}
    state |= {} if grad_avg is None else {"grad_avg": grad_avg}
    _step(config, param, {**state, **_buffer(momentum, momentum_buffer)}, grad, indices, remainder)


@_recorded_whole
def lion_step(
    param: Any,
    exp_avg: Any,
    grad: Any,
    lr: Any = 1e-4,
    *,
    indices: Any = None,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    remainder: Any = None,
) -> None:
    """Take a step of `Lion`. `exp_avg` starts at 0."""
    config = Lion._config(lr=operands.learning_rate(lr), betas=betas, weight_decay=weight_decay)
    _step(
        config, param, {"step": _count(None, param), "exp_avg": exp_avg}, grad, indices, remainder
    )


@atomic()
def _step(
    config: Config, param: Any, state: State, grad: Any, indices: Any, remainder: Any = None
) -> None:
    config = config._replace(per_row=None, has_remainder=remainder is not None)
    if remainder is not None:
        if operands.target(param, "param").itemsize != 2:
            raise TypeError("remainder is for a float16 or bfloat16 param; leave it out.")
        state = {**state, REMAINDER: remainder}
    if grad is None:
        raise TypeError("grad is None; call backward() first, or leave this parameter out.")
    if indices is not None:
        if is_sparse(param) or is_sparse(grad) or getattr(grad, "is_sparse", False):
            raise TypeError(
                "indices go with a dense param and dense rows of gradient; leave them out."
            )
        rows = operands.RowNumbers(bare_array(indices, "An optimizer"))
        grad = operands.Indexed(operands.gradient(grad, param)[0], rows)
    if Plan().step([config], [(0, param, state)], [grad], Policy(), Readings()):
        operands.count_write(*state.values())


def _caffe2(seq_b: Any, lr: Any, epsilon: float, is_sparse: bool) -> Config:
    lr, epsilon = operands.learning_rate(lr), number("epsilon", epsilon)
    if isinstance(lr, float) and not math.isfinite(lr):
        raise ValueError(f"lr must be finite, got {lr}.")
    if (b := operands.target(seq_b, "seq_b")).size != 1:
        raise ValueError(f"seq_b must have one element, but has shape {b.shape}.")
    step = Update(updates.wngrad, lr, (epsilon, 0.0), scale=-1.0, advances=not is_sparse)
    # b += S / b, where repeated indices count separately in S.
    growth = Update(updates.wngrad_growth, 1.0, merges_rows=False)
    return Config((step, growth) if is_sparse else (step,), (), _SEQ_B, least_lr=-math.inf)


@np.errstate(all="ignore")
def _effective_lr(config: Config, b: Array) -> Array:
    xp, (update,) = library_of(b), config.updates
    lr = update.lr if isinstance(update.lr, float) else to_library(update.lr, xp).reshape(())
    return xp.asarray(lr / (b.astype(np.float64) + update.options[0]), checked_dtype(b.dtype))


def _buffer(momentum: float, buffer: Any) -> State:
    if momentum and buffer is None:
        raise ValueError("momentum needs a momentum_buffer: zeros, in the shape of param.")
    return {"momentum_buffer": buffer} if momentum else {}


def _count(step: Any, param: Any, option: float = 0, name: str = "") -> Any:
    """Return `step`, or a count to throw away if the option that reads it is off."""
    if step is None and option:
        raise ValueError(f"{name} needs step, a one-element array that starts at 0.")
    return library_of(operands.target(param, "param")).zeros(1) if step is None else step
