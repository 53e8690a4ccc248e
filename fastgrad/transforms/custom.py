"""Operations that users define."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastgrad.autograd.mode import no_grad
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import read_only, to_backend, to_host
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.tracing import recording
from fastgrad.ops.base import OUT, Opaque
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, bare_array, operand

__all__ = ["custom_vjp"]


def custom_vjp(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    *,
    on_device: bool = False,
    batched: int | Iterable[int] = (),
) -> Callable[..., Tensor]:
    """Return a differentiable function made of two functions on plain arrays.

    `forward(*inputs)` returns one array. `backward(grad, out, *inputs)` returns each input's
    gradient, in a tuple if there are several; None is for an input that has none. Keyword
    arguments reach both as they are, and get no gradient.

    They get read-only NumPy arrays on every backend; with `on_device`, the backend's own arrays.
    The result can be differentiated only once, and takes no masked or sparse tensors.

    `batched` gives the positions of the inputs that have a row for each row of the result, if no
    row reads another. For per-sample gradients of the other inputs, such as weights, `backward` is
    then called on each sample's rows, and not on the whole batch for each sample.
    """
    if not (callable(forward) and callable(backward)):
        raise TypeError("custom_vjp needs two functions: forward and backward.")
    positions = tuple(map(operator.index, batched if isinstance(batched, Iterable) else [batched]))

    @functools.wraps(forward, updated=())
    def function(*inputs: Any, **options: Any) -> Tensor:
        if any(isinstance(value, Tensor) for value in options.values()):
            raise TypeError("A keyword argument gets no gradient; pass tensors by position.")
        if not all(0 <= i < len(inputs) for i in positions):
            raise ValueError(f"batched is {positions}, but there are {len(inputs)} inputs.")
        op = _Custom(forward, backward, options, on_device, len(inputs), positions)
        return apply(op, *map(operand, inputs))

    return function


class _Custom(Opaque):
    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        options: dict[str, Any],
        on_gpu: bool,
        count: int,
        batched: tuple[int, ...],
    ) -> None:
        self.name = getattr(forward, "__name__", "custom_vjp")
        self._forward, self._backward, self.batched = forward, backward, batched
        self._options, self._on_gpu, self._count = options, on_gpu, count
        self._latest: tuple[Any, ...] = None, {}

    def _call(self, function: Callable[..., Any], arrays: tuple[Array, ...]) -> Any:
        if tape := recording():
            return tape.callback(_with_copies, function, self._on_gpu, arrays, self._options)
        return _on_plain_arrays(function, self._on_gpu, arrays, self._options)

    def forward(self, *inputs: Array) -> Array:
        out = self._call(self._forward, inputs)
        if out is None or isinstance(out, tuple):
            raise TypeError(f"{self.name} must return one array, not {type(out).__name__}.")
        if isinstance(out, Tensor) and out.requires_grad:
            raise TypeError(f"{self.name} uses a tracked tensor of its own; pass that as an input.")
        result = _copied(out, self.name)
        for i in self.batched:
            if not result.ndim or np.shape(inputs[i])[:1] != result.shape[:1]:
                raise ValueError(
                    f"Input {i} of {self.name} is batched, so it needs a row for each row of the "
                    f"result, but their shapes are {np.shape(inputs[i])} and {result.shape}."
                )
        return result

    def saves(self, index: int) -> tuple[int, ...]:
        return OUT, *range(self._count)

    @no_grad()
    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        asked_for, parts = self._latest
        if asked_for is not grad or index not in parts:  # One call serves all the inputs.
            result = self._call(self._backward, (grad, *saved))
            parts = dict(enumerate(result if isinstance(result, tuple) else (result,)))
            if len(parts) != self._count:
                raise ValueError(
                    f"The backward of {self.name} must return a tuple with a gradient or None for "
                    f"each of its {self._count} inputs, but returned {len(parts)}."
                )
        part = parts.pop(index)
        self._latest = (grad, parts) if parts else (None, {})
        if part is None:
            raise RuntimeError(
                f"The backward of {self.name} gave no gradient for input {index}, which is "
                "tracked. Return one, or pass that input's detach()."
            )
        part = _copied(part, self.name)
        if part.shape != shape:
            raise ValueError(
                f"The backward of {self.name} gave input {index} a gradient of shape {part.shape}, "
                f"but the input has shape {shape}."
            )
        return part


def _on_plain_arrays(
    function: Callable[..., Any], on_gpu: bool, arrays: tuple[Array, ...], options: dict[str, Any]
) -> Any:
    handed = (x if on_gpu and on_device(x) else read_only(to_host(x)) for x in arrays)
    return function(*handed, **options)


def _with_copies(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `_on_plain_arrays` in new memory, as a tape needs."""
    result = _on_plain_arrays(function, *arguments)
    parts = result if isinstance(result, tuple) else (result,)
    copies = tuple(part if part is None else _copied(part, "custom_vjp") for part in parts)
    return copies if parts is result else copies[0]


def _copied(array: Any, name: str) -> Array:
    """Copy what a user's function returned, which may be an input, or a buffer that it reuses."""
    return to_backend(bare_array(array, name)).copy("K")
