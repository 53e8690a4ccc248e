"""Matrix products and einsum."""

import string
from typing import Any

from fastgrad.autograd.mode import mode
from fastgrad.backend import Array
from fastgrad.backend.launch.gather import take
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import broadcast_mask, is_all_true, is_surely_full, mask_and
from fastgrad.backend.layout.memory import compact, compact_copy, window
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.products import Einsum, Matmul
from fastgrad.ops.ufuncs import multiply
from fastgrad.tensor.core import Tensor, with_layout
from fastgrad.tensor.dispatch import (
    apply,
    are_plain,
    as_tensor,
    is_masked,
    is_sparse,
    operand,
    own_tensor,
    view,
)
from fastgrad.tensor.layouts import products as sparse
from fastgrad.tensor.shapes import copy
from fastgrad.tensor.writes import write_out

__all__ = ["dot", "einsum", "masked_matmul", "matmul"]

_LABELS = string.ascii_uppercase + string.ascii_lowercase


def matmul(a: Any, b: Any, /, out: Any = None) -> Tensor:
    """Return the matrix product `a @ b`.

    Terms with a hidden factor are skipped, and a result with no terms left is hidden.
    """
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
    saved = mode.recording and any(getattr(x, "requires_grad", False) for x in operands)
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
    a, b = operand(a), operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return write_out(apply(multiply, a, b), out)
    if a.ndim == 1 or b.ndim <= 2:
        return matmul(a, b, out)
    Matmul(a.shape, b.shape)  # Checks the shared axis, which einsum would let broadcast.
    left, right = _LABELS[: a.ndim - 1], _LABELS[a.ndim : a.ndim + b.ndim - 2]
    return einsum(f"{left}y,{right}yz->{left}{right}z", a, b, out=out)


def einsum(*arguments: Any, out: Any = None, optimize: Any = None) -> Tensor:
    """Evaluate Einstein's summation convention, as `numpy.einsum` does.

    One operand with nothing summed gives a view, such as the writable diagonal `"ii->i"`.
    `optimize` is accepted and ignored: a contraction path is planned whenever it pays.
    """
    subscripts, *values = arguments if isinstance(arguments[0], str) else _from_sublists(arguments)
    operands = [operand(value) for value in values]
    terms, result = _parse(subscripts, [value.ndim for value in operands])
    if len(terms) == 1 and set(terms[0]) == set(result):
        relabelled = _relabel(operands[0], terms[0], result)
        return write_out(relabelled if result else copy(relabelled), out)
    for i, term in enumerate(terms):
        if len(distinct := "".join(dict.fromkeys(term))) < len(term):
            operands[i], terms[i] = _relabel(operands[i], term, distinct), distinct
    return write_out(apply(Einsum(terms, result), *operands), out)


def _relabel(value: Any, term: str, result: str) -> Tensor:
    """Return the view with one axis for each label of `result`; repeated ones run diagonally."""
    tensor = own_tensor(value)
    if is_sparse(tensor):
        raise takes_no_sparse("einsum")
    groups = [[axis for axis, own in enumerate(term) if own == label] for label in result]
    for label, axes in zip(result, groups, strict=True):
        if len(lengths := {tensor.shape[axis] for axis in axes}) > 1:
            raise ValueError(f"einsum label {label!r} is on axes of lengths {sorted(lengths)}.")

    def relabelled(array: Array) -> Array:
        strides = tuple(sum(array.strides[axis] for axis in axes) for axes in groups)
        return window(array, 0, tuple(array.shape[axes[0]] for axes in groups), strides)

    return view(tensor, relabelled)


def _from_sublists(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    def spell(sublist: Any) -> str:
        if not all(label is Ellipsis or 0 <= label < len(_LABELS) for label in sublist):
            raise ValueError(f"einsum labels must be 0 to {len(_LABELS) - 1}, got {sublist}.")
        return "".join("..." if label is Ellipsis else _LABELS[label] for label in sublist)

    paired = len(arguments) // 2 * 2
    subscripts = ",".join(map(spell, arguments[1:paired:2]))
    result = f"->{spell(arguments[-1])}" if paired < len(arguments) else ""
    return subscripts + result, *arguments[:paired:2]


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with ellipses spelled out."""
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"einsum got {len(ranks)} operands for the terms of {subscripts!r}.")
    if not all(set(term.replace("...", "", 1)) <= set(_LABELS) for term in (*terms, result)):
        raise ValueError(f"einsum labels must be letters, with one ... at most: {subscripts!r}.")

    spare = "".join(label for label in _LABELS if label not in subscripts)
    widest = ""
    for i, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        unnamed = spare[: max(rank - len(term) + 3, 0)][::-1] if "..." in term else ""
        terms[i], widest = term.replace("...", unnamed), max(widest, unnamed, key=len)
        if len(terms[i]) != rank:
            raise ValueError(f"einsum term {term!r} does not fit an operand with {rank} axes.")
    if not arrow:
        result = "..." + "".join(label for label in _LABELS if inputs.count(label) == 1)
    if widest and "..." not in result:
        raise ValueError(f"The result of {subscripts!r} needs ... for the axes without labels.")
    result = result.replace("...", widest)
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ValueError(f"The result of {subscripts!r} repeats a label, or has an unknown one.")
    return terms, result
