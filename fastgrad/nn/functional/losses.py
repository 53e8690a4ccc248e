"""Losses. Where a mask hides the input or the target, the loss is hidden and left out of sums."""

import warnings
from typing import Any, Literal, TypeAlias

import numpy as np

from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import is_pandas, require_one_order, require_same_rows
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import is_surely_full, mask_and
from fastgrad.nn.arguments import floats, probability, shaped
from fastgrad.ops import ufuncs
from fastgrad.ops.arguments import one_of
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.losses import CrossEntropy, binary_cross_entropy
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import (
    apply,
    are_plain,
    as_tensor,
    is_masked,
    is_sparse,
    own_tensor,
    with_gaps,
)
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.masked import as_masked_tensor, intersect_masks
from fastgrad.tensor.reductions import log_softmax
from fastgrad.tensor.shapes import broadcast_to, moveaxis

__all__ = ["binary_cross_entropy_with_logits", "cross_entropy", "mse_loss"]

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def _reduced(losses: Tensor, reduction: Reduction, weights: Tensor | None = None) -> Tensor:
    """Apply `reduction`. With `weights`, the mean is `sum(losses) / sum(weights)`."""
    one_of(reduction, "reduction", "mean", "sum", "none")
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if weights is None:
        return losses.mean()
    losses, weights = intersect_masks(losses, weights) if is_masked(losses) else (losses, weights)
    return losses.mean() / weights.mean()


