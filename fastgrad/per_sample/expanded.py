"""ExpandedWeight: per-sample gradients that an ordinary backward pass leaves in `grad_sample`."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, ParamSpec

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.autograd.node import Node, tick
from fastgrad.autograd.variable import new_untracked
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.layout.memory import dense_strides
from fastgrad.ops.arguments import one_of
from fastgrad.ops.base import Op
from fastgrad.ops.elementwise import Elementwise
from fastgrad.per_sample.sample_id_rules import input_sample_ids
from fastgrad.per_sample.sample_ids import Cotangent
from fastgrad.per_sample.walk import per_sample_walk
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import evaluate, own_tensor
from fastgrad.tensor.methods import Methods
from fastgrad.tensor.spellings import Spellings

P = ParamSpec("P")

_FUNCTIONS = tuple(f"fastgrad.{name}" for name in ("backend", "tensor", "masked", "nn.functional"))


class ExpandedWeight:
    """A weight whose gradient is kept sample by sample.

    Pass it as the weight or bias of `linear`, `conv1d`, `conv2d`, `conv3d`, `embedding`,
    `layer_norm`, `group_norm` or `instance_norm`. Backward then adds to `weight.grad_sample`, of
    shape (batch_size, *weight.shape), and leaves `weight.grad` alone. If the loss is a "mean" over
    the batch, the gradients are multiplied by `batch_size`.
    """

    def __init__(self, weight: Tensor, batch_size: int, loss_reduction: str = "sum") -> None:
        if not isinstance(weight, Tensor) or not weight._is_plain() or not weight.requires_grad:
            raise RuntimeError(
                "Can only make Expanded Weights of plain, strided Tensors that require grad."
            )
        one_of(loss_reduction, "loss_reduction", "sum", "mean")
        self.orig_weight, self.batch_size = weight, operator.index(batch_size)
        self.loss_reduction, self.requires_grad = loss_reduction, True
        self.shape, self.ndim, self.size = weight.shape, weight.ndim, weight.size
        self.dtype = weight.dtype

    def __repr__(self) -> str:
        return f"ExpandedWeight({self.orig_weight!r}, batch_size={self.batch_size})"

    def __array_ufunc__(self, ufunc: np.ufunc, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(ufunc.__name__)

    def __array_function__(self, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(function.__name__)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse any other function as it converts its operands, naming it from the call stack."""
        name, frame = "asarray", sys._getframe(1)
        while (module := frame.f_globals.get("__name__", "")).startswith("fastgrad."):
            own = frame.f_code.co_name
            if module.startswith(_FUNCTIONS) and not own.startswith(("_", "<")):
                name = getattr(frame.f_locals.get("op"), "name", own)
            if frame.f_back is None:
                break
            frame = frame.f_back
        _refuse(name)


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"Expanded Weights encountered but cannot handle function {name}. "
        "fg.per_sample_grads(losses, params) takes any differentiable code."
    )


# A tensor's arithmetic, by method or by operator, raises on an ExpandedWeight.
for _name, _member in (vars(Spellings) | vars(Methods)).items():
    if (callable(_member) or isinstance(_member, property)) and _name not in ("__eq__", "__ne__"):
        _refusal = functools.partial(_refuse, _name.strip("_"))
        _kind = property if isinstance(_member, property) else staticmethod
        setattr(ExpandedWeight, _name, _kind(_refusal))


