"""`differentiable_vjp`: each operation's VJP on tensors, so that it can be differentiated again.

Most operations are only registered: either their `vjp` is written in NumPy calls, which take
tensors too, or they are linear, and `Adjoint` wraps it. The rest have a kernel for a `vjp`, which
is rewritten here in tensor operations.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.backend import STATISTICS, Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import Groups
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.render import GroupRenderer
from fastgrad.backend.groups.sparse import ZeroFilledGroups
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import is_surely_full
from fastgrad.ops.base import Op, Patch, pull_back
from fastgrad.ops.convolution import Convolve
from fastgrad.ops.determinants import Cofactors, Determinant, LogDeterminant
from fastgrad.ops.elementwise import Elementwise
from fastgrad.ops.embedding import Embedding
from fastgrad.ops.linalg import Cholesky, Inverse, OfMatrices, Selective
from fastgrad.ops.movement import Concatenate, Movement, Stack
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.ops.products import Einsum, Linear, Matmul
from fastgrad.ops.quantiles import Quantile
from fastgrad.ops.rearranging import BinSums
from fastgrad.ops.reductions import Summary
from fastgrad.ops.scans import Cumulative, Softmax, cumprod_gradient, product_of_others
from fastgrad.ops.series.base import Recurrence, Series
from fastgrad.ops.singular import SingularValues
from fastgrad.ops.sparse import Scatter, ZerosLeftOut
from fastgrad.ops.ufuncs import cusp
from fastgrad.ops.windows import Pool
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import evaluate, summarized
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


# These are written in NumPy calls that take tensors too.
@differentiable_vjp.register(
    Elementwise | Concatenate | Stack | Inverse | LogDeterminant | Determinant
)
def _as_written(op: Op, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    return cast(Tensor, op.vjp(step.position, grad, step.parent.shape, *saved))


# These are linear, which alone gives them derivatives of every order.
@differentiable_vjp.register(Adjoint | Movement | BinSums | Embedding | Pool | ZerosLeftOut)
def _as_adjoint(op: Op, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    return evaluate(Adjoint(op, step, *saved), grad, *saved)


@differentiable_vjp.register
def _(op: Product, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if step.position == op.bias:
        return grad
    others = zip(op.saves(step.position), saved, strict=True)
    cleaned = [only(op.reads(i, step.kept, other.shape), other) for i, other in others]
    op = op.product if isinstance(op, Skipping) else op
    takes_tensors = isinstance(op, Matmul | Linear | Einsum | Convolve)
    return (_as_written if takes_tensors else _as_adjoint)(op, step, grad, *cleaned)


@differentiable_vjp.register
def _(op: Selective, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    return op.selective_vjp(step.position, grad, step.kept, *saved)


@differentiable_vjp.register
def _(op: Cholesky, step: Step, grad: Tensor, factor: Tensor) -> Tensor:
    return op.unblocked_vjp(grad, factor)


@differentiable_vjp.register
def _(op: SingularValues, step: Step, grad: Tensor, a: Any) -> Any:
    constant = None if grad.requires_grad else grad._array
    return op.selective_vjp(0, grad, step.kept, a, constant=constant)


class _DeterminantHessian(OfMatrices):
    """Multiplies input 0 by the Hessian of the determinant at input 1, which is symmetric."""

    name = "linalg.det"

    def forward(self, grad: Array, a: Array) -> Array:
        return Cofactors().vjp(0, grad, a.shape, a)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1,)

    def vjp(self, index: int, grad: Any, shape: Shape, a: Any) -> Any:
        if index:
            raise NotImplementedError("linalg.det can be differentiated only twice; use slogdet.")
        return evaluate(self, grad, a) if isinstance(grad, Tensor) else self.forward(grad, a)


@differentiable_vjp.register(Cofactors | _DeterminantHessian)
def _(op: Op, step: Step, grad: Tensor, a: Tensor) -> Tensor:
    return _as_written(_DeterminantHessian(), step, grad, a)


def _spread(groups: Groups, step: Step, result: Tensor) -> Tensor:
    """Give each valid entry its group's result, and the others zero."""
    # That is the VJP of a sum, which needs none of the forward pass's results.
    total = Summary("sum", groups, None)
    return evaluate(Adjoint(total, step), result)


