"""Matrix products and einsum."""

from __future__ import annotations

import string
from typing import TYPE_CHECKING, Any

from fastgrad.backend.memory import window
from fastgrad.ops.elementwise import multiply
from fastgrad.ops.products import Einsum, Matmul
from fastgrad.tensor.dispatch import apply, deliver, operand, plain, view
from fastgrad.tensor.shapes import copy

if TYPE_CHECKING:
    from fastgrad.tensor.core import Tensor

__all__ = ["dot", "einsum", "matmul"]

_LABELS = string.ascii_uppercase + string.ascii_lowercase


def matmul(a: Any, b: Any, /, out: Any = None) -> Tensor:
    """Return the matrix product `a @ b`."""
    a, b = operand(a), operand(b)
    return deliver(apply(Matmul(a.shape, b.shape), a, b), out)


def dot(a: Any, b: Any, out: Any = None) -> Tensor:
    """Return `numpy.dot`: the sum over the last axis of `a` and the second-last of `b`."""
    a, b = operand(a), operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return deliver(apply(multiply, a, b), out)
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
        return deliver(relabelled if result else copy(relabelled), out)
    for i, term in enumerate(terms):
        if len(distinct := "".join(dict.fromkeys(term))) < len(term):
            operands[i], terms[i] = _relabel(operands[i], term, distinct), distinct
    return deliver(apply(Einsum(terms, result), *operands), out)


def _relabel(value: Any, term: str, result: str) -> Tensor:
    """Return the view with one axis for each label of `result`; repeated ones run diagonally."""
    tensor = plain(value, "einsum")
    shape, strides = [], []
    for label in result:
        axes = [axis for axis, own in enumerate(term) if own == label]
        lengths = {tensor.shape[axis] for axis in axes}
        if len(lengths) > 1:
            raise ValueError(f"einsum label {label!r} is on axes of lengths {sorted(lengths)}.")
        shape.append(lengths.pop())
        strides.append(sum(tensor._array.strides[axis] for axis in axes))
    return view(tensor, lambda array: window(array, 0, tuple(shape), tuple(strides)))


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
