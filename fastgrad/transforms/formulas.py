"""Each operation's gradient as a computation on tensors.

Most need nothing here: either their rule is in NumPy calls that take tensors too, or they are
linear, and the gradient is their adjoint. The rest have kernels for rules, and are spelled out.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.autograd.graph import Node
from fastgrad.autograd.regions import Overwrite, Region, assign
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.groups import AxisGroups, Groups
from fastgrad.backend.layout.masks import is_surely_full
from fastgrad.ops.base import Op, Patch
from fastgrad.ops.linalg import Selective
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.ops.reductions import Quantile, Summary
from fastgrad.ops.scans import Cumulative, Softmax, cumprod_gradient, product_of_others
from fastgrad.ops.sparse import Scatter
from fastgrad.ops.ufuncs import cusp
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import evaluate, wrap
from fastgrad.tensor.elementwise import where


class Step(NamedTuple):
    """The edge from `node` to its input `position`, and which entries matter at either end."""

    node: Node
    position: int
    parent: Node
    kept: Array | None
    read: Array | Patch | None


def only(mask: Array | Patch | None, values: Tensor, fill: float = 0) -> Tensor:
    """Drop the entries outside `mask`. A patch is for a rule that writes nothing outside it."""
    whole = isinstance(mask, Patch) or is_surely_full(mask)
    return values if whole else where(wrap(library().asarray(mask)), values, fill)


class Adjoint(Op):
    """The gradient of a linear operation, from its result's gradient and its saved inputs."""

    linear = True

    def __init__(self, op: Op, step: Step) -> None:
        self.op, self.name = op, op.name
        self.node, self.index, self.parent = step[:3]
        self.positions = op.saves(self.index)

    def forward(self, grad: Array, *saved: Array) -> Array:
        grad = self.node.buffer(grad, owned=False) if self.op.consumes_grad else grad
        part = self.op.gradient(self.index, grad, self.parent.shape, *saved)
        return self.parent.plus(None, part)[0].copy("K")

    def saves(self, index: int) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.positions) + 1) if i != index)

    def gradient(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array | Patch:
        # All of these are derivatives of one function that is linear in each of its arguments.
        others = [position for i, position in enumerate(self.positions, 1) if i != index]
        inputs = dict(zip(others, saved[bool(index) :], strict=True)) | {self.index: grad}
        if not index:
            return _tangent(self.op, self, inputs)
        wanted = self.positions[index - 1]
        return self.op.gradient(wanted, saved[0], shape, *map(inputs.get, self.op.saves(wanted)))


def _tangent(op: Op, adjoint: Adjoint, inputs: dict[int, Array]) -> Array:
    """Return a linear operation's result for these inputs, the others being zero."""
    given = inputs[adjoint.index]
    if isinstance(op, Region):
        return op.forward(adjoint.parent.buffer(given, owned=False))
    if isinstance(op, Overwrite) and adjoint.index:
        out = adjoint.node.zeros()
        place = op.region.forward(out)
        assign(place, op.entries, given.astype(out.dtype))
        return out
    if isinstance(op, Overwrite) or (isinstance(op, Scatter) and adjoint.index):
        return adjoint.forward(given)  # Both zero some entries, which is its own adjoint.
    return op.forward(*(inputs[position] for position in sorted(inputs)))


class Once(Op):
    """A gradient whose own derivative is not known, and must not pass for zero."""

    def __init__(self, op: Op, step: Step, count: int) -> None:
        self.op, self.step, self.name, self.count = op, step, op.name, count

    def forward(self, grad: Array, *inputs: Array) -> Array:
        step, saved = self.step, inputs[: self.count]
        part, _ = self.op.backward(step.position, grad, step.kept, step.parent.shape, *saved)
        return step.parent.plus(None, part)[0].copy()

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        raise NotImplementedError(
            f"{self.name} can be differentiated only once here. Write that step with other "
            "functions, or detach() its gradient to make it a constant."
        )


def _once(op: Op, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    result = wrap(grad._array)  # Through its history, the gradient depends on every input.
    result._node = step.node
    return evaluate(Once(op, step, len(saved)), grad, *saved, result)


@functools.singledispatch
def traced_gradient(op: Op, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    """Return what `op.gradient` does, as a tensor. Entries that are not read may be anything."""
    if op.formula is not None:
        result: Tensor = op.formula(step.position, grad, step.parent.shape, *saved)
        return result
    return evaluate(Adjoint(op, step), grad, *saved) if op.linear else _once(op, step, grad, *saved)


_in_general = traced_gradient.dispatch(Op)


@traced_gradient.register
def _(op: Region, step: Step, grad: Tensor) -> Tensor:
    return _in_general(op, step, only(op.mask, grad))


@traced_gradient.register
def _(op: Product, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if op.pointwise(step.position):  # A bias, which is added and not multiplied.
        return grad
    others = zip(op.saves(step.position), saved, strict=True)
    cleaned = [only(op.reads(i, step.kept, other.shape), other) for i, other in others]
    return _in_general(op.product if isinstance(op, Skipping) else op, step, grad, *cleaned)


@traced_gradient.register
def _(op: Selective, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    result: Tensor = op.slopes(step.position, grad, step.kept, *saved)
    return result


def _sum(groups: Groups, values: Tensor) -> Tensor:
    return evaluate(Summary("sum", groups), values)


def _spread(groups: Groups, step: Step, result: Tensor) -> Tensor:
    """Give each valid entry its group's result, and the others zero."""
    return evaluate(Adjoint(Summary("sum", groups), step), result)


@traced_gradient.register
def _(op: Summary, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if not saved:
        return evaluate(Adjoint(op, step), grad)
    if op.name in ("max", "min"):
        return _piecewise_linear(op, step, grad, saved)
    groups, x = op.groups.under(step.read), only(step.read, saved[0])
    spread = functools.partial(_spread, groups, step)
    if op.name == "prod":
        if not isinstance(groups, AxisGroups):
            return _once(op, step, grad, *saved)
        factors = only(step.read, x, 1)
        others: Tensor = groups.rowwise(product_of_others, factors, factors._array)
        return spread(grad) * others
    result = evaluate(Summary(op.name, groups, 0, op.ddof), x)
    if op.name == "logsumexp":
        counted = x._array != -np.inf
        return only(counted, spread(grad) * (x - spread(result)).exp())
    assert op.name in ("var", "std", "norm"), f"{op.name} needs a formula."
    scale = 2 * grad if op.name == "var" else only(result._array != 0, grad / result)
    if op.name != "norm":
        freedom = library().asarray(op.counts - op.ddof, grad.dtype)
        scale = only(freedom > 0, scale / freedom, 0 if groups.valid is not None else np.nan)
        x = x - spread(evaluate(Summary("mean", groups), x))
    slopes = spread(scale) * x
    if op.name == "var":
        return slopes
    varies = op.counts > (op.name == "std")  # One entry's deviation stays 0.
    return slopes + only(groups.spread((result._array == 0) & varies), x)._applying(cusp)


def _piecewise_linear(op: Any, step: Step, grad: Tensor, saved: Sequence[Tensor]) -> Tensor:
    slopes = op.gradient(0, np.ones_like(grad._array), step.parent.shape, saved[0]._array)
    return only(slopes != 0, _spread(op.groups, step, grad) * wrap(library().asarray(slopes)))


@traced_gradient.register
def _(op: Quantile, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    return _piecewise_linear(op, step, grad, saved)


@traced_gradient.register
def _(op: Softmax, step: Step, grad: Tensor, out: Tensor) -> Tensor:
    groups = op.groups.under(step.read)
    total = _spread(groups, step, _sum(groups, grad if op.log else grad * out))
    return grad - out.exp() * total if op.log else out * (grad - total)


@traced_gradient.register
def _(op: Cumulative, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if not saved:
        return evaluate(Adjoint(op, step), grad)
    if not isinstance(op.groups, AxisGroups):
        return _once(op, step, grad, *saved)
    result: Tensor = op.groups.rowwise(cumprod_gradient, grad, only(step.read, saved[0], 1))
    return result
