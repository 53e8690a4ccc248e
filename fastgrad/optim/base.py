"""What the optimizer classes share: parameter groups, gradients, and state that can be saved."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, address, atomic
from fastgrad.backend.device.arrays import SCALAR_TYPES, to_host, to_library
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.tracing import recording
from fastgrad.optim import groups, operands
from fastgrad.optim.arguments import number
from fastgrad.optim.config import Config, Policy, policy_of
from fastgrad.optim.groups import Group
from fastgrad.optim.plan import Member, Plan
from fastgrad.optim.readings import HasReadings, Readings
from fastgrad.optim.state import loaded_state
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import is_sparse

State = dict[str, Array]

_IMMUTABLE = SCALAR_TYPES | {str, type(None)}


class _Settings(NamedTuple):
    """The checked options."""

    configs: list[Config]
    members: Sequence[Member]
    policy: Policy
    source: list[Any]  # Their `contents_of`, or nothing if they could change unseen.


class Optimizer(HasReadings):
    """The base of the optimizers.

    `params` holds tensors, plain arrays, or groups: dicts with "params" and any options of their
    own. Parameters may have names, as a dict or as pairs. `max_grad_norm` scales all gradients down
    together until their norm is at most that.

    A gradient that is not finite, or could overflow the state, raises FloatingPointError and
    changes nothing. `skip_nonfinite` skips such a step. `check_finite=False` turns the check off,
    which saves reading the gradients twice.
    """

    check_finite = True  # Older pickles lack it.
    _last_settings: _Settings | None = None

    def __init__(self, params: Iterable[Any], *, check_finite: bool, **defaults: Any) -> None:
        self.param_groups = [groups.new_group(g, defaults) for g in groups.given_groups(params)]
        groups.check_together(self.param_groups)
        self.check_finite, self._defaults = check_finite, defaults
        self._params = groups.listed(self.param_groups)
        self._states: list[State] = [{} for _ in self._params]
        self._plan, self._readings = Plan(), Readings()
        self._complete: list[Any] = []  # The groups' moments that `_states` has already.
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
        # Older pickles have a stepper, and lack the other two.
        vars(self).pop("_stepper", None)
        vars(self).setdefault("_readings", Readings())
        vars(self).setdefault("_defaults", groups.options_of(self.param_groups[0]))
        for param, state in zip(self._params, self._states, strict=True):
            xp = library_of(operands.target(param, "param"))
            state.update({name: to_library(array, xp) for name, array in state.items()})

    def _checked(self, options: Sequence[Group]) -> tuple[list[Config], Policy]:
        policy = policy_of(options, self.check_finite)
        for group in options:
            number("lr", group["lr"])
        return [type(self)._config(**group) for group in options], policy

    def _group_numbers(self) -> list[int]:
        return [i for i, group in enumerate(self.param_groups) for _ in group["params"]]

    def _settings(self) -> _Settings:
        """Return the options, checked again if any has changed, and create the state they need."""
        contents = [self.check_finite, *contents_of(self.param_groups)]
        if self._last_settings and _are_the_same(contents, self._last_settings.source):
            return self._last_settings
        if not _are_the_same(groups.listed(self.param_groups), self._params):
            raise ValueError(
                "The parameters in param_groups have changed; add more with add_param_group."
            )
        (configs, policy), numbers = self._checked(self.param_groups), self._group_numbers()
        needs = [[config.moments for config in configs], numbers]
        members = list(zip(numbers, self._params, self._states, strict=True))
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

    @atomic()
    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a dict with "params". The options that it lacks are those given at the start."""
        group = groups.new_group(param_group, self._defaults)
        groups.check_together([*self.param_groups, group])
        self._checked([*self.param_groups, group])
        self.param_groups.append(group)
        self._params += group["params"]
        self._states += [{} for _ in group["params"]]

    def step(self, grads: Sequence[Any] | Mapping[str, Any] | None = None) -> None:
        """Update each parameter that has a gradient: all of them, or none if anything is wrong.

        `grads` has one entry for each parameter, None to skip it, and is used in place of `.grad`.
        It is a list, or for named parameters it may be a dict.
        """
        if grads is not None and isinstance(grads, Mapping):
            grads = groups.in_order_of(self.param_groups, grads)
        count = len(self._params)
        if grads is not None and (not isinstance(grads, list | tuple) or len(grads) != count):
            raise ValueError(f"grads must be a list of {count}, one for each parameter.")
        if tape := recording():
            tape.step(self, grads)
            return
        with atomic():
            configs, members, policy, _ = self._settings()
            if grads is None:
                grads = list(map(own_gradient, self._params))
            self._plan.step(configs, members, grads, policy, self._readings)

    def _replayed_step(self, recording: object, grads: Sequence[Any]) -> None:
        """`step` for a recording, which guards the parameters and always lays `grads` out alike."""
        with atomic():
            (configs, members, policy, _), plan = self._settings(), self._plan
            if plan.last_taken_for is recording:
                addresses = [address(grad) for grad in grads if grad is not None]
                if plan.repeat(configs, addresses, policy, self._readings):
                    return
            plan.step(configs, members, grads, policy, self._readings)
            if all(grad is None or type(grad) is np.ndarray for grad in grads):
                plan.last_taken_for = recording

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every parameter's gradient to None, or else fill it with zeros."""
        for param in self._params:
            if set_to_none and isinstance(param, Tensor):
                param._grad_holder()._grad = None
            elif not set_to_none and (isinstance(param, Tensor) or hasattr(param, "grad")):
                _zero(param)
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
        if mismatch := groups.mismatch(saved, self.param_groups):
            raise ValueError(
                f"This state is not from a {type(self).__name__} with the same parameter groups: "
                f"{mismatch}."
            )
        (configs, _), states = self._checked(saved["param_groups"]), []
        stored = groups.states_in_order(saved, self.param_groups)
        for i, param, state in zip(self._group_numbers(), self._params, stored, strict=True):
            states.append(loaded_state(configs[i], operands.target(param, "param"), state))
        for group, options in zip(self.param_groups, saved["param_groups"], strict=True):
            group.update(copy.deepcopy(groups.options_of(options)))
        self._states, self._plan = states, Plan()
        self._complete, self._last_settings = [], None


def options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of an `__init__`, given its `locals()`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "__class__")}


def contents_of(param_groups: Sequence[Group]) -> list[Any]:
    """Return the objects in the groups and in their lists, of which an edit replaces some."""
    contents: list[Any] = []
    for group in param_groups:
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


def _zero(param: Any) -> None:
    """Fill a gradient with zeros. Zeroed rows would still be stepped, so those are dropped."""
    if (grad := own_gradient(param)) is None:
        return
    if not isinstance(param, Tensor):
        param.grad = grad.detach().zero_()
    elif is_sparse(grad) and not is_sparse(param):
        param.grad = None
    else:
        grad._array[...] = 0
        operands.count_write(grad)


def own_gradient(param: Any) -> Any:
    """Return the `.grad` of a tensor, ours or PyTorch's, without a warning."""
    if isinstance(param, Tensor):
        return param._current_grad()
    if not hasattr(param, "grad"):
        raise ValueError("A plain array has no .grad; pass the gradients as step(grads).")
    return param.grad
