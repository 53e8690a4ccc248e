"""Einstein's summation convention."""

import math
import string
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.layout.memory import window
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.products import Einsum
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, is_masked, is_sparse, operand, own_tensor, view
from fastgrad.tensor.shapes import broadcast_to, copy
from fastgrad.tensor.writes import write_out

LABELS = string.ascii_uppercase + string.ascii_lowercase


def einsum(*arguments: Any, out: Any = None, optimize: Any = None) -> Tensor:
    """Evaluate Einstein's summation convention, as `numpy.einsum` does.

    One operand with nothing summed gives a view, such as the writable diagonal `"ii->i"`.
    Terms with a hidden factor are skipped, and a result with no terms left is hidden.
    `optimize` is accepted and ignored: a contraction path is planned whenever it pays.
    """
    subscripts, *values = arguments if isinstance(arguments[0], str) else _from_sublists(arguments)
    operands = [operand(value) for value in values]
    terms, result = _parse(subscripts, [value.ndim for value in operands])
    if any(map(is_sparse, operands)):
        raise takes_no_sparse("einsum")
    if len(terms) == 1 and set(terms[0]) == set(result):
        relabelled = _relabel(operands[0], terms[0], result)
        return write_out(relabelled if result else copy(relabelled), out)
    for i, term in enumerate(terms):
        if len(distinct := "".join(dict.fromkeys(term))) < len(term):
            operands[i], terms[i] = _relabel(operands[i], term, distinct), distinct
    if any(map(is_masked, operands)):
        return write_out(_by_matmul(list(map(own_tensor, operands)), terms, result), out)
    return write_out(apply(Einsum(terms, result), *operands), out)


def _by_matmul(operands: list[Tensor], terms: list[str], result: str) -> Tensor:
    """Contract two operands at a time, by sums and matrix products, which skip hidden terms."""
    dtype = np.result_type(*(x.dtype for x in operands))
    wide = np.float32 if dtype == np.float16 else dtype
    lengths: dict[str, int] = {}
    for x, term in zip(operands, terms, strict=True):
        for label, n in zip(term, x.shape, strict=True):
            (lengths[label],) = np.broadcast_shapes(n, lengths.get(label, 1))

    def grouped(x: Tensor, term: str, *groups: str) -> Tensor:
        """Return `x` with an axis for each group of labels, summed over the other labels."""
        x = broadcast_to(x.astype(wide, copy=False), [lengths[label] for label in term])
        kept = "".join(groups)
        if summed := tuple(axis for axis, label in enumerate(term) if label not in kept):
            x, term = x.sum(summed), _among(term, set(kept))
        x = x.transpose([term.index(label) for label in kept])
        return x.reshape([math.prod(lengths[label] for label in group) for group in groups])

    (product, term), *rest = zip(operands, terms, strict=True)
    while rest:
        shares = [len(set(term) & set(other)) for _, other in rest]
        factor, other = rest.pop(shares.index(max(shares)))  # An outer product comes last.
        a, b, needed = set(term), set(other), set(result).union(*(later for _, later in rest))
        stack, inner = _among(term, b & needed), _among(term, b - needed)
        rows, columns = _among(term, needed - b), _among(other, needed - a)
        left = grouped(product, term, stack, rows, inner)
        product = left @ grouped(factor, other, stack, inner, columns)
        term = stack + rows + columns
        product = product.reshape([lengths[label] for label in term])
    return grouped(product, term, *result).astype(dtype)


def _among(term: str, labels: set[str]) -> str:
    return "".join(label for label in term if label in labels)


def _relabel(value: Any, term: str, result: str) -> Tensor:
    """Return the view with one axis for each label of `result`; repeated ones run diagonally."""
    tensor = own_tensor(value)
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
        if not all(label is Ellipsis or 0 <= label < len(LABELS) for label in sublist):
            raise ValueError(f"einsum labels must be 0 to {len(LABELS) - 1}, got {sublist}.")
        return "".join("..." if label is Ellipsis else LABELS[label] for label in sublist)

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
    if not all(set(term.replace("...", "", 1)) <= set(LABELS) for term in (*terms, result)):
        raise ValueError(f"einsum labels must be letters, with one ... at most: {subscripts!r}.")

    spare = "".join(label for label in LABELS if label not in subscripts)
    widest = ""
    for i, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        unnamed = spare[: max(rank - len(term) + 3, 0)][::-1] if "..." in term else ""
        terms[i], widest = term.replace("...", unnamed), max(widest, unnamed, key=len)
        if len(terms[i]) != rank:
            raise ValueError(f"einsum term {term!r} does not fit an operand with {rank} axes.")
    if not arrow:
        result = "..." + "".join(label for label in LABELS if inputs.count(label) == 1)
    if widest and "..." not in result:
        raise ValueError(f"The result of {subscripts!r} needs ... for the axes without labels.")
    result = result.replace("...", widest)
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ValueError(f"The result of {subscripts!r} repeats a label, or has an unknown one.")
    return terms, result
