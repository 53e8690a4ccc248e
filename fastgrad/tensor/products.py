"""Matrix products."""

from typing import Any

from fastgrad.backend import Array
from fastgrad.backend.device.gate import require_same_terms
from fastgrad.backend.launch.gather import take
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import broadcast_mask, is_all_true, is_surely_full, mask_and
from fastgrad.backend.layout.memory import compact, compact_copy
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.products import Matmul
from fastgrad.ops.ufuncs import multiply
from fastgrad.tensor.core import Tensor, with_layout
from fastgrad.tensor.dispatch import (
    apply,
    are_plain,
    as_tensor,
    is_masked,
    is_recorded,
    is_sparse,
    operand,
    own_tensor,
)
from fastgrad.tensor.einsum import LABELS, einsum
from fastgrad.tensor.layouts import products as sparse
from fastgrad.tensor.writes import write_out

__all__ = ["dot", "einsum", "masked_matmul", "matmul"]


def matmul(a: Any, b: Any, /, out: Any = None) -> Tensor:
    """Return the matrix product `a @ b`.

    Terms with a hidden factor are skipped, and a result with no terms left is hidden.
    """
    require_same_terms(a, b)
    a, b = operand(a), operand(b)
    product = Matmul(a.shape, b.shape)
    if are_plain(a, b):
        result = apply(product, a, b)
    elif is_sparse(a) or is_sparse(b):
        result = sparse.matmul(*_tensors(a, b))
    else:
        a, b = _tensors(a, b)
        result = sparse.skipping(product, a, b)
        with_layout(result, broadcast_mask(_has_terms(a, b), result.shape))
    return result if out is None else write_out(result, out)


def masked_matmul(a: Any, b: Any, mask: Any) -> Tensor:
    """Return `a @ b` at the places where `mask` holds, as a MaskedTensor in the mask's layout.

    With a sparse mask, nothing else is computed. A MaskedTensor as `mask` gives its own mask.
    The mask broadcasts, so that one matrix serves a stack of them, such as attention heads.
    """
    require_same_terms(a, b)
    (a, b), mask = _tensors(a, b), as_tensor(mask)
    product = Matmul(a.shape, b.shape)
    if is_sparse(a) or is_sparse(b):
        raise takes_no_sparse("masked_matmul, but for its mask,")
    if mask._valid is None and mask.dtype != bool:
        raise TypeError(
            f"A mask must be boolean, True where valid, but this is {mask.dtype}. For the places "
            "that a sparse tensor stores, pass masked_tensor(sparse)."
        )
    if not broadcasts(mask.shape, shape := product.result_shape()):
        raise ValueError(
            f"The mask must have the product's shape, {shape}, or broadcast to it, but has shape "
            f"{mask.shape}."
        )
    valid = mask._valid if mask.dtype != bool else mask_and(mask._valid, _copied_mask(mask))
    if (pattern := mask._pattern) is not None:
        if mask.shape != shape:
            pattern, entries = pattern.stretched(shape)
            valid = pattern.everything if is_all_true(valid) else take(valid, entries)
        return sparse.sampled(
            a, b, pattern, valid, mask.layout if len(shape) == 2 else "sparse_coo"
        )
    valid = broadcast_mask(valid, shape)
    result = sparse.skipping(product, a, b)
    if is_masked(a) or is_masked(b):
        valid = mask_and(valid, broadcast_mask(_has_terms(a, b), result.shape))
    return with_layout(result, valid)


def _copied_mask(mask: Tensor) -> Array:
    """Return the values of a boolean tensor as a mask that no later write can change."""
    whole = mask._pattern is not None and is_surely_full(mask._array)
    return broadcast_mask(None, mask._array.shape) if whole else compact_copy(mask._array)


def _tensors(*values: Any) -> list[Tensor]:
    """Return the factors as tensors, copying bare arrays only if backward will need them."""
    operands = list(map(operand, values))
    saved = is_recorded(*operands)
    return list(map(own_tensor if saved else as_tensor, operands))


def _has_terms(a: Tensor, b: Tensor) -> Any:
    """Return, in a shape that broadcasts, which results of `a @ b` have a valid term."""
    if is_masked(a) and is_masked(b):
        return sparse.has_terms(Matmul(a.shape, b.shape), a, b)
    if a._valid is not None:
        return compact(a._valid).any(-1, keepdims=b.ndim > 1)
    assert b._valid is not None
    return compact(b._valid).any(max(b.ndim - 2, 0), keepdims=a.ndim > 1 and b.ndim > 1)


def dot(a: Any, b: Any, out: Any = None) -> Tensor:
    """Return `numpy.dot`: the sum over the last axis of `a` and the second-last of `b`."""
    require_same_terms(a, b)
    a, b = operand(a), operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return write_out(apply(multiply, a, b), out)
    if a.ndim == 1 or b.ndim <= 2:
        return matmul(a, b, out)
    Matmul(a.shape, b.shape)  # Checks the shared axis, which einsum would let broadcast.
    left, right = LABELS[: a.ndim - 1], LABELS[a.ndim : a.ndim + b.ndim - 2]
    return einsum(f"{left}y,{right}yz->{left}{right}z", a, b, out=out)
