"""What the optimizer classes share: parameter groups, gradients, and state that can be saved."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fastgrad.backend import Array, atomic
from fastgrad.backend.device.arrays import SCALAR_TYPES, to_host, to_library
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.gate import is_torch, view_of
from fastgrad.backend.device.tracing import recording
from fastgrad.optim import operands
from fastgrad.optim.config import Config, Policy, number, policy_of
from fastgrad.optim.plan import Member, Plan
from fastgrad.optim.state import check_target, loaded_state
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import is_sparse

Group = dict[str, Any]
State = dict[str, Array]

_IMMUTABLE = SCALAR_TYPES | {str, type(None)}


class _Settings(NamedTuple):
    """The checked options."""

    configs: list[Config]
    members: Sequence[Member]
    policy: Policy
    source: list[
        Any
    ]  # The `contents_of` that they came from, or none if those could change unseen.


class Optimizer:
    """The base of the optimizers.

    `params` holds tensors, plain arrays, or groups: dicts with "params" and any options of their
    own. `max_grad_norm` scales all gradients down together until their norm is at most that.

    A gradient that is not finite, or could overflow the state, raises FloatingPointError and
    changes nothing. `skip_nonfinite` skips such a step, and `check_finite=False` saves the pass.
    """

    check_finite = True
    _last_settings: _Settings | None = None

    def __init__(self, params: Iterable[Any], *, check_finite: bool, **defaults: Any) -> None:
        if isinstance(params, Mapping) or _is_one_param(params):
            raise TypeError("params must be a list of tensors, arrays or groups; wrap one in [ ].")
        given = _in_order(params)
        if any(isinstance(item, tuple) for item in given):
            raise TypeError("params cannot hold pairs; pass parameters(), not named_parameters().")
        grouped = all(isinstance(item, Mapping) for item in given)
        self.param_groups = [
            _group(group, defaults) for group in (given if grouped else [{"params": given}])
        ]
        self.check_finite, self._params = check_finite, self._listed()
        if not self._params or len(set(map(id, self._params))) < len(self._params):
            raise ValueError("params must hold at least one parameter, and none of them twice.")
        self._states: list[State] = [{} for _ in self._params]
        self._plan = Plan()
        self._complete: list[Any] = []  # The groups' moments that `_states` has already.
        for group in self.param_groups:
            for param in group["params"]:
                _check_param(param, group)
        for config in self._settings().configs:
            if len(config.moments) != (rule := config.updates[-1].rule).moments:
                raise TypeError(f"Give a name, or None, to each of {rule.name}'s moments.")

    @staticmethod
    def _config(*args: Any, **options: Any) -> Config:
        """Check a group's options, which come by keyword, and return them as a `Config`."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_last_settings"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Tensors unpickle on the current backend, so their state must follow them there."""
        vars(self).update(attributes, _complete=[], _plan=Plan())
        vars(self).pop("_stepper", None)
        for param, state in zip(self._params, self._states, strict=True):
            xp = library_of(operands.target(param, "param"))
            state.update({name: to_library(array, xp) for name, array in state.items()})

    def _listed(self) -> list[Any]:
        return [param for group in self.param_groups for param in group["params"]]

    def _checked(self, groups: Sequence[Group]) -> tuple[list[Config], list[int], Policy]:
        policy, pairs = policy_of(groups, self.check_finite), enumerate(self.param_groups)
        for group in groups:
            number("lr", group["lr"])
        configs = [type(self)._config(**group) for group in groups]
        return configs, [i for i, group in pairs for _ in group["params"]], policy

    def _settings(self) -> _Settings:
        """Return the options, checked again if any has changed, and create the state they need."""
        contents = [self.check_finite, *contents_of(self.param_groups)]
        if self._last_settings and _are_the_same(contents, self._last_settings.source):
            return self._last_settings
        if not _are_the_same(self._listed(), self._params):
            raise ValueError("The parameters in param_groups have changed; make a new optimizer.")
        configs, groups, policy = self._checked(self.param_groups)
        needs = [[config.moments for config in configs], groups]
        members = list(zip(groups, self._params, self._states, strict=True))
        if needs != self._complete:
            for group, param, state in members:
                array = operands.target(param, "param")
                for name in configs[group].kept_names(array):
                    if name not in state:
                        state[name] = configs[group].fresh(name, array)
            self._complete = needs
        source = contents if all(map(_is_watchable, self.param_groups)) else []
        self._last_settings = _Settings(configs, members, policy, source)
        return self._last_settings

    @property
    def lr(self) -> float:
        """The learning rate that all groups have. Setting it sets every group's."""
        rates = [float(group["lr"]) for group in self.param_groups]
        if len(set(rates)) > 1:
            raise ValueError(
                f"The groups have different learning rates, {rates}. Read or scale each one: "
                '`for group in optimizer.param_groups: group["lr"] *= 0.5`.'
            )
        return rates[0]

    @lr.setter
    def lr(self, lr: float) -> None:
        number("lr", lr)
        for group in self.param_groups:
            group["lr"] = lr

    def step(self, grads: Sequence[Any] | None = None) -> None:
        """Update each parameter that has a gradient: all of them, or none if anything is wrong.

        `grads` has one entry for each parameter, None to skip it, and is used in place of `.grad`.
        """
        if tape := recording():
            tape.step(self, grads)
            return
        with atomic():
            (configs, members, policy, _), count = self._settings(), len(self._params)
            if grads is None:
                grads = list(map(own_gradient, self._params))
            elif not isinstance(grads, list | tuple) or len(grads) != count:
                raise ValueError(f"grads must be a list of {count}, one for each parameter.")
            self._plan.step(configs, members, grads, policy)

    def zero_grad(self) -> None:
        """Clear every parameter's gradient."""
        for param in self._params:
            if isinstance(param, Tensor):
                param._grad_holder()._grad = None
            elif hasattr(param, "grad"):
                param.grad = None

    @atomic()
    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the options and the state, in plain values and host arrays."""
        self._settings()
        return {
            "param_groups": [
                copy.deepcopy({**group, "params": len(group["params"])})
                for group in self.param_groups
            ],
            "state": [
                {name: to_host(a) if on_device(a) else a.copy() for name, a in state.items()}
                for state in self._states
            ],
        }

    @atomic()
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take on what `state_dict` returned: all of it, or nothing if it does not fit."""
        if mismatch := _mismatch(saved, self.param_groups):
            raise ValueError(
                f"This state is not from a {type(self).__name__} with the same parameter groups: "
                f"{mismatch}."
            )
        configs, groups, _ = self._checked(saved["param_groups"])
        states = []
        for i, param, state in zip(groups, self._params, saved["state"], strict=True):
            config = configs[i]
            if missing := [name for name in config.state_names() if name not in state]:
                raise ValueError(f"This state lacks {missing} for one of the parameters.")
            states.append(loaded_state(config, operands.target(param, "param"), state))
        for group, options in zip(self.param_groups, saved["param_groups"], strict=True):
            group.update(copy.deepcopy(options), params=group["params"])
        self._states, self._plan = states, Plan()
        self._complete, self._last_settings = [], None


