"""Picking entries: by position, by condition, by rank and by triangle."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.autograd.mode import mode as autograd
from fastgrad.backend.device import portable
from fastgrad.backend.device.arrays import WEAK_TYPES, to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.launch.sorting import sorting_order
from fastgrad.backend.layout.axes import named_axis
from fastgrad.ops.rearranging import Permutation
from fastgrad.tensor import reductions
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, operand, own_tensor, plain_tensor
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.routines.arguments import along, integers, on_host, strided, with_axis
from fastgrad.tensor.shapes import (
    astype,
    broadcast_to,
    concatenate,
    diagonal,
    expand_dims,
    moveaxis,
)
from fastgrad.tensor.writes import write_out

__all__ = [
    "argsort",
    "delete",
    "diag",
    "insert",
    "nonzero",
    "partition",
    "select",
    "sort",
    "take",
    "take_along_axis",
    "trace",
    "tril",
    "triu",
]


def take(
    a: Any,
    indices: Any,
    axis: int | None = None,
    out: Any = None,
    mode: str = "raise",
    *,
    dim: int | None = None,
) -> Tensor:
    """Return the entries at `indices` along `axis`, by default flattened.

    An index out of range raises, unless `mode` is "wrap" or "clip".
    """
    axis = named_axis(axis, dim)
    x, axis = with_axis(own_tensor(unlabelled(a)), axis)
    places, n = integers(indices, "take"), max(x.shape[axis], 1)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'mode must be "raise", "wrap" or "clip", got {mode!r}.')
    if mode != "raise":
        places = library().asarray(places % n if mode == "wrap" else np.clip(places, 0, n - 1))
    return write_out(x[(slice(None),) * axis + (places,)], out)


def take_along_axis(
    arr: Any, indices: Any, axis: int | None = -1, *, dim: int | None = None
) -> Tensor:
    """Return, from each slice along `axis`, the entries at that slice's `indices`."""
    axis = named_axis(axis, dim, -1)
    x, axis = with_axis(strided(arr, "take_along_axis"), axis)
    if (places := operand(indices)).dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {places.dtype}.")
    if places.ndim != x.ndim:
        raise ValueError(f"indices must have {x.ndim} axes, but has shape {places.shape}.")
    grid = [along(i, library().arange(n), x.ndim) for i, n in enumerate(x.shape)]
    return x[(*grid[:axis], places, *grid[axis + 1 :])]


