"""WNGrad for PyTorch models, on fastgrad's kernels. Importing this module imports PyTorch."""

from collections.abc import Callable, Iterable, Sized
from typing import Any, Literal

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fastgrad.torch needs PyTorch; install it, or use fastgrad.optim.", name="torch"
    ) from error

from fastgrad.backend import atomic
from fastgrad.optim import operands, optimizers
from fastgrad.optim.base import options_in
from fastgrad.optim.config import Config, policy_of
from fastgrad.optim.plan import Plan
from fastgrad.optim.state import loaded_state

__all__ = ["WNGrad"]

_ADDED = {"differentiable"}  # PyTorch puts this in the defaults when it loads a state.


class WNGrad(torch.optim.Optimizer):
    """`fastgrad.optim.WNGrad` as a PyTorch optimizer, for its schedulers, hooks and checkpoints.

    Parameters are float16, float32 or float64, and gradients are dense or sparse by rows. On a GPU
    it needs CuPy. Whatever the parameter's dtype, `b` is float64 and momentum at least float32.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        *,
        b0: float = 1.0,
        variant: Literal["paper", "caffe2"] = "paper",
        epsilon: float = 1e-9,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        per_row: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        defaults = options_in(locals())
        super().__init__(defaults.pop("params"), defaults)
        self._forget()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def _forget(self) -> None:
        self._plan = Plan()
        self._state_memory: list[Any] = []

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, if its options are good."""
        if isinstance(param_group, dict):
            options = {**self.defaults, **param_group}
            policy_of([*self.param_groups, options])
            _config(options)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step()
        return loss

    @atomic()
    def _step(self) -> None:
        configs = list(map(_config, self.param_groups))
        members, grads, memory, started = [], [], [], {}
        for number, (config, group) in enumerate(zip(configs, self.param_groups, strict=True)):
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state.get(param, {})
                    for name in config.kept_names(param):
                        if name not in state:
                            fresh = config.fresh(name, operands.target(param, "param"))
                            state = started[param] = {**state, name: operands.like(param, fresh)}
                        memory.append(operands.fingerprint(state[name]))
                    members.append((number, param, state))
                    grads.append(param.grad)
        if memory != self._state_memory:  # Anyone may replace or move a PyTorch optimizer's state.
            self._plan, self._state_memory = Plan(), memory
        self._plan.step(configs, members, grads, policy_of(self.param_groups))
        self.state.update(started)  # Only now, so that a refused step leaves none behind.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take on what `state_dict` returned: all of it, or nothing if it does not fit."""
        states = {}

        # PyTorch would round the state to each parameter's dtype, so it is given only the groups.
        # As the innermost hooks, these two follow a user's pre-hooks and precede the post-hooks.
        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            states.update(self._checked_states(saved))
            return {**saved, "state": {}}

        def put(_: Any) -> None:
            self.state.update(states)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_states(self, state_dict: dict[str, Any]) -> dict[Any, dict[str, Any]]:
        """Return a copy of each parameter's saved state, or raise if anything does not fit."""
        saved, options = state_dict.get("param_groups", ()), self.defaults.keys() - _ADDED
        if _sizes(saved) != _sizes(self.param_groups) or any(options - g.keys() for g in saved):
            raise ValueError("This state is not from a WNGrad with the same parameter groups.")
        policy_of(saved)
        states = {}
        for group, own in zip(saved, self.param_groups, strict=True):
            config = _config(group)
            for key, param in zip(group["params"], own["params"], strict=True):
                if state := state_dict["state"].get(key):
                    loaded = loaded_state(config, operands.target(param, "param"), state)
                    states[param] = {n: operands.like(param, v) for n, v in loaded.items()}
        return states


def _config(group: dict[str, Any]) -> Config:
    lr = group["lr"].item() if isinstance(group["lr"], torch.Tensor) else group["lr"]
    return optimizers.WNGrad._config(**{**group, "lr": lr})


def _sizes(groups: Iterable[dict[str, Any]]) -> list[int | None]:
    """Return each group's size, or None for one saved by `fastgrad.optim`, which cannot load."""
    return [len(g["params"]) if isinstance(g["params"], Sized) else None for g in groups]
