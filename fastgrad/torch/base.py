"""A `torch.optim.Optimizer` whose steps are taken by fastgrad's kernels."""

import copy
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sized
from typing import Any, ClassVar

import torch
from torch.utils.dlpack import from_dlpack

from fastgrad import optim
from fastgrad.backend import Array, atomic
from fastgrad.optim import operands
from fastgrad.optim.config import Config, Policy, policy_of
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
_DTYPE, _GRAD, _IS_CPU, _LAYOUT = map(operator.attrgetter, ("dtype", "grad", "is_cpu", "layout"))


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
        vars(self).setdefault("_readings", Readings())  # Older pickles lack it.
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
        if len({*(params := self.param_groups[-1]["params"])}) < len(params):
            self.param_groups.pop()
            raise ValueError(
                "A parameter is listed twice, as a tied weight can be, and PyTorch would step it "
                "twice. List it once: `list(dict.fromkeys(params))`."
            )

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
        grouped = [group["params"] for group in self.param_groups]
        grads = [*map(_GRAD, itertools.chain(*grouped))]
        if type(None) in map(type, grads):
            grouped = [[param for param in own if param.grad is not None] for own in grouped]
            grads = [grad for grad in grads if grad is not None]
        outline = None
        if addresses := _plain_addresses(grads):
            outline = self._outline(grouped, grads)
            is_like = outline == self._last_outline
            if is_like and self._plan.repeat(configs, addresses, policy, self._readings):
                return
        self._last_outline = None
        if not self._step_anew(configs, policy, grouped):
            self._last_outline = outline

    def _outline(self, grouped: list[list[Any]], grads: list[Any]) -> Any:
        """Return all that a step's checks depend on, but for options and gradients' addresses.

        PyTorch's attributes are read a list at a time, as they take longer than a small update.
        """
        params = [*itertools.chain(*grouped)]
        states, tensors = filter(None, map(self.state.get, params)), params + grads
        return (
            [[*map(id, own)] for own in grouped],
            _places([*itertools.chain(params, *map(dict.values, states))]),
            [*map(torch.Tensor.stride, grads)],
            [*map(torch.Tensor.size, tensors)],
            [*map(_DTYPE, tensors)],
        )

    def _step_anew(self, configs: list[Config], policy: Policy, grouped: list[list[Any]]) -> bool:
        """Take a step with all its checks, and return whether it had to make any state.

        Anyone may replace, move or clear a PyTorch optimizer's state, so the plan is told of that.
        """
        members, grads, made, seen = [], [], {}, {}
        for i, (config, params) in enumerate(zip(configs, grouped, strict=True)):
            for param in params:
                state, grad = self.state.get(param, {}), self._gradient(config, param)
                if self._seen.get(id(param)) != (key := _key(config, param, state)):
                    self._plan.forget(param)
                    if (whole := self._completed(config, param, state)) is not state:
                        made[param], state, key = whole, whole, None
                seen[id(param)] = key
                if "step" in state and not (grad._nnz() if grad.is_sparse else grad.numel()):
                    # PyTorch counts a step on no entries, so a stand-in takes it.
                    param, grad = (param.new_zeros(1) for _ in range(2))
                    state = self._completed(config, param, {"step": state["step"]})
                members.append((i, param, state))
                grads.append(grad)
        self._seen = seen
        if self._plan.step(configs, members, grads, policy, self._readings):
            for param, state in made.items():  # Only now, so that a refused step leaves none.
                self.state[param].update(state)
        return bool(made)

    def _gradient(self, config: Config, param: Any) -> Any:
        return param.grad

    def _completed(self, config: Config, param: Any, state: State) -> State:
        """Return `state` if a step can use it, and else a copy with pieces added or converted."""
        wide, made = torch.float64 if param.itemsize == 8 else torch.float32, {}
        for name in config.kept_names(param):
            value, is_scalar = state.get(name), name == config.scalar.name
            if value is None:
                made[name] = _as_tensor(name, config.fresh(name, operands.target(param, "param")))
            elif not is_scalar:
                made[name] = torch.as_tensor(value, dtype=wide, device=param.device)
            elif not isinstance(value, torch.Tensor):
                made[name] = torch.as_tensor(value, dtype=torch.float64, device=param.device)
        return state if all(made[name] is state.get(name) for name in made) else state | made

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take on a state of this class or of PyTorch's: all of it, or nothing if it does not fit.

        Options that it lacks, as PyTorch's lacks `max_grad_norm`, stay as they are.
        """
        states = {}

        # PyTorch would round the state to each parameter's dtype, so it is given only the groups.
        # As the innermost hooks, these two follow a user's pre-hooks and precede the post-hooks.
        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._loaded_groups(saved.get("param_groups", ()))
            others = dict(saved["state"])
            for group, own in zip(groups, self.param_groups, strict=True):
                config = self._config_of(group)
                for key, param in zip(group["params"], own["params"], strict=True):
                    if state := others.pop(key, None):
                        states[param] = self._loaded_state(config, param, state)
            return {**saved, "param_groups": groups, "state": others}

        def put(_: Any) -> None:
            self.state.update(states)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_groups(self, saved: list[Group]) -> list[Group]:
        rule = _TELLTALES & self.defaults.keys()  # A user's own keys may be among the others.
        pairs = zip(saved, self.param_groups, strict=False)
        is_same_rule = all(rule <= _TELLTALES & group.keys() <= own.keys() for group, own in pairs)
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

    def _loaded_state(self, config: Config, param: Any, saved: State) -> State:
        """Return a checked copy of a parameter's saved state."""
        if torch.nn.parameter.is_lazy(param):
            raise ValueError("A lazy module has no shapes yet; load the model's state first.")
        names = [name for name in config.kept_names(param) if saved.get(name) is not None]
        arrays = {name: _dense(saved[name]) for name in names}
        if "step" in arrays:
            arrays["step"] = [float(arrays["step"])]
        # PyTorch makes a buffer only when it first steps with momentum, so that may be absent.
        state = loaded_state(config, operands.target(param, "param"), arrays, "momentum_buffer")
        unused = {name: copy.deepcopy(value) for name, value in saved.items() if name not in names}
        return unused | {name: _as_tensor(name, array) for name, array in state.items()}


def _plain_addresses(grads: list[Any]) -> list[int] | None:
    """Return their addresses, if all are dense and hold their values on the CPU."""
    if {*map(type, grads)} != {torch.Tensor} or {*map(_LAYOUT, grads)} != {torch.strided}:
        return None
    if not all(map(_IS_CPU, grads)) or any(map(torch.Tensor.is_neg, grads)):
        return None
    addresses = [*map(torch.Tensor.data_ptr, grads)]
    return addresses if all(addresses) else None  # Zeros may have no memory.


def _key(config: Config, param: torch.Tensor, state: State) -> Any:
    """Return something that changes when `state` must be looked at again."""
    return config.moments, param.dtype, [*state], _places(state.values())


def _places(values: Collection[Any]) -> Any:
    """Return the addresses and strides of tensors."""
    try:
        return [*map(torch.Tensor.data_ptr, values)], [*map(torch.Tensor.stride, values)]
    except (RuntimeError, TypeError):  # Someone keeps more than dense tensors in the state.
        tensors = [x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided]
        return [x.data_ptr() for x in tensors], [x.stride() for x in tensors]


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
