"""`differentiable_vjp`: an operation's VJP on tensors, so that it can be differentiated again."""

import functools
from typing import Any, NamedTuple, cast

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import is_surely_full
from fastgrad.ops.base import Op, Patch, pull_back
from fastgrad.ops.embedding import Embedding
from fastgrad.ops.reductions import Summary
from fastgrad.ops.sparse import Scatter
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import evaluate
from fastgrad.tensor.elementwise import where


class Step(NamedTuple):
    """One edge of the backward pass: from `node` to `parent`, its input number `position`."""

    node: Node
    position: int
    parent: Node
    kept: Array | None  # The outputs that are used downstream; None for all.
    read: Any  # The entries of the input that those outputs read: a mask, a Patch, or None for all.


def only(mask: Array | Patch | None, values: Tensor, fill: float = 0) -> Tensor:
    """Put `fill` where `mask` is False. A Patch needs nothing: its VJP is zero elsewhere anyway."""
    whole = isinstance(mask, Patch) or is_surely_full(mask)
    return values if whole else where(wrap(library().asarray(mask)), values, fill)


class Adjoint(Op):
    """A linear operation's VJP as an operation itself. Its inputs are `grad` and the saved ones."""

    def __init__(self, op: Op, step: Step, *saved: Tensor) -> None:
        self.op, self.name, self.index, self.parent = op, op.name, step.position, step.parent
        self.positions = op.saves(self.index)
        self.factor_shapes = {i: x.shape for i, x in zip(self.positions, saved, strict=True)}

    def forward(self, grad: Array, *saved: Array) -> Array:
        part = self.op.vjp(self.index, grad, self.parent.shape, *saved)
        return self.parent.plus(None, part)[0].copy("K")

    def saves(self, index: int) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.positions) + 1) if i != index)

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array | Patch:
        # All of these are derivatives of one function that is linear in each of its arguments.
        others = [position for i, position in enumerate(self.positions, 1) if i != index]
        inputs = dict(zip(others, saved[bool(index) :], strict=True)) | {self.index: grad}
        if not index:
            return _tangent(self.op, self, inputs)
        wanted = self.positions[index - 1]
        return self.op.vjp(wanted, saved[0], shape, *map(inputs.get, self.op.saves(wanted)))

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if index or kept is None:
            return None
        # A NaN reaches all that depends on it, whatever the coefficients are.
        inputs = {i: library().ones(own, np.float32) for i, own in self.factor_shapes.items()}
        inputs[self.index] = select(~kept, library().zeros(kept.shape, np.float32), np.nan)
        return np.isnan(_tangent(self.op, self, inputs))


def _tangent(op: Op, adjoint: Adjoint, inputs: dict[int, Array]) -> Array:
    """Return a linear operation's result for these inputs, the others being zero."""
    given = inputs[adjoint.index]
    if isinstance(op, Scatter) and adjoint.index:
        return adjoint.forward(given)  # It zeros some entries, which is its own adjoint.
    if isinstance(op, Summary) and op.fill != 0:  # What an empty group gets is a constant.
        op = Summary(op.name, op.groups, op.counts)
    out = op.forward(*(inputs[position] for position in sorted(inputs)))
    return op.rows_of(out).reshape(out.shape) if isinstance(op, Embedding) else out


class Once(Op):
    """A VJP with no known derivative. Differentiating it raises, rather than silently giving 0."""

    def __init__(self, op: Op, step: Step, count: int) -> None:
        self.op, self.step, self.name, self.count = op, step, op.name, count

    def forward(self, grad: Array, *inputs: Array) -> Array:
        step, saved = self.step, inputs[: self.count]
        part, _ = pull_back(self.op, step.position, grad, step.kept, step.parent.shape, *saved)
        return step.parent.plus(None, part)[0].copy()

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        raise NotImplementedError(
            f"{self.name} can be differentiated only once here. Write that step with other "
            "functions, or detach() its gradient to make it a constant."
        )


@functools.singledispatch
def differentiable_vjp(op: Op, step: Step, grad: Tensor, *saved: Tensor) -> Any:
    """Return what `op.vjp` does, as a tensor. Outside `step.read` it may hold anything.

    Forward mode transposes a rule, so each must be linear in `grad`, and never look at its values.
    An operation with no rule can be differentiated only once, and only in reverse.
    """
    result = wrap(grad._array)  # Through its history, the gradient depends on every input.
    result._node = step.node
    return evaluate(Once(op, step, len(saved)), grad, *saved, result)


def has_rule(op: Op) -> bool:
    """Return whether `differentiable_vjp` is registered for an operation."""
    return differentiable_vjp.dispatch(type(op)) is not differentiable_vjp.dispatch(object)


def as_written(op: Op, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    """The rule of an operation whose `vjp` is written in NumPy calls, which take tensors too."""
    return cast(Tensor, op.vjp(step.position, grad, step.parent.shape, *saved))


def as_adjoint(op: Op, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    """The rule of a linear operation, which that alone gives derivatives of every order."""
    return evaluate(Adjoint(op, step, *saved), grad, *saved)
