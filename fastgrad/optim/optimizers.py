"""The optimizer classes."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.choice import library_of
from fastgrad.backend.update import Update
from fastgrad.optim.base import Group, Optimizer, State


class WNGrad(Optimizer):
    """Gradient descent that finds its own step size (Wu, Ward and Bottou, 2018).

    Each parameter has one float64 `b`, which starts at `b0`. With `S = sum(grad**2)`::

        "paper":   b += lr**2 * S / b;                 param -= lr * grad / (b + epsilon)
        "caffe2":  param -= lr * grad / (b + epsilon);  b += S / (b + epsilon)

    No step of "paper" is longer than 1/2, at any learning rate. `params` holds tensors, plain
    arrays, or groups: dicts with "params" and any options of their own.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        *,
        b0: float = 1.0,
        variant: Literal["paper", "caffe2"] = "paper",
        epsilon: float = 1e-9,
    ) -> None:
        super().__init__(params, lr=lr, b0=b0, variant=variant, epsilon=epsilon)

    def _check_options(self, group: Group) -> None:
        if group["variant"] not in ("paper", "caffe2"):
            raise ValueError(f'variant must be "paper" or "caffe2", got {group["variant"]!r}.')
        if not 0 < group["b0"] < math.inf:
            raise ValueError(f"b0 must be positive and finite, got {group['b0']}.")
        for name in ("lr", "epsilon"):
            if np.ndim(group[name]) or not 0 <= group[name] < math.inf:
                raise ValueError(f"{name} must be a finite number from 0 up, got {group[name]}.")

    def _initial_state(self, param: Array, group: Group) -> State:
        return {"b": library_of(param).full(1, group["b0"], np.float64)}

    def _check_state(self, state: State) -> None:
        if not state["b"] > 0:
            raise ValueError(f"b must be positive, but this state has {state['b']}.")

    def _update(self, param: Array, grad: Array, state: State, group: Group) -> Update:
        lr, epsilon = float(group["lr"]), float(group["epsilon"])
        return Update(group["variant"], param, state["b"], grad, -lr, epsilon)
