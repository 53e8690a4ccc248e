"""Products with a matrix of weights, and lookups of its rows."""

import operator
from typing import Any

from fastgrad.nn.arguments import plain_floats
from fastgrad.ops import ufuncs
from fastgrad.ops.base import takes_no_mask, takes_no_sparse
from fastgrad.ops.embedding import Embedding
from fastgrad.ops.products import Linear
from fastgrad.per_sample.expanded import expandable
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, are_plain, is_masked, operand
from fastgrad.tensor.masked import intersect_masks
from fastgrad.tensor.products import matmul
from fastgrad.tensor.shapes import transpose

__all__ = ["embedding", "linear"]


@expandable
def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """Return `input @ weight.T + bias`, for shapes (..., in), (out, in) and (out,).

    The weight and the bias may both lack `out`. Hidden terms are skipped, as in `matmul`.
    """
    input, weight = operand(input), operand(weight)
    if weight.ndim not in (1, 2) or input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            "linear needs an input of shape (..., in) and a weight of shape (out, in) or (in,), "
            f"but got {input.shape} and {weight.shape}."
        )
    operands = [input, weight]
    if bias is not None:
        operands.append(bias := operand(bias))
        if bias.shape != weight.shape[:-1]:
            raise ValueError(f"bias must have shape {weight.shape[:-1]}, but has {bias.shape}.")
    if weight.ndim == 2 and are_plain(*operands):
        return apply(Linear(), *operands)
    product = matmul(input, transpose(weight))
    if is_masked(product) and is_masked(bias):
        product, bias = intersect_masks(product, bias)
    return product if bias is None else apply(ufuncs.add, product, bias)


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """Return the row that `padding_idx` names, counted from the start."""
    if padding_idx is not None and not -rows <= operator.index(padding_idx) < rows:
        raise ValueError(f"padding_idx must name one of the {rows} rows, but is {padding_idx}.")
    return None if padding_idx is None else int(padding_idx) % rows


def refuse_rescaling(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    """Raise if `max_norm` or `scale_grad_by_freq` is set: neither is implemented."""
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError(
            "embedding has neither max_norm nor scale_grad_by_freq. Rescale the rows under "
            "no_grad, or their gradient after backward."
        )


@expandable
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Return `weight[input]`. The row `padding_idx` gets no gradient.

    With `sparse`, the weight's `.grad` stores only the rows that were read. `max_norm`, which alone
    uses `norm_type`, and `scale_grad_by_freq` raise if they are set.
    """
    refuse_rescaling(max_norm, scale_grad_by_freq)
    ids, weight = operand(input), plain_floats(weight, "embedding")
    if is_masked(ids):
        raise takes_no_mask("embedding")
    if isinstance(ids, Tensor):
        if ids._pattern is not None:
            raise takes_no_sparse("embedding")
        ids = ids._array
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"embedding needs integer ids, but got {ids.dtype}; use astype(int).")
    if len(shape := weight.shape) != 2:
        raise ValueError(f"embedding needs a weight of shape (rows, width), not {shape}.")
    return apply(Embedding(ids, shape[0], padding_row(padding_idx, shape[0]), sparse), weight)
