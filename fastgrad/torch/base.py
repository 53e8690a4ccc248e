"""A `torch.optim.Optimizer` whose steps are taken by fastgrad's kernels."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sized
from typing import Any, ClassVar

import torch
from torch.utils.dlpack import from_dlpack

from fastgrad import optim
from fastgrad.backend import Array, atomic
from fastgrad.optim import operands
from fastgrad.optim.config import Config, policy_of
from fastgrad.optim.groups import Group, options_of
from fastgrad.optim.plan import Plan
from fastgrad.optim.readings import HasReadings, Readings
from fastgrad.optim.state import loaded_state

State = dict[str, Any]

# These say how PyTorch computes a step, and not what it computes. A loaded state leaves them alone.
_METHODS = {"foreach", "fused", "capturable", "differentiable"}
_REFUSED = {
    "capturable": "be captured in a CUDA graph",
    "differentiable": "be differentiated",
}
_TELLTALES = {"alpha", "b0", "betas", "dampening", "eps", "lr_decay"}  # No two rules have the same.
_SHAPE, _DTYPE, _LAYOUT, _IS_CPU = map(operator.attrgetter, ("shape", "dtype", "layout", "is_cpu"))


class FusedOptimizer(HasReadings, torch.optim.Optimizer):
    """The base of `fastgrad.torch`'s optimizers. Their state has PyTorch's names and shapes."""

    _twin: ClassVar[type[optim.Optimizer]]
    check_finite = False

    def __init__(self, params: Any, *, check_finite: bool, **defaults: Any) -> None:
        self.check_finite, self._readings = check_finite, Readings()
        super().__init__(params, defaults)
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        own = {"check_finite": self.check_finite, "_readings": self._readings}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_readings", Readings())
        self._forget()

    def _forget(self) -> None:
        self._plan = Plan()
        self._last_outline: Any = None
        self._seen: dict[int, Any] = {}  # The state that the plan has, by its parameter's id.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, if its options are good."""
        if isinstance(param_group, dict):
            options = {**self.defaults, **param_group}
            policy_of([*self.param_groups, options], self.check_finite)
            self._config_of(options)
        super().add_param_group(param_group)

    def _config_of(self, group: Group) -> Config:
        for name, ability in _REFUSED.items():
            if group.get(name):
                raise ValueError(
                    f"fastgrad's steps cannot {ability}; for {name}=True, use torch.optim's class."
                )
        return self._twin._config(**{key: _plain(x) for key, x in options_of(group).items()})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @atomic()
    def _step(self) -> None:
        configs = list(map(self._config_of, self.param_groups))
        policy = policy_of(self.param_groups, self.check_finite)
        grouped = [self._gradients(group) for group in self.param_groups]
        grads = [grad for own in grouped for grad in own if grad is not None]
        params = [
            [param for param, grad in zip(group["params"], own, strict=True) if grad is not None]
            for group, own in zip(self.param_groups, grouped, strict=True)
        ]
        outline = self._outline(configs, params, grads)
        if outline and outline == self._last_outline:
            addresses = [*map(torch.Tensor.data_ptr, grads)]
            if self._plan.repeat(configs, addresses, policy, self._readings):
                return
        self._last_outline = None
        members = [
            (i, p, self._state_for(configs[i], p)) for i, own in enumerate(params) for p in own
        ]
        is_taken = self._plan.step(configs, members, grads, policy, self._readings)
        started = [(p, state) for _, p, state in members if state is not self.state.get(p)]
        if not started:
            self._last_outline = outline
        elif is_taken:  # Only now, so that a refused step leaves no state behind.
            for param, state in started:
                self.state[param].update(state)

    def _outline(self, configs: list[Config], grouped: list[list[Any]], grads: list[Any]) -> Any:
        """Return all that a step's checks depend on, or None unless it is dense and on the CPU.

        PyTorch's attributes are read a list at a time, as they take longer than a small update.
        """
        if {*map(type, grads)} != {torch.Tensor} or {*map(_LAYOUT, grads)} != {torch.strided}:
            return None
        params = [*itertools.chain(*grouped)]
        if not all(map(_IS_CPU, params)) or any(map(torch.Tensor.is_neg, grads)):
            return None
        states, tensors = filter(None, map(self.state.get, params)), params + grads
        return (
            [(config.moments, config.per_row) for config in configs],
            [[*map(id, own)] for own in grouped],
            _addresses([*itertools.chain(params, *map(dict.values, states))]),
            [[*map(read, tensors)] for read in (_SHAPE, _DTYPE, torch.Tensor.stride)],
        )

    def _state_for(self, config: Config, param: torch.Tensor) -> State:
        """Return a parameter's state, or a completed copy, and tell the plan if it is new.

        Anyone may replace, move or clear a PyTorch optimizer's state.
        """
        state = self.state.get(param, {})
        if self._seen.get(id(param)) != (config.moments, param.dtype, _addresses(state.values())):
            state = completed(config, param, state)
            self._seen[id(param)] = config.moments, param.dtype, _addresses(state.values())
            self._plan.forget(param)
        return state

    def _gradients(self, group: Group) -> list[Any]:
        return [param.grad for param in group["params"]]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take on a state of this class or of PyTorch's: all of it, or nothing if it does not fit.

        Options that it lacks, as PyTorch's lacks `max_grad_norm`, stay as they are.
        """
        states = {}

        # PyTorch would round the state to each parameter's dtype, so it is given only the groups.
        # As the innermost hooks, these two follow a user's pre-hooks and precede the post-hooks.
        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._loaded_groups(saved.get("param_groups", ()))
            for group, own in zip(groups, self.param_groups, strict=True):
                config = self._config_of(group)
                for key, param in zip(group["params"], own["params"], strict=True):
                    if state := saved["state"].get(key):
                        states[param] = self._loaded_state(config, param, state)
            return {**saved, "param_groups": groups, "state": {}}

        def put(_: Any) -> None:
            self.state.update(states)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_groups(self, saved: list[Group]) -> list[Group]:
        rule = _TELLTALES & self.defaults.keys()
        is_same_rule = all(_TELLTALES & group.keys() == rule for group in saved)
        if _sizes(saved) != _sizes(self.param_groups) or not is_same_rule:
            raise ValueError(
                f"This state is not from a {type(self).__name__} with the same parameter groups."
            )
        groups = []
        for group, own in zip(saved, self.param_groups, strict=True):
            options = {key: own[key] for key in self.defaults if key in own}
            groups.append(options | {key: x for key, x in group.items() if key not in _METHODS})
        policy_of(groups)
        return groups

    def _loaded_state(self, config: Config, param: torch.Tensor, saved: State) -> State:
        """Return a checked copy of a parameter's saved state."""
        if torch.nn.parameter.is_lazy(param):
            raise ValueError("A lazy module has no shapes yet; load the model's state first.")
        # PyTorch makes a buffer only when it first steps with momentum, so that may be absent.
        needed = [name for name in config.state_names() if name != "momentum_buffer"]
        if missing := [name for name in needed if name not in saved]:
            raise ValueError(f"This state lacks {missing} for one of the parameters.")
        arrays = {name: _dense(value) for name, value in saved.items() if value is not None}
        if "step" in arrays:
            arrays["step"] = [float(arrays["step"])]
        state = loaded_state(config, operands.target(param, "param"), arrays)
        return {name: _as_tensor(name, array) for name, array in state.items()}