def standard_kwargs(
    kwarg_names: Sequence[str], expanded_args: Sequence[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the leading arguments, and the last `len(kwarg_names)` by those names."""
    if (split := len(expanded_args) - len(kwarg_names)) < 0:
        raise ValueError(f"Got {len(kwarg_names)} names for only {len(expanded_args)} arguments.")
    return tuple(expanded_args[:split]), dict(zip(kwarg_names, expanded_args[split:], strict=True))


def forward_helper(
    func: Callable[..., Any], expanded_args: Sequence[Any], expanded_kwargs: Mapping[str, Any]
) -> Any:
    """Check the first argument against each wrapper's batch size, and call `func` unwrapped."""
    return _call(func, expanded_args, expanded_kwargs, operator.attrgetter("orig_weight"))


def _call(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    unwrap: Callable[[ExpandedWeight], Tensor],
) -> Any:
    first, name = args[0] if args else None, getattr(func, "__name__", repr(func))
    if isinstance(first, ExpandedWeight):
        raise RuntimeError(
            "Expanded Weights do not support inputs that are also ExpandedWeights. "
            f"Pass {name} a tensor as its input."
        )
    if not isinstance(first, Tensor):
        raise RuntimeError(
            "Expanded Weights requires a Tensor as the first input, to get the batch dimension, "
            f"but {name} got {type(first).__name__}."
        )
    if not first.ndim:
        raise RuntimeError(
            f"Expanded Weights requires a batch dimension but got an input of size 0 in {name}."
        )
    if not len(first):
        raise RuntimeError(
            f"0 is not a valid batch size for Expanded Weights, but {name} got shape {first.shape}."
        )

    def unwrapped(value: Any) -> Any:
        if not isinstance(value, ExpandedWeight):
            return value
        if value.batch_size != len(first):
            raise RuntimeError(
                "Expected ExpandedWeights to have batch size matching input, but got "
                f"{value.batch_size} for an input of shape {first.shape}."
            )
        return unwrap(value)

    return func(*map(unwrapped, args), **{key: unwrapped(value) for key, value in kwargs.items()})


def unpack_expanded_weight_or_tensor(
    maybe_expanded_weight: Any, func: Callable[[Tensor], Any] = lambda x: x
) -> Any:
    """Return `func` of a wrapper's weight or of an untracked tensor, and None for anything else."""
    value = maybe_expanded_weight
    if isinstance(value, ExpandedWeight):
        return func(value.orig_weight)
    if not isinstance(value, Tensor):
        return None
    if value.requires_grad:
        raise RuntimeError(
            "ExpandedWeights currently does not support a mixture of ExpandedWeight parameters "
            "and normal Parameters. Wrap this one too, or detach() it."
        )
    return func(value)


def set_grad_sample_if_exists(
    maybe_expanded_weight: Any, per_sample_grad_fn: Callable[[Tensor], Any]
) -> None:
    """For a wrapper, add `per_sample_grad_fn(weight)` to the weight's `grad_sample`."""
    if not isinstance(wrapper := maybe_expanded_weight, ExpandedWeight):
        return
    weight: Any = wrapper.orig_weight
    grads = per_sample_grad_fn(weight)
    grads = grads * wrapper.batch_size if wrapper.loss_reduction == "mean" else grads
    earlier = getattr(weight, "grad_sample", None)
    weight.grad_sample = grads if earlier is None else earlier + grads


def expandable(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Let `function` take ExpandedWeights. Its first argument and result must be batch-first."""
    first_name = function.__code__.co_varnames[0]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        if ExpandedWeight not in map(type, (*args, *kwargs.values())):
            return function(*args, **kwargs)
        first, *rest = args or (kwargs.pop(first_name, None),)
        if not (first is None or isinstance(first, ExpandedWeight | int | float | str)):
            first = own_tensor(first)
        start, collectors = tick(), []

        def stand_in(wrapper: ExpandedWeight) -> Tensor:
            collectors.append(_Collector.of(wrapper))
            return collectors[-1].stand_in

        out: Tensor = _call(function, (first, *rest), kwargs, stand_in)
        if not mode.recording:
            return out
        least = max(2, *(np.ndim(c.stand_in) for c in collectors)) if first.dtype.kind == "f" else 1
        if first.ndim < least or out.shape[:1] != first.shape[:1] or out._pattern is not None:
            raise RuntimeError(
                f"Expanded Weights requires a batch dimension, but {function.__name__} got "
                f"one sample, of shape {first.shape}. Add a first axis to the input."
            )
        tap = _Tap(out._required_history(), collectors, start)
        out = with_layout(evaluate(tap, out, *collectors), out._valid)
        for collector in collectors:
            collector._hand_over_to_graph()
        return out

    return call


class _Collector(Tensor):
    """A leaf of shape (B, *weight.shape), which hands its gradient to `grad_sample`."""

    wrapper: ExpandedWeight
    stand_in: Tensor  # What the function computes with, so that the weight gets no `.grad`.

    @classmethod
    def of(cls, wrapper: ExpandedWeight) -> "_Collector":
        shape = (wrapper.batch_size, *wrapper.shape)
        made = new_untracked(cls, np.broadcast_to(library().zeros((), wrapper.dtype), shape))
        made._node, made._accumulates = Node(made, made._array, None, ()), True
        made._node.strides = dense_strides(shape, wrapper.dtype.itemsize)
        made.wrapper, made.stand_in = wrapper, wrapper.orig_weight.detach().requires_grad_()
        made.stand_in._accumulates = False
        return made

    def _hand_over_to_graph(self) -> None:
        """Make the node hold this tensor, not the reverse, so that it dies with the graph."""
        node: Any = self._node
        node.owner, self._node = lambda: self, None

    def _holds_gradient_of(self, node: Node) -> bool:
        return True

    def _receive(self, grad: Array, cover: Array | None) -> None:
        set_grad_sample_if_exists(self.wrapper, lambda _: wrap(grad))


class _Tap(Op):
    """An identity on a function's result, which takes the collectors as further inputs.

    A collector's gradient is computed by a per-sample walk from the result back to its `stand_in`.
    """

    name = "ExpandedWeight"

    def __init__(self, root: Node, collectors: list[_Collector], since: int) -> None:
        self.root, self.collectors, self.since = root, collectors, since

    def forward(self, out: Array, *collectors: Array) -> Array:
        return out.copy("K")

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return self.masked_vjp(index, grad, None, shape)[0]

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if index else kept

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        if not index:
            return grad, kept
        collector = self.collectors[index - 1]
        earlier = getattr(collector.wrapper.orig_weight, "grad_sample", None)
        if earlier is not None and np.shape(earlier) != shape:
            raise RuntimeError(
                f"grad_sample has shape {np.shape(earlier)}, but this pass gives {shape}. "
                "Set it to None between batches."
            )
        ids = np.arange(len(grad), dtype=np.int32).reshape(-1, *[1] * (grad.ndim - 1))
        leaf, cotangent = collector.stand_in._required_history(), Cotangent(grad, kept, ids)
        (per_sample,) = per_sample_walk([leaf], self.root, cotangent, len(grad), self.since)
        return per_sample.form(slice(None)), None


input_sample_ids.register(_Tap, input_sample_ids.dispatch(Elementwise))