@differentiable_vjp.register
def _(op: Summary, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if not saved:
        return _as_adjoint(op, step, grad)
    if op.name in ("max", "min"):
        return _piecewise_linear(op, step, grad, *saved)
    groups, x = op.groups.under(step.read), only(step.read, saved[0])
    if op.name not in ("prod", "logsumexp", "var", "std", "norm"):
        return _rendered(op, groups, step, grad, x.astype(np.float64))
    spread = functools.partial(_spread, groups, step)
    if op.name == "prod":
        factors = only(step.read, x, 1)
        grad_x = spread(grad) * _rowwise(groups, _product_of_others, factors, pad=1)
        if isinstance(groups, ZeroFilledGroups):
            return only(groups.spread(groups.absent() == 0), grad_x)
        return grad_x
    result = summarized(op.name, groups, x, 0, op.ddof)[1]
    if op.name == "logsumexp":
        counted = x._array != -np.inf
        return only(counted, spread(grad) * (x - spread(result)).exp())
    scale = 2 * grad if op.name == "var" else only(result._array != 0, grad / result)
    if op.name != "norm":
        freedom = library().asarray(op.counts - op.ddof, grad.dtype)
        scale = only(freedom > 0, scale / freedom, 0 if groups.valid is not None else np.nan)
        x = x - spread(summarized("mean", groups, x)[1])
    grad_x = spread(scale) * x
    if op.name == "var":
        return grad_x
    varies = op.counts > (op.name == "std")  # One entry's deviation stays 0.
    return grad_x + cusp(only(groups.spread((result._array == 0) & varies), x))


def _product_of_others(rows: Any) -> Any:
    return product_of_others(rows, rows._array)


def _rowwise(groups: Groups, function: Callable[..., Any], *entries: Any, pad: float = 0) -> Any:
    """Return `groups.rowwise` of tensors."""
    if not isinstance(groups, LabelGroups):
        return groups.rowwise(function, *entries)
    out = wrap(np.zeros_like(entries[0]._array))
    for places, real in groups.padded():
        rows = (only(real, np.moveaxis(x[places], (0, 1), (-2, -1)), pad) for x in entries)
        out[places[real]] = np.moveaxis(function(*rows), (-2, -1), (0, 1))[real]
    return out


def _rendered(op: Summary, groups: Groups, step: Step, grad: Tensor, x: Tensor) -> Tensor:
    """Return the VJP of any statistic, from its own formulas."""
    stored = groups.stored() if isinstance(groups, ZeroFilledGroups) else groups
    renderer = GroupRenderer(
        lambda name, terms, fill: summarized(name, stored, terms, fill)[1],
        functools.partial(_spread, stored, step._replace(parent=Node(x, x._array, None, ()))),
        lambda value: wrap(library().asarray(value)),
        groups.absent() if isinstance(groups, ZeroFilledGroups) else 0,
    )
    return renderer.render(cast(Any, STATISTICS[op.name].vjp), x, op.ddof, grad.astype(x.dtype))


@differentiable_vjp.register(Quantile)
def _piecewise_linear(op: Any, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    weights = op.vjp(0, np.ones_like(grad._array), step.parent.shape, saved[0]._array)
    return only(weights != 0, _spread(op.groups, step, grad) * wrap(library().asarray(weights)))


@differentiable_vjp.register
def _(op: Softmax, step: Step, grad: Tensor, out: Tensor) -> Tensor:
    groups = op.groups.under(step.read)
    total = _spread(groups, step, summarized("sum", groups, grad if op.log else grad * out)[1])
    return grad - out.exp() * total if op.log else out * (grad - total)


@differentiable_vjp.register
def _(op: Cumulative, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if not saved:
        return _as_adjoint(op, step, grad)
    return _rowwise(op.groups, cumprod_gradient, grad, only(step.read, saved[0], 1))


@differentiable_vjp.register
def _(op: Series, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    return cast(Tensor, op.gradient(grad, step.kept, step.read, *saved))


differentiable_vjp.register(Recurrence, _as_written)
