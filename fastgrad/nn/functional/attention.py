"""Attention."""

import math
from typing import Any

import numpy as np

from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.nn.arguments import plain_floats, probability
from fastgrad.nn.functional.activations import dropout
from fastgrad.ops.scans import Softmax
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import evaluate, own_tensor, plain_tensor
from fastgrad.tensor.products import matmul

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(query @ key.T * scale) @ value`, for shapes (..., L, E), (..., S, E) and
    (..., S, V). `scale` defaults to `1 / sqrt(E)`.

    A boolean `attn_mask` is True where a query may attend, and a float one is added to the scores.
    A query that may attend to nothing gives 0. With `enable_gqa`, runs of neighbouring heads of the
    query, along axis -3, share a head of the key and of the value.
    """
    query, key, value = (own_tensor(plain_floats(x, _NAME)) for x in (query, key, value))
    ranked = min(query.ndim, key.ndim, value.ndim) >= 2 + enable_gqa
    if not ranked or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"{_NAME} needs shapes (..., L, E), (..., S, E) and (..., S, V), but got "
            f"{query.shape}, {key.shape} and {value.shape}."
        )
    if is_causal and attn_mask is not None:
        raise ValueError("Pass attn_mask or is_causal, not both; np.tri gives the causal mask.")
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)
    scores = matmul(query * scale, key.swapaxes(-1, -2))
    allowed = library().tri(*scores.shape[-2:], dtype=bool) if is_causal else None
    if attn_mask is not None:
        scores, allowed = _under_mask(scores, plain_tensor(attn_mask, _NAME))
    mask = None if allowed is None else broadcast_mask(allowed, scores.shape)
    rows = AxisGroups(scores.shape, (scores.ndim - 1,), mask=mask)
    weights = evaluate(Softmax(False, rows), scores)  # A score that the mask hides gets weight 0.
    return matmul(dropout(weights, probability(dropout_p, "dropout_p")), value)


def _under_mask(scores: Tensor, mask: Tensor) -> tuple[Tensor, Any]:
    """Return the scores with a float mask added, and a boolean array of the allowed ones."""
    if not broadcasts(mask.shape, scores.shape):
        raise ValueError(f"attn_mask must broadcast to {scores.shape}, but has shape {mask.shape}.")
    if mask.dtype == bool:
        return scores, mask._array.copy()
    if mask.dtype.kind != "f":
        raise TypeError(f"attn_mask must be boolean or float, but is {mask.dtype}; use astype.")
    with np.errstate(over="ignore", invalid="ignore"):  # Masks hold huge numbers on purpose.
        mask = mask.astype(scores.dtype, copy=False)
        return scores + mask, mask._array != -math.inf


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    own = x.shape[-3]
    if own == 0 or heads % own:
        raise ValueError(f"The query's {heads} heads must be a multiple of the other's {own}.")
    return x if own in (1, heads) else x[..., np.arange(heads) // (heads // own), :, :]
