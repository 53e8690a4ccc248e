"""Products that come down to `matmul` and `multiply`, and covariances."""

import math
import operator
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from fastgrad.backend.device import checks
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor, plain_tensor
from fastgrad.tensor.routines.joining import atleast_2d
from fastgrad.tensor.shapes import astype, concatenate, moveaxis, ravel, stack
from fastgrad.tensor.writes import write_out

__all__ = ["cov", "cross", "inner", "kron", "outer", "tensordot", "vdot"]


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    a, b = own_tensor(a), own_tensor(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    summed = [a.shape[i] for i in left]
    if summed != [b.shape[i] for i in right]:
        raise ValueError(f"Axes {left} of shape {a.shape} do not match {right} of {b.shape}.")
    a = moveaxis(a, left, range(-len(left), 0))
    b = moveaxis(b, right, range(len(right)))
    rows, columns, n = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product: Tensor = a.reshape(math.prod(rows), n) @ b.reshape(n, math.prod(columns))
    return product.reshape(rows + columns)


def inner(a: Any, b: Any, /) -> Tensor:
    """Sum products over the last axis of each."""
    a, b = own_tensor(a), own_tensor(b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


def vdot(a: Any, b: Any, /) -> Tensor:
    """Return the dot product of both, flattened."""
    return ravel(own_tensor(a)) @ ravel(own_tensor(b))


def outer(a: Any, b: Any, out: Any = None) -> Tensor:
    """Return the matrix of all products of an entry of `a` and one of `b`."""
    return write_out(ravel(own_tensor(a)).reshape(-1, 1) * ravel(own_tensor(b)), out)


def kron(a: Any, b: Any) -> Tensor:
    """Return the Kronecker product: a block `a[i, j] * b` for each entry of `a`."""
    x, y = own_tensor(a), own_tensor(b)
    blocks, within = ((1,) * (max(x.ndim, y.ndim) - t.ndim) + t.shape for t in (x, y))
    x = x.reshape([length for n in blocks for length in (n, 1)])
    y = y.reshape([length for n in within for length in (1, n)])
    return (x * y).reshape(tuple(map(operator.mul, blocks, within)))


def cross(
    a: Any,
    b: Any,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Return the cross products of vectors of length 3.

    A vector of length 2 is padded with a zero. If both are, only the z component is returned.
    """
    axis = named_axis(axis, dim)
    if axis is not None:
        axisa = axisb = axisc = axis
    a = moveaxis(plain_tensor(a, "cross"), axisa, 0)
    b = moveaxis(plain_tensor(b, "cross"), axisb, 0)
    if not {len(a), len(b)} <= {2, 3}:
        raise ValueError(f"cross needs vectors of length 2 or 3, but got {len(a)} and {len(b)}.")
    u, v = list(a), list(b)

    def component(i: int, j: int) -> Tensor:
        terms = [u[i] * v[j]] if i < len(a) and j < len(b) else []
        if j >= len(a) or i >= len(b):
            return terms[0]
        return terms[0] - u[j] * v[i] if terms else -(u[j] * v[i])

    if len(a) == len(b) == 2:
        return component(0, 1)
    return stack([component(1, 2), component(2, 0), component(0, 1)], axisc)


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return the covariances between rows, or between columns if not `rowvar`."""
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"ddof must be an integer, got {ddof}.")
    ddof = int(not bias) if ddof is None else int(ddof)
    tables = [plain_tensor(table, "cov") for table in ((unlabelled(m),) if y is None else (m, y))]
    if any(table.ndim > 2 for table in tables):
        raise ValueError("cov needs vectors or matrices; reshape the data first.")
    tables = [t.T if t.ndim == 2 and not rowvar else atleast_2d(t) for t in tables]
    x = tables[0] if y is None else concatenate(tables)
    x = astype(x, np.float64 if dtype is None else dtype, copy=False)

    repeats = _weights(fweights, x.shape[1], "fweights")
    trust = _weights(aweights, x.shape[1], "aweights")
    if repeats is not None:
        checks.require((repeats._array % 1 == 0).all(), _fractional_repeats)
    weights = trust if repeats is None else repeats if trust is None else repeats * trust
    if weights is None:
        centred = x - x.mean(1, keepdims=True)
        if (freedom := x.shape[1] - ddof) <= 0:
            warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=2)
        result = centred @ centred.T / max(freedom, 0)
    else:
        total = weights.sum()
        centred = x - (x @ weights / total)[:, None]
        lost = ddof if trust is None else ddof * (weights @ trust) / total
        result = centred @ (centred * weights).T / (total - lost).clip(0)
    return astype(result, x.dtype, copy=False).squeeze()


def _weights(given: Any, count: int, name: str) -> Tensor | None:
    if given is None:
        return None
    weights = astype(plain_tensor(given, "cov"), np.float64, copy=False)
    if weights.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), but has shape {weights.shape}.")

    def complain() -> None:
        raise ValueError(f"{name} cannot be negative.")

    checks.require(~(weights._array < 0).any(), complain)
    return weights


def _fractional_repeats() -> None:
    raise TypeError("fweights counts observations, so it must hold integers; use aweights.")
