"""Einstein's summation convention."""

import string
from typing import Any

from fastgrad.backend import Array
from fastgrad.backend.layout.memory import window
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.products import Einsum
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, is_sparse, operand, own_tensor, view
from fastgrad.tensor.shapes import copy
from fastgrad.tensor.writes import write_out

LABELS = string.ascii_uppercase + string.ascii_lowercase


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
