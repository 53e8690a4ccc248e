"""Weighted means."""

from typing import Any

import numpy as np

from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import require_one_order, require_same_rows
from fastgrad.backend.layout.axes import Axis, named_axis
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.ops.quantiles import aligned_weights
from fastgrad.ops.ufuncs import multiply
from fastgrad.tensor.dispatch import apply, is_masked, own_tensor
from fastgrad.tensor.masked import intersect_masks
from fastgrad.tensor.reductions import count, mean, sum
from fastgrad.tensor.shapes import astype, broadcast_to

__all__ = ["average"]


def average(
    x: Any,
    axis: Axis = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
    dim: Axis = None,
) -> Any:
    """Return the weighted mean over `axis`; with `returned`, also the sum of the weights.

    `weights` has the shape of `x`, or of its `axis`. Only those of valid entries count.
    """
    axis = named_axis(axis, dim)
    (require_same_rows if axis == 0 else require_one_order)(x, weights)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        if not returned:
            return result
        return result, astype(count(x, axis, keepdims=keepdims), result.dtype)
    x = own_tensor(x)
    weights = aligned_weights(own_tensor(weights), x.shape, axis)
    exact = (np.float64,) if x.dtype.kind != "f" else ()
    dtype = np.result_type(x.dtype, weights.dtype, *exact)
    weights = astype(weights, np.promote_types(dtype, np.float32), copy=False)
    if is_masked(x) and is_masked(weights):
        x, weights = intersect_masks(x, weights)
    terms = apply(multiply, x, weights)
    if is_masked(x):
        ones = np.broadcast_to(library().ones((), weights.dtype), x._array.shape)
        weights = apply(multiply, x._sibling(ones), weights)
    total = sum(weights, axis, keepdims=keepdims)
    empty = (total._array == 0) & broadcast_mask(total._valid, total._array.shape)
    checks.require(~empty.any(), _weights_cancel)
    result = astype(sum(terms, axis, keepdims=keepdims) / total, dtype, copy=False)
    if not returned:
        return result
    return result, astype(broadcast_to(total, result.shape), dtype)


def _weights_cancel() -> None:
    raise ZeroDivisionError("The weights of some valid entries sum to zero; hide those entries.")
