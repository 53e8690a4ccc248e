"""The standard's functions that fastgrad lacks, or spells with other arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgrad.array_api.scipy_logsumexp import mended
from fastgrad.backend import Shape
from fastgrad.backend.layout.axes import Axis
from fastgrad.tensor import elementwise, reductions, shapes
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import asarray
from fastgrad.tensor.routines import sorting


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """Limit the entries to the bounds that are given. Wider bounds do not widen the result."""
    result = elementwise.clip(x := asarray(x), min, max)
    return result.astype(x.dtype, copy=False) if result.dtype.kind == x.dtype.kind else result


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    """Take each entry, and pass its gradient, from `x1` where `condition` holds, else from `x2`."""
    return mended(elementwise.where(condition, x1, x2), x1)


def reshape(x: Any, /, shape: Shape, *, copy: bool | None = None) -> Tensor:
    """Return the entries in another shape: by default a view if the strides allow one."""
    result = shapes.reshape(x := asarray(x), shape)
    if copy is False and result.base is None:
        raise ValueError(f"These strides allow no view of shape {shape}; pass copy=None.")
    return shapes.copy(result) if copy and result.base is not None else result


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Return a sorted copy. Equal entries keep their order."""
    if not descending:
        return sorting.sort(x, axis)
    return shapes.copy(shapes.flip(sorting.sort(shapes.flip(x, axis), axis), axis))


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Return the positions that `sort` takes its entries from."""
    if not descending:
        return sorting.argsort(x, axis)
    from_the_end = sorting.argsort(shapes.flip(x, axis), axis)
    return from_the_end.shape[axis] - 1 - shapes.flip(from_the_end, axis)


def count_nonzero(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Return how many entries are not zero."""
    return reductions.sum(asarray(x) != 0, axis, keepdims=keepdims)


# NumPy computes the rest, on the host.


def searchsorted(x1: Any, x2: Any, /, *, side: Any = "left", sorter: Any = None) -> Tensor:
    """Return where each of `x2` would go in the rising vector `x1`."""
    return asarray(np.searchsorted(x1, x2, side, sorter))


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Return whether each of `x1` occurs in `x2`."""
    return asarray(np.isin(x1, x2, invert=invert))


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(function: Callable[[Any], Any], x: Any) -> list[Tensor]:
    # A value that occurs twice has no derivative, so NumPy's refusal of tracked tensors stands.
    return list(map(asarray, function(x)))


def unique_all(x: Any, /) -> UniqueAllResult:
    """Return the distinct values, where each first occurs, which each entry is, and the counts."""
    return UniqueAllResult(*_unique(np.unique_all, x))


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """Return the distinct values, and how often each occurs."""
    return UniqueCountsResult(*_unique(np.unique_counts, x))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """Return the distinct values, and which of them each entry is."""
    return UniqueInverseResult(*_unique(np.unique_inverse, x))


def unique_values(x: Any, /) -> Tensor:
    """Return the distinct values, in rising order."""
    return unique_counts(x).values
