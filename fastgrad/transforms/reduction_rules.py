"""The VJPs of reductions and scans, which are kernels, rewritten in tensor operations."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.backend import STATISTICS
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import Groups
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.render import GroupRenderer
from fastgrad.backend.groups.sparse import ZeroFilledGroups
from fastgrad.ops.quantiles import Quantile
from fastgrad.ops.reductions import Summary
from fastgrad.ops.scans import Cumulative, Softmax, cumprod_gradient, product_of_others
from fastgrad.ops.series.base import Series
from fastgrad.ops.ufuncs import cusp
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import evaluate, summarized
from fastgrad.transforms.vjp import Adjoint, Step, as_adjoint, differentiable_vjp, only


def _spread(groups: Groups, step: Step, result: Tensor) -> Tensor:
    """Give each valid entry its group's result, and the others zero."""
    # That is the VJP of a sum, which needs none of the forward pass's results.
    total = Summary("sum", groups, None)
    return evaluate(Adjoint(total, step), result)


@differentiable_vjp.register
def _(op: Summary, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if not saved:
        return as_adjoint(op, step, grad)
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
        return as_adjoint(op, step, grad)
    return _rowwise(op.groups, cumprod_gradient, grad, only(step.read, saved[0], 1))


@differentiable_vjp.register
def _(op: Series, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    return cast(Tensor, op.gradient(grad, step.kept, step.read, *saved))