def completed(config: Config, param: Any, state: State) -> State:
    """Return `state` if it has all that a step needs, and else a copy with the rest added."""
    if not (missing := [name for name in config.kept_names(param) if state.get(name) is None]):
        return state
    array = operands.target(param, "param")
    return state | {name: _as_tensor(name, config.fresh(name, array)) for name in missing}


def _addresses(values: Collection[Any]) -> list[int]:
    try:
        return [*map(torch.Tensor.data_ptr, values)]
    except TypeError:  # Someone keeps more than tensors in the state.
        return [value.data_ptr() for value in values if isinstance(value, torch.Tensor)]


def _as_tensor(name: str, array: Array) -> torch.Tensor:
    return from_dlpack(array.reshape(()) if name == "step" else array)


def _dense(value: Any) -> Any:
    return value.to_dense() if isinstance(value, torch.Tensor) else value


def _plain(option: Any) -> Any:
    """Return an option with numbers in place of one-element tensors, which PyTorch allows."""
    if type(option) in (list, tuple):
        return tuple(map(_plain, option))
    return option.item() if isinstance(option, torch.Tensor) and option.numel() == 1 else option


def _sizes(groups: Iterable[Group]) -> list[int | None]:
    """Return each group's size, or None for one saved by `fastgrad.optim`, which cannot load."""
    return [len(g["params"]) if isinstance(g["params"], Sized) else None for g in groups]