def _under_common_mask(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return intersect_masks(a, b) if is_masked(a) and is_masked(b) else (a, b)


def _like(input: Any, value: Any) -> Tensor:
    """Return a target or a weight as a tensor. Integers take the input's dtype, not float64."""
    tensor = own_tensor(value)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(input.dtype)


def _checked_weights(input: Any, value: Any, name: str) -> Tensor:
    weights = _like(input, value)
    if not broadcasts(weights.shape, input.shape):
        raise ValueError(f"{name} must broadcast to {input.shape}, but has shape {weights.shape}.")
    return weights


def mse_loss(
    input: Any, target: Any, *, reduction: Reduction = "mean", weight: Any = None
) -> Tensor:
    """Return `weight * (input - target)**2`, reduced. The mean divides by the total weight."""
    require_one_order(input, target, weight)
    input = floats(input, "mse_loss")
    target = _like(input, target)
    if input.shape != target.shape:
        warnings.warn(
            f"mse_loss broadcasts an input of shape {input.shape} against a target of shape "
            f"{target.shape}, which is seldom meant. Give them the same shape.",
            stacklevel=2,
        )
    losses = apply(ufuncs.square, apply(ufuncs.subtract, *_under_common_mask(input, target)))
    if weight is None:
        return _reduced(losses, reduction)
    weight = broadcast_to(_checked_weights(losses, weight, "weight"), losses.shape)
    return _reduced(losses * weight, reduction, weight)


def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Any = None,
) -> Tensor:
    """Return `-weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))`, reduced.

    Here p is `sigmoid(input)`. Both weights broadcast to the input's shape.
    """
    require_one_order(input, target, weight, pos_weight)
    input = floats(input, binary_cross_entropy.name)
    target = _like(input, target)
    if input.shape != target.shape:
        raise ValueError(f"target must have the input's shape {input.shape}, not {target.shape}.")
    positives = 1 if pos_weight is None else _checked_weights(input, pos_weight, "pos_weight")
    losses = apply(binary_cross_entropy, *_under_common_mask(input, target), positives)
    losses = losses if weight is None else losses * _checked_weights(input, weight, "weight")
    return _reduced(losses, reduction)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return `-log(softmax(input)[target])`, reduced over the samples or one for each.

    `input` holds logits of shape (classes,) or (B, classes, ...). `target` holds class numbers, in
    that shape without the classes' axis, or probabilities in that very shape. `weight` has an entry
    for each class. A hidden logit rules its class out.
    """
    if is_pandas(input):
        (require_one_order if np.ndim(target) == input.ndim else require_same_rows)(input, target)
        require_one_order(input, weight)
    logits, target = floats(input, "cross_entropy"), as_tensor(with_gaps(target))
    smoothing = probability(label_smoothing, "label_smoothing")
    if is_sparse(logits) or is_sparse(target):
        raise takes_no_sparse("cross_entropy")
    if logits.ndim == 0 or 0 in logits.shape[logits.ndim > 1 :][:1]:
        raise ValueError(f"cross_entropy needs an axis of classes, but got shape {logits.shape}.")
    is_soft = target.dtype.kind == "f" and target.shape == logits.shape
    logits = moveaxis(logits, 1, -1) if logits.ndim > 2 else logits
    if weight is not None:
        weight = _like(logits, weight)
        weight = own_tensor(shaped(weight, logits.shape[-1:], "weight", "cross_entropy"))
    if not is_soft:
        losses, row_weights = _against_labels(logits, target, weight, ignore_index, smoothing)
        return _reduced(losses, reduction, row_weights)
    if ignore_index >= 0:
        raise ValueError("ignore_index needs class numbers as the target; mask the rows instead.")
    target = moveaxis(target, 1, -1) if target.ndim > 2 else +target
    logs = log_softmax(logits) if weight is None else log_softmax(logits) * weight
    logs, target = _under_common_mask(logs, target)
    losses = -(logs * target).sum(-1)
    if smoothing:
        losses = _smoothed(losses, -logs.mean(-1), smoothing)
    return _reduced(losses, reduction)


def _smoothed(losses: Tensor, uniform: Tensor, smoothing: float) -> Tensor:
    losses, uniform = _under_common_mask(losses, uniform)
    return losses * (1 - smoothing) + uniform * smoothing


def _against_labels(
    logits: Any, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    """Return each row's loss, and its weight in the mean (None if all weigh the same)."""
    *rows, classes = logits.shape
    if target.dtype.kind not in "iu" and target.size:
        raise TypeError(
            "cross_entropy needs integer class numbers, or probabilities in the shape of the "
            f"logits, but got {target.dtype} of shape {target.shape}."
        )
    if target.shape != tuple(rows):
        raise ValueError(
            f"target must have shape {tuple(rows)}, a class number for each row of logits, "
            f"but has shape {target.shape}."
        )
    xp, labels = library(), target._array.astype(np.int64)
    if xp is np and weight is None and not smoothing and are_plain(logits, target):
        ranks = labels.view(np.uint64)  # A negative label is then a huge one.
        if labels.size and ranks.item(ranks.argmax()) < classes and not 0 <= ignore_index < classes:
            return apply(CrossEntropy(labels, None), logits), None
    counted = mask_and(xp.asarray(labels != ignore_index), target._valid)
    labels = np.where(counted, labels, 0)
    # On a GPU the error for a bad label is raised later, so zero it to keep the lookup in bounds.
    labels *= checks.in_range(labels, 0, classes, f"a target among {classes} classes")
    if is_masked(logits) or is_masked(target):
        chosen = wrap((labels[..., None] == xp.arange(classes)) & counted[..., None])
        logs: Any = log_softmax(logits)
        losses = -(logs.keep(chosen) if is_masked(logs) else as_masked_tensor(logs, chosen)).sum(-1)
        row_weights = None
    elif is_surely_full(counted):
        losses, row_weights = apply(CrossEntropy(labels, None), logits), None
    else:
        losses = apply(CrossEntropy(labels, counted), logits)
        row_weights = wrap(counted.astype(losses.dtype))
    if weight is not None:
        row_weights = weight[labels] * wrap(counted)
        losses = losses * row_weights
    if smoothing:
        logs = log_softmax(logits) if weight is None else log_softmax(logits) * weight
        losses = _smoothed(losses, where(wrap(counted), -logs.mean(-1), 0), smoothing)
    return losses, row_weights