def delete(arr: Any, obj: Any, axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Return a copy without the positions `obj` along `axis`, by default flattened."""
    axis = named_axis(axis, dim)
    x, axis = with_axis(own_tensor(unlabelled(arr)), axis)
    if not isinstance(obj, slice):
        obj = to_host(plain_tensor(obj, "The index of delete")._array).tolist()
    return take(x, np.delete(np.arange(x.shape[axis]), obj), axis)


def insert(
    arr: Any, obj: Any, values: Any, axis: int | None = None, *, dim: int | None = None
) -> Tensor:
    """Return a copy with `values` before the positions `obj` along `axis`, by default flattened."""
    axis = named_axis(axis, dim)
    x, axis = with_axis(own_tensor(arr), axis)
    new = own_tensor(x.dtype.type(values) if type(values) in WEAK_TYPES else values)
    if x.dtype.kind != "f" and new.requires_grad and autograd.recording:
        raise TypeError(f"insert would cast tracked values to {x.dtype}; make the array float.")
    n, new = x.shape[axis], expand_dims(new, tuple(range(x.ndim - new.ndim)))
    places = _positions(obj, n)
    if not places.ndim:
        new = moveaxis(new, 0, axis)
    if places.size == 1:  # One position takes any number of slices.
        places = places.repeat(new.shape[axis])
    new = broadcast_to(new, (*x.shape[:axis], len(places), *x.shape[axis + 1 :]))
    order = np.insert(np.arange(n), places, n + np.arange(len(places)))
    return take(concatenate([x, astype(new, x.dtype, copy=False)], axis), order, axis)


def _positions(obj: Any, n: int) -> NDArray[np.int64]:
    """Return the places among `n` entries that a slice, a mask or integers name, for `insert`."""
    if isinstance(obj, slice):
        return np.arange(*obj.indices(n))
    places = on_host(obj, "The index of insert")
    if places.ndim > 1 or (places.dtype == bool and not places.ndim):
        raise ValueError("insert takes one position, or a vector of positions or of booleans.")
    if places.dtype.kind == "f" and places.size:
        raise TypeError(f"insert needs integers, but got {places.dtype}; convert with astype.")
    places = np.flatnonzero(places) if places.dtype == bool else places.astype(np.int64)
    if (abs(places) > n).any():
        raise IndexError(f"index {obj} is out of bounds for insert; use {-n} to {n}.")
    return places


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """Take each entry from the choice whose condition is the first to hold, else from `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs one choice for each condition, and at least one of each.")
    choices = [x if type(x) in WEAK_TYPES else operand(x) for x in (*choicelist, default)]
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in choices))
    *choices, result = (dtype.type(x) if type(x) in WEAK_TYPES else x for x in choices)
    for condition, choice in reversed(list(zip(map(operand, condlist), choices, strict=True))):
        if condition.dtype != bool:
            raise TypeError(f"Each condition of select must be boolean, not {condition.dtype}.")
        result = where(condition, choice, result)
    return own_tensor(result)


def nonzero(a: Any) -> tuple[Tensor, ...]:
    """Return the coordinates of the entries that are valid and not zero, axis by axis."""
    x = strided(unlabelled(a), "nonzero")
    found = x._array if x._valid is None else (x._array != 0) & x._valid
    return tuple(map(wrap, found.nonzero()))


def _check_kind(kind: str | None, order: None) -> None:
    if kind not in (None, "quicksort", "mergesort", "heapsort", "stable"):
        raise ValueError(f"kind must be one of NumPy's sorts, got {kind!r}.")
    if order is not None:
        raise ValueError("order names fields, which a tensor lacks; leave it out.")


def argsort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    dim: int | None = None,
) -> Tensor:
    """Return the positions that `sort` takes its entries from, as a plain tensor."""
    axis = named_axis(axis, dim, -1)
    _check_kind(kind, order)
    x = strided(unlabelled(a), "argsort")
    x, axis = with_axis(x, axis if x.ndim else None)
    return wrap(sorting_order(x._array, axis, x._valid))


def sort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    dim: int | None = None,
) -> Tensor:
    """Return a copy that rises along `axis`, with NaN and then the hidden entries last.

    Every `kind` is stable: equal entries keep their order, and each gets its own place's gradient.
    """
    axis = named_axis(axis, dim, -1)
    _check_kind(kind, order)
    x, axis = with_axis(strided(unlabelled(a), "sort"), axis)
    if x._valid is None and not (x.requires_grad and autograd.recording):
        return wrap(portable.sort(x._array, axis))  # Far quicker than finding the order.
    return apply(Permutation(sorting_order(x._array, axis, x._valid), axis), x)


def partition(
    a: Any,
    kth: Any,
    axis: int | None = -1,
    kind: str = "introselect",
    order: None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Return a copy with the entries of rank `kth` in their places, and the smaller ones before.

    NumPy leaves the order of the others open. Here they are sorted, so that all backends agree.
    """
    axis = named_axis(axis, dim, -1)
    if kind != "introselect":
        raise ValueError(f'kind must be "introselect", got {kind!r}.')
    x, axis = with_axis(strided(unlabelled(a), "partition"), axis)
    ranks, n = on_host(kth, "kth"), x.shape[axis]
    if ranks.dtype.kind not in "iu":
        raise TypeError(f"kth must be integers, not {ranks.dtype}.")
    if ranks.ndim > 1 or (x.size and ((ranks < -n) | (ranks >= n)).any()):
        raise ValueError(f"kth must be a rank or a vector of ranks, {-n} to {n - 1}; got {kth}.")
    return sort(x, axis, order=order)


def diag(v: Any, k: int = 0) -> Tensor:
    """Return the matrix with a vector on its `k`-th diagonal, or a view of a matrix's diagonal."""
    x = strided(unlabelled(v), "diag")
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag needs a vector or a matrix, but got shape {x.shape}.")
    if k:
        x = concatenate([x, library().zeros(abs(k), x.dtype)])
    on_diagonal = wrap(library().eye(len(x), k=k, dtype=bool))
    return where(on_diagonal, x[:, None] if k > 0 else x, x.dtype.type(0))


def _on_or_below(x: Tensor, k: int) -> Tensor:
    if not x.ndim:
        raise ValueError("A 0-d tensor has no triangle; use atleast_2d.")
    return wrap(library().tri(*x.shape[-2:], k=k, dtype=bool))


def tril(m: Any, k: int = 0) -> Tensor:
    """Return a copy with valid zeros above the `k`-th diagonal of its last two axes."""
    x = strided(unlabelled(m), "tril")
    return where(_on_or_below(x, k), x, x.dtype.type(0))


def triu(m: Any, k: int = 0) -> Tensor:
    """Return a copy with valid zeros below the `k`-th diagonal of its last two axes."""
    x = strided(unlabelled(m), "triu")
    return where(~_on_or_below(x, k - 1), x, x.dtype.type(0))


def trace(
    a: Any,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Tensor:
    """Return the sum along a diagonal."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype=dtype, out=out)
