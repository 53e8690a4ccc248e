"""Moving values between layouts and patterns."""

import math
from typing import Any

from fastgrad.autograd.node import Node
from fastgrad.backend import Array
from fastgrad.backend.device.choice import library
from fastgrad.backend.layout.slicing import SMALL
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern
from fastgrad.ops.elementwise import cast
from fastgrad.ops.sparse import Lookup, Pick, Scatter, ZerosLeftOut
from fastgrad.tensor.core import Tensor, with_layout
from fastgrad.tensor.dispatch import evaluate, run, view, view_through

FEW = 8  # Sorting one entry in so many costs about as much as a pass over all.


def pattern_of(tensor: Tensor) -> Pattern:
    """Return the pattern of a tensor that is known to be sparse."""
    assert tensor._pattern is not None
    return tensor._pattern


def placed(values: Tensor, pattern: Pattern, layout: str) -> Tensor:
    """Turn a fresh vector of values into a sparse tensor: in `layout` if a matrix, else in COO."""
    layout = layout if len(pattern.shape) == 2 else "sparse_coo"
    return with_layout(values, values._valid, pattern, layout)


def picked(tensor: Tensor, entries: Array, *, unique: bool) -> Tensor:
    """Return a list of some of a sparse tensor's stored entries."""
    kind = Pick if max(len(entries) * FEW, SMALL) < len(tensor._array) else Lookup
    return run(kind(Partition(len(tensor._array), entries), unique=unique), tensor)


def lookup_for(tensor: Tensor, pattern: Pattern, cover: Array | None = None) -> Lookup:
    """Return the operation that reads `tensor`, broadcast, at the places of `pattern`."""
    wanted = pattern.by_operand(tensor.shape)
    unique = wanted.count == math.prod(pattern.shape)
    if (own := tensor._pattern) is None:
        return Lookup(wanted, unique=unique, cover=cover)
    sources = Partition(own.nnz + 1, own.find(wanted.labels))
    return Lookup(sources, unique=False, spare=True, cover=cover)


def at(tensor: Tensor, pattern: Pattern) -> Tensor:
    """Return the values of `tensor` at the places that `pattern` stores, as an operand for `run`.

    That may be the tensor itself. Entries that a sparse one lacks are zero, or hidden.
    """
    own = tensor._pattern
    if own is None and not tensor.ndim:
        return tensor
    if own is not None and own.shape == pattern.shape and own.same_places(pattern):
        return tensor
    return looked_up(tensor, pattern, "sparse_coo")


def looked_up(tensor: Tensor, pattern: Pattern, layout: str) -> Tensor:
    """Return a sparse copy of `tensor`, broadcast, at the places of `pattern`."""
    if tensor._pattern is None and 0 in (steps := tensor._array.strides):
        moves = zip(steps, steps if tensor._valid is None else tensor._valid.strides, strict=True)
        once = tuple(slice(None if any(pair) else 1) for pair in moves)
        tensor = view(tensor, lambda array: array[once])  # A broadcast is not to be expanded.
    return placed(run(lookup_for(tensor, pattern), tensor), pattern, layout)


def to_dense(tensor: Tensor) -> Tensor:
    """Return the tensor in the strided layout: itself, if it is."""
    if (pattern := tensor._pattern) is None:
        return tensor
    # What `to_sparse` left out comes back with the history that it had.
    origin = _origin(tensor)
    scatter = Scatter(pattern.positions, pattern.shape)
    return run(scatter, tensor) if origin is None else evaluate(scatter, _stored(tensor), origin)


def to_sparse(tensor: Tensor, layout: str) -> Tensor:
    """Return the tensor in a sparse layout: itself, if it is."""
    if layout == "sparse_csr" and tensor.ndim != 2:
        raise ValueError(f"CSR is for matrices, but the shape is {tensor.shape}; use to_sparse().")
    if tensor.layout == layout:
        return tensor
    if (pattern := tensor._pattern) is not None:
        result, origin = run(cast(tensor.dtype, "C"), _stored(tensor)), _origin(tensor)
    else:
        valid = tensor._valid
        stored = library().asarray(tensor._array != 0) if valid is None else valid
        pattern = Pattern.from_mask(stored)
        result, origin = evaluate(lookup_for(tensor, pattern), tensor), None
        if valid is not None:
            result._valid = pattern.everything
        elif result._node is not None and pattern.nnz < tensor.size:
            origin = Tensor.__new__(Tensor)
            origin._node = tensor._history()
    result._origin = origin, result._node
    return placed(result, pattern, layout)


def sparse_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    """Return a copy of the values at the places of `mask`."""
    if mask._pattern is None:
        raise TypeError("sparse_mask needs a sparse mask; convert a dense one with to_sparse().")
    if mask.shape != tensor.shape:
        raise ValueError(f"The mask must have shape {tensor.shape}, but has shape {mask.shape}.")
    return looked_up(tensor, mask._pattern, mask.layout)


def left_out_zeros(tensor: Tensor) -> bool:
    """Return whether `to_sparse` made this from a tracked tensor, and dropped some zeros."""
    return _origin(tensor) is not None


def _stored(tensor: Tensor) -> Tensor:
    """Return `tensor` without the guard of `as_operand`, for a caller that handles those zeros."""
    return view_through(tensor, None) if left_out_zeros(tensor) else tensor


def as_operand(tensor: Tensor, node: Node | None) -> Node | None:
    """Return `node`, behind a guard that raises in backward if `left_out_zeros(tensor)`."""
    if node is None or not left_out_zeros(tensor):
        return node
    return Node(tensor, tensor._array, ZerosLeftOut(), [(0, node, ())])


def _origin(tensor: Tensor) -> Any:
    """If `to_sparse` dropped tracked zeros, return an empty tensor with its input's history."""
    origin, node = tensor._origin
    return origin if node is tensor._node else None  # A later write makes it stale.
