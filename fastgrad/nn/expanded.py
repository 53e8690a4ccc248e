"""Running a module with its parameters wrapped as ExpandedWeights."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.nn.module import Module, Parameter
from fastgrad.ops.arguments import one_of
from fastgrad.per_sample.expanded import ExpandedWeight


def call_for_per_sample_grads(
    module: Module, *, batch_size: int | None = None, loss_reduction: str = "sum"
) -> Callable[..., Any]:
    """Return a function that calls `module`, so that backward fills each `parameter.grad_sample`.

    `batch_size` defaults to the length of the array arguments, which must then agree.
    """
    if not isinstance(module, Module):
        raise RuntimeError(f"Module passed must be nn.Module, got {type(module).__name__}.")
    if batch_size is not None and not (isinstance(batch_size, int | np.integer) and batch_size > 0):
        raise RuntimeError(f"Batch size must be None or a positive integer, got {batch_size!r}.")
    one_of(loss_reduction, "loss_reduction", "sum", "mean")

    def call(*args: Any, **kwargs: Any) -> Any:
        size = batch_size or _common_length([*args, *kwargs.values()])
        wrappers = {
            id(parameter): ExpandedWeight(parameter, size, loss_reduction)
            for parameter in module.parameters()
            if parameter.requires_grad
        }
        with contextlib.ExitStack() as restore:
            _wrapped(module, wrappers, restore, set())
            return module(*args, **kwargs)

    return call


def _common_length(arguments: list[Any]) -> int:
    lengths = {value.shape[0] for value in arguments if getattr(value, "shape", ())}
    if len(lengths) != 1:
        raise RuntimeError(
            f"Cannot tell the batch size from arguments of lengths {sorted(lengths)}; "
            "pass batch_size."
        )
    return int(lengths.pop())


def _wrapped(
    item: Any, wrappers: dict[int, ExpandedWeight], restore: contextlib.ExitStack, seen: set[int]
) -> Any:
    """Return `item` with its parameters swapped for `wrappers`. `restore` undoes in-place swaps."""
    if isinstance(item, Parameter):
        return wrappers.get(id(item), item)
    if type(item) is tuple:
        parts = tuple(_wrapped(part, wrappers, restore, seen) for part in item)
        return item if all(a is b for a, b in zip(parts, item, strict=True)) else parts
    if isinstance(item, Module | list | dict) and id(item) not in seen:
        seen.add(id(item))
        holder: Any = vars(item) if isinstance(item, Module) else item
        for key, old in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if (new := _wrapped(old, wrappers, restore, seen)) is not old:
                holder[key] = new
                restore.callback(holder.__setitem__, key, old)
    return item
