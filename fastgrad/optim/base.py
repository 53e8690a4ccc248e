"""What the optimizer classes share: parameter groups, gradients, and state that can be saved."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.arrays import as_array, to_host, to_library, view_of
from fastgrad.backend.choice import library_of
from fastgrad.backend.update import Update, check_target, run
from fastgrad.optim import operands
from fastgrad.tensor.core import Tensor

Group = dict[str, Any]
State = dict[str, Array]


class Optimizer:
    """A subclass checks its options, starts a parameter's state, and describes one update."""

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        if isinstance(params, Tensor | Mapping) or view_of(params) is not None:
            raise TypeError("params must be a list of tensors, arrays or groups; wrap one in [ ].")
        given = list(params)
        grouped = all(isinstance(item, Mapping) for item in given)
        self.param_groups = [
            _group(group, defaults) for group in (given if grouped else [{"params": given}])
        ]
        params = [param for param, _ in self._members()]
        if not params or len(set(map(id, params))) < len(params):
            raise ValueError("params must hold at least one parameter, and none of them twice.")
        for group in self.param_groups:
            self._check_options(group)
        self._states = [self._initial_state(_checked(p), group) for p, group in self._members()]

    def _check_options(self, group: Group) -> None:
        raise NotImplementedError

    def _initial_state(self, param: Array, group: Group) -> State:
        raise NotImplementedError

    def _check_state(self, state: State) -> None:
        raise NotImplementedError

    def _update(self, param: Array, grad: Array, state: State, group: Group) -> Update:
        raise NotImplementedError

    def _members(self) -> list[tuple[Any, Group]]:
        return [(param, group) for group in self.param_groups for param in group["params"]]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, lr: float) -> None:
        self._check_options({**self.param_groups[0], "lr": lr})
        for group in self.param_groups:
            group["lr"] = lr

    def step(self, grads: Sequence[Any] | None = None) -> None:
        """Update each parameter that has a gradient: all of them, or none if anything is wrong.

        `grads` has one entry for each parameter, None to skip it, and is used in place of `.grad`.
        """
        members = self._members()
        if len(members) != len(self._states):
            raise ValueError(
                "Parameters were added to param_groups or removed; make a new optimizer."
            )
        if grads is None:
            grads = [_own_gradient(param) for param, _ in members]
        elif not isinstance(grads, list | tuple) or len(grads) != len(members):
            raise ValueError(f"grads must be a list of {len(members)}, one for each parameter.")
        for group in self.param_groups:
            self._check_options(group)
        updates, written = [], []
        for (param, group), grad, state in zip(members, grads, self._states, strict=True):
            if grad is not None:
                array = operands.target(param, "A parameter")
                updates.append(self._update(array, operands.gradient(grad, param), state, group))
                written.append(param)
        run(updates)
        for param in written:
            operands.count_write(param)

    def zero_grad(self) -> None:
        """Clear every parameter's gradient."""
        for param, _ in self._members():
            if isinstance(param, Tensor) or hasattr(param, "grad"):
                param.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the options and the state, in plain values and host arrays."""
        return {
            "param_groups": [{**g, "params": len(g["params"])} for g in self.param_groups],
            "state": [
                {name: np.array(to_host(array)) for name, array in state.items()}
                for state in self._states
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take on what `state_dict` returned: all of it, or nothing if it does not fit."""
        if _outline(saved) != _outline(self.state_dict()):
            raise ValueError(
                f"This state is not from a {type(self).__name__} with the same parameter groups."
            )
        states = [{name: as_array(v) for name, v in state.items()} for state in saved["state"]]
        for group in saved["param_groups"]:
            self._check_options(group)
        for state in states:
            self._check_state(state)
        for group, options in zip(self.param_groups, saved["param_groups"], strict=True):
            group.update(options, params=group["params"])
        for own, state in zip(self._states, states, strict=True):
            for name, array in own.items():
                array[...] = to_library(state[name], library_of(array))


def _group(given: Mapping[str, Any], defaults: Group) -> Group:
    if given.keys() - defaults.keys() != {"params"}:
        raise ValueError(f'A group has "params" and any of {list(defaults)}, not {list(given)}.')
    params = given["params"]
    single = isinstance(params, Tensor) or view_of(params) is not None
    return {**defaults, **given, "params": [params] if single else list(params)}


def _checked(param: Any) -> Array:
    if isinstance(param, Tensor) and not param._family_base().is_leaf:
        raise ValueError("A computed tensor cannot be optimized; pass the leaves behind it.")
    array = operands.target(param, "A parameter")
    check_target("A parameter", array)
    return array


def _own_gradient(param: Any) -> Any:
    if isinstance(param, Tensor):
        return param._current_grad()
    if not hasattr(param, "grad"):
        raise ValueError("A plain array has no .grad; pass the gradients as step(grads).")
    return param.grad


def _outline(saved: Any) -> Any:
    """Return what two states must agree on, or None if this is not a state at all."""
    try:
        groups = [(set(group), group["params"]) for group in saved["param_groups"]]
        return groups, [{k: np.shape(v) for k, v in state.items()} for state in saved["state"]]
    except (AttributeError, KeyError, TypeError):
        return None
