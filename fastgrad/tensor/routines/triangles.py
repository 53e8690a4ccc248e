"""Diagonals and triangles of matrices."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.tensor import reductions
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import own_tensor
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.routines.arguments import strided
from fastgrad.tensor.routines.picking import take
from fastgrad.tensor.shapes import concatenate, diagonal

__all__ = ["diag", "diagflat", "fill_diagonal", "trace", "tril", "triu"]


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


def diagflat(v: Any, k: int = 0) -> Tensor:
    """Return the matrix with the flattened entries on its `k`-th diagonal."""
    return diag(strided(unlabelled(v), "diagflat").ravel(), k)


def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    """Write `val`, repeated as needed, where all of the indices of `a` are equal.

    With `wrap`, the diagonal of a tall matrix starts again below, after one row.
    """
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix, or axes of one length, not {a.shape}.")
    rows = np.arange(len(a) if wrap else min(a.shape))
    rows = rows[rows % (a.shape[1] + 1) < a.shape[1]]
    if np.ndim(val):
        values = own_tensor(val).ravel()
        if not values.size:
            return
        val = take(values, np.arange(len(rows)), mode="wrap")
    a[rows, *[rows % (a.shape[1] + 1)] * (a.ndim - 1)] = val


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
