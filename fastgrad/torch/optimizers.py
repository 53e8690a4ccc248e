"""The optimizers, with the signatures of PyTorch's own. `fastgrad.optim` has their formulas.

`foreach` and `fused` change nothing, as every step is fused. `capturable` and `differentiable`
must be False. `max_grad_norm`, `skip_nonfinite` and `check_finite` are as in `fastgrad.optim`, but
a gradient is not checked by default.
"""

from typing import Any, ClassVar, Literal

import torch
from torch.optim.optimizer import ParamsT

from fastgrad import optim
from fastgrad.optim.base import options_in
from fastgrad.optim.config import Config
from fastgrad.optim.groups import Group
from fastgrad.torch.base import FusedOptimizer, State

Rate = float | torch.Tensor


class WNGrad(FusedOptimizer):
    """`fastgrad.optim.WNGrad` as a PyTorch optimizer. `b` is float64 for any parameter."""

    _twin = optim.WNGrad

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        *,
        b0: float = 1.0,
        variant: Literal["paper", "caffe2"] = "paper",
        epsilon: float = 1e-9,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        per_row: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = False,
    ) -> None:
        super().__init__(**options_in(locals()))


class SGD(FusedOptimizer):
    """Takes the place of `torch.optim.SGD`."""

    _twin = optim.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: Rate = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = False,
    ) -> None:
        super().__init__(**options_in(locals()))

    def _gradient(self, config: Config, param: Any) -> Any:
        # In PyTorch, momentum goes on moving the rows that a sparse gradient leaves out.
        return param.grad.to_dense() if param.grad.is_sparse and any(config.moments) else param.grad

    # PyTorch keeps no count, which only says whether the buffer has been filled.

    def _completed(self, config: Config, param: Any, state: State) -> State:
        is_filled = state.get("momentum_buffer") is not None
        if is_filled != bool(state.get("step")):
            state = state | {"step": is_filled}
        return super()._completed(config, param, state)

    def _loaded_state(self, config: Config, param: torch.Tensor, saved: State) -> State:
        return super()._loaded_state(config, param, {"step": 0, **saved})


class Adam(FusedOptimizer):
    """Takes the place of `torch.optim.Adam`. It also takes sparse gradients."""

    _twin: ClassVar[type[optim.Adam]] = optim.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = False,
    ) -> None:
        super().__init__(**options_in(locals()))


class AdamW(Adam):
    """Takes the place of `torch.optim.AdamW`. It also takes sparse gradients."""

    _twin = optim.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = False,
    ) -> None:
        super().__init__(**options_in(locals()), decoupled_weight_decay=True)

    def _loaded_groups(self, saved: list[Group]) -> list[Group]:
        # As in PyTorch, it stays AdamW when it loads Adam's state.
        return [group | {"decoupled_weight_decay": True} for group in super()._loaded_groups(saved)]


class Adagrad(FusedOptimizer):
    """Takes the place of `torch.optim.Adagrad`. Its state is made at the first step."""

    _twin = optim.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = False,
    ) -> None:
        super().__init__(**options_in(locals()))

    def share_memory(self) -> None:
        """Make the sums, and move them to memory that other processes can share."""
        for group in self.param_groups:
            for param in group["params"]:
                config = self._config_of(group)
                self.state[param] = self._completed(config, param, self.state[param])
                self.state[param]["sum"].share_memory_()


class RMSprop(FusedOptimizer):
    """Takes the place of `torch.optim.RMSprop`. It also takes sparse gradients."""

    _twin = optim.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = False,
    ) -> None:
        super().__init__(**options_in(locals()))


class Lion(FusedOptimizer):
    """`fastgrad.optim.Lion` as a PyTorch optimizer."""

    _twin = optim.Lion

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[Rate, Rate] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = False,
    ) -> None:
        super().__init__(**options_in(locals()))

    def _loaded_state(self, config: Config, param: torch.Tensor, saved: State) -> State:
        # The rule reads no count, so other libraries' Lions may keep none.
        return super()._loaded_state(config, param, {"step": 0, **saved})