def options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of an `__init__`, given its `locals()`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "__class__")}


def contents_of(groups: Sequence[Group]) -> list[Any]:
    """Return the objects in the groups and in their lists, of which an edit replaces some."""
    contents: list[Any] = []
    for group in groups:
        contents += group
        for value in group.values():
            contents.append(value)
            if type(value) is list:
                contents += value
    return contents


def _is_watchable(group: Group) -> bool:
    """Return whether the options can change only in ways that `contents_of` shows."""
    for name, value in group.items():
        if type(value) in _IMMUTABLE or (name == "params" and type(value) is list):
            continue
        if type(value) not in (list, tuple) or not _IMMUTABLE.issuperset(map(type, value)):
            return False
    return True


def _are_the_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_one_param(value: Any) -> bool:
    return isinstance(value, Tensor) or is_torch(value) or view_of(value) is not None


def _in_order(params: Any) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError("params must keep their order, to match saved state; pass a list.")
    if hasattr(params, "parameters"):
        raise TypeError(f"params is a whole {type(params).__name__}; pass its parameters().")
    return list(params)


def _group(given: Mapping[str, Any], defaults: Group) -> Group:
    if given.keys() - defaults.keys() != {"params"}:
        raise ValueError(f'A group has "params" and any of {list(defaults)}, not {list(given)}.')
    params = [given["params"]] if _is_one_param(given["params"]) else _in_order(given["params"])
    return {**defaults, **given, "params": params}


def _check_param(param: Any, group: Group) -> None:
    owner = param._family_base() if isinstance(param, Tensor) else param
    if not getattr(owner, "is_leaf", True):
        raise ValueError("A computed tensor cannot be optimized; pass the leaves behind it.")
    if is_sparse(param) and group.get("per_row"):
        raise ValueError("per_row needs dense parameters; put a sparse one in a group without it.")
    check_target("A parameter", operands.target(param, "A parameter"))


def own_gradient(param: Any) -> Any:
    """Return the `.grad` of a tensor, ours or PyTorch's, without a warning."""
    if isinstance(param, Tensor):
        return param._current_grad()
    if not hasattr(param, "grad"):
        raise ValueError("A plain array has no .grad; pass the gradients as step(grads).")
    return param.grad


def _mismatch(saved: Any, groups: Sequence[Group]) -> str | None:
    """Return how the outline of a saved state differs from that of `groups`, if it does."""
    try:
        options = [set(group.keys()) for group in saved["param_groups"]]
        sizes = [group["params"] for group in saved["param_groups"]]
        count = len([state.keys() for state in saved["state"]])
    except (AttributeError, IndexError, KeyError, TypeError):
        return "it is not what the state_dict() of one of fastgrad.optim's classes returns"
    if sizes != (own := [len(group["params"]) for group in groups]):
        return f"its groups have {sizes} parameters, and these have {own}"
    if count != sum(own):
        return f"it has state for {count} of {sum(own)} parameters"
    for names, group in zip(options, groups, strict=True):
        if odd := names ^ group.keys():
            return f"only one of the two has the options {sorted(map(str, odd))}"
    return None
