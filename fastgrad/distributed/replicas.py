"""An optimizer of which every rank holds an equal copy."""

from typing import Any

from fastgrad.backend.device.arrays import to_host, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.distributed.ranks import Ranks
from fastgrad.optim import operands
from fastgrad.optim.base import Optimizer


def _params_of(optimizer: Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _layouts(optimizer: Optimizer) -> list[str]:
    arrays = (operands.target(param, "A parameter") for param in _params_of(optimizer))
    return [f"{array.dtype}{list(array.shape)}" for array in arrays]


def outline(optimizer: Optimizer) -> dict[str, Any]:
    """Return what must be equal on all ranks, if equal gradients are to give equal updates."""
    options = [{**group, "params": len(group["params"])} for group in optimizer.param_groups]
    return {"options": options, "parameters": _layouts(optimizer)}


class Replica:
    """Wraps an optimizer, after giving it rank 0's parameters, options and state."""

    def __init__(self, optimizer: Optimizer, ranks: Ranks) -> None:
        name = type(self).__name__
        with ranks.together(name) as meeting:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"{name} takes one of fastgrad.optim, not {type(optimizer).__name__}. "
                    "To train privately on several ranks, give PrivateOptimizer a comm."
                )
            self.optimizer, self._ranks = optimizer, ranks
            arrays = [operands.target(param, "A parameter") for param in self._params()]
            meeting.agree(optimizer=type(optimizer).__name__, parameters=_layouts(optimizer))
            meeting.agree(groups=[len(group["params"]) for group in optimizer.param_groups])
            if ranks.rank == 0 and ranks.size > 1:
                meeting.offer((list(map(to_host, arrays)), optimizer.state_dict()))
        if ranks.rank:
            values, state = meeting.offers[0]
            optimizer.load_state_dict(state)
            for param, array, value in zip(self._params(), arrays, values, strict=True):
                array[...] = to_library(value, library_of(array))
                operands.count_write(param)

    def _params(self) -> list[Any]:
        return _params_of(self.optimizer)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizer's parameter groups."""
        return self.optimizer.param_groups

    @property
    def lr(self) -> float:
        """The optimizer's learning rate, which may be set."""
        return self.optimizer.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.optimizer.lr = lr

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's gradient, as the optimizer does."""
        self.optimizer.zero_grad(set_to_none)
