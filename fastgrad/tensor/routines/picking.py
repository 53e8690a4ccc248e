"""Picking entries, by position or by condition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend.device.arrays import WEAK_TYPES, to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import require_one_order, require_same_rows, unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import is_recorded, operand, own_tensor, plain_tensor
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.routines.arguments import along, integers, on_host, strided, with_axis
from fastgrad.tensor.shapes import astype, broadcast_to, concatenate, expand_dims, moveaxis
from fastgrad.tensor.writes import write_out

__all__ = ["compress", "delete", "insert", "nonzero", "select", "take", "take_along_axis"]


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


def compress(
    condition: Any, a: Any, axis: int | None = None, out: Any = None, *, dim: int | None = None
) -> Tensor:
    """Return the slices along `axis`, by default flattened, at which a vector is true."""
    (require_one_order if named_axis(axis, dim) in (1, -1) else require_same_rows)(condition, a)
    chosen = plain_tensor(condition, "The condition of compress")
    if chosen.ndim != 1:
        raise ValueError(f"The condition of compress must be a vector, not shape {chosen.shape}.")
    return take(a, nonzero(chosen)[0], axis, out, dim=dim)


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
    if x.dtype.kind != "f" and is_recorded(new):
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
    require_one_order(*condlist, *choicelist, default)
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
