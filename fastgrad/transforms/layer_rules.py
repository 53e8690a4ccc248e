"""`differentiable_vjp` for cross-entropy and the norms, whose first derivatives are kernels."""

import numpy as np

from fastgrad.backend.device.choice import library
from fastgrad.ops.losses import CrossEntropy
from fastgrad.ops.norms import Standardize
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.transforms.vjp import Step, differentiable_vjp, only


@differentiable_vjp.register
def _(op: CrossEntropy, step: Step, grad: Tensor, logits: Tensor) -> Tensor:
    counted = None if op.counted is None else op.counted[..., None]
    chosen = wrap(op.labels == library().arange(logits.shape[-1]))
    probabilities = only(counted, only(step.read, logits)).softmax(-1)
    return only(counted, grad[..., None] * (probabilities - chosen))


@differentiable_vjp.register
def _(op: Standardize, step: Step, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if step.position == 2:
        return grad
    shape, rows = x.shape, op.as_rows(x.shape)
    x = only(op.reads(0, step.kept, shape), op.in_range(x))
    x = x.astype(grad.dtype, copy=False).reshape(rows)
    x = x - x.mean(-1, keepdims=True) if op.norm.centred else x
    deviation = np.sqrt((x * x).mean(-1, keepdims=True) + op.norm.epsilon)
    y: Tensor = x / deviation
    if step.position == 1:
        return grad * only(step.kept, y.reshape(shape))
    g = only(step.kept, grad * weight).reshape(rows)
    g = g - g.mean(-1, keepdims=True) if op.norm.centred else g
    grad_x = (g - y * (g * y).mean(-1, keepdims=True)) / deviation
    return op.moved_back(grad_x.reshape(shape))
