"""Layers and losses as functions."""

from typing import Any, Literal

from fastgrad.backend import checks
from fastgrad.ops import elementwise
from fastgrad.ops.losses import CrossEntropy
from fastgrad.ops.products import Linear
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, bare, operand
from fastgrad.tensor.shapes import moveaxis

__all__ = ["cross_entropy", "linear", "relu"]


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """Return `input @ weight.T + bias`, for shapes (..., in), (out, in) and (out,)."""
    input, weight = operand(input), operand(weight)
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            "linear needs an input of shape (..., in) and a weight of shape (out, in), "
            f"but got {input.shape} and {weight.shape}."
        )
    if bias is None:
        return apply(Linear(), input, weight)
    bias = operand(bias)
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {weight.shape[:1]}, but has shape {bias.shape}.")
    return apply(Linear(), input, weight, bias)


def relu(input: Any) -> Tensor:
    """Return `maximum(input, 0)`, whose gradient at 0 is 0."""
    return apply(elementwise.relu, input)


def cross_entropy(
    input: Any, target: Any, *, reduction: Literal["mean", "sum", "none"] = "mean"
) -> Tensor:
    """Return `-log(softmax(input)[target])`, reduced over the samples or one for each.

    `input` holds logits of shape (classes,) or (B, classes, ...), and `target` class numbers in
    that shape without the classes' axis.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}.')
    logits, labels = operand(input), bare(target, "cross_entropy's target")
    if logits.dtype.kind != "f" or (labels.dtype.kind not in "iu" and labels.size):
        raise TypeError(
            "cross_entropy needs float logits and integer class numbers, "
            f"but got {logits.dtype} and {labels.dtype}."
        )
    logits = moveaxis(logits, 1, -1) if logits.ndim > 2 else logits
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"target must have shape {logits.shape[:-1]}, a class number for each row of logits, "
            f"but has shape {labels.shape}."
        )
    classes = logits.shape[-1]
    checks.in_range(labels, 0, classes, f"a target among {classes} classes")
    losses = apply(CrossEntropy(), logits, labels)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
