"""Norms of vectors and of matrices, and condition numbers."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.layout.axes import Axis, named_axis
from fastgrad.ops import linalg as ops
from fastgrad.ops.singular import NuclearNorm, decompose
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, is_recorded, own_tensor
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.routines.arguments import floating, strided
from fastgrad.tensor.routines.linalg.arguments import floats, matrices, square, wide
from fastgrad.tensor.routines.linalg.factorizations import svdvals
from fastgrad.tensor.routines.linalg.systems import inv, slogdet
from fastgrad.tensor.shapes import astype, expand_dims, moveaxis


def norm(
    x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False, *, dim: Axis = None
) -> Tensor:
    """Return `numpy.linalg.norm`: of vectors along one axis, or of matrices along two.

    Where a norm is zero, so is its gradient.
    """
    axis = named_axis(axis, dim)
    x = floating(own_tensor(unlabelled(x)))
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError(f"A norm is over one axis or two, but got {axes}; pass axis.")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        return x.norm(axes, keepdims=keepdims)
    if len(axes) == 1:
        return _vector_norm(x, ord, axes, keepdims)
    result = _matrix_norm(moveaxis(x, axes, (-2, -1)), ord)
    return expand_dims(result, axes) if keepdims else result


def vector_norm(
    x: Any, /, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2, dim: Axis = None
) -> Tensor:
    """Return the norm of the entries along any number of axes, by default all, as one vector."""
    axis = named_axis(axis, dim)
    x = floating(own_tensor(unlabelled(x)))
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if ord is None or ord == 2:
        return x.norm(axes, keepdims=keepdims)
    return _vector_norm(x, ord, axes, keepdims)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """Return `norm` over the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


def cond(x: Any, p: Any = None) -> Tensor:
    """Return the norm of each matrix times that of its inverse, by default the spectral one."""
    a = matrices(x, "cond")
    if 0 in a.shape[-2:]:
        raise np.linalg.LinAlgError("linalg.cond is not defined for empty matrices.")
    with np.errstate(all="ignore"):
        if p in (None, 2, -2):
            s = svdvals(a)
            above, below = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
            return (above + (s[..., 0] == 0)) / below  # NumPy takes 0 / 0 for infinite.
        singular = slogdet(square(a.detach(), "cond")).sign == 0
        # The identity stands in for a singular matrix, whose gradient is then inf * 0.
        a = where(singular[..., None, None], a * 0 + wrap(ops.eye_like(a._array)), a)
        product = matrix_norm(a, ord=p) * matrix_norm(inv(a), ord=p)
        return where(singular, product * math.inf, product)


def _vector_norm(x: Tensor, order: Any, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    if isinstance(order, str):
        raise ValueError(f"The order {order!r} is for matrices; a vector's is a number.")
    if getattr(order, "requires_grad", False):
        raise TypeError("linalg.norm has no gradient with respect to ord; pass ord.detach().")
    size, order = abs(strided(x, "linalg.norm of this order")), float(order)
    if order == -math.inf:
        return size.min(axis, keepdims=keepdims)
    if order == 0:
        return where(x == 0, size, 1).sum(axis, keepdims=keepdims)
    if order in (1, math.inf):
        is_largest = order > 1 and all(x.shape[i] for i in axis)
        result = (size.max if is_largest else size.sum)(axis, keepdims=keepdims)
        if not x.requires_grad:
            return result
        # At zero, use the Euclidean norm, whose second derivative there is NaN rather than 0.
        return where(result == 0, x.norm(axis, keepdims=keepdims), result)
    # Divide by the dominant entry first, so that no power overflows.
    unit: Any = 1
    if x.size:
        unit = (size.max if order > 0 else size.min)(axis, keepdims=True).detach()
        unit = where((unit > 0) & (unit < math.inf), unit, 1)
    terms = (size / unit) ** order
    if order < 1:  # A zero entry gets gradient 0, as it does from `abs`.
        terms = where(x == 0, terms.detach(), terms)
    total = terms.sum(axis, keepdims=True)
    root = total ** (1 / order)
    at_zero = root.detach() if order < 0 else x.norm(axis, keepdims=True)
    root = where(total == 0, at_zero, root * unit)
    return root if keepdims else root.squeeze(axis).copy()


def _matrix_norm(x: Tensor, order: Any) -> Tensor:
    if order in (2, -2, "nuc"):
        a = floats(x, "norm")
        if order == "nuc" and is_recorded(a):
            dtype, a = a.dtype, wide(a)
            return astype(apply(NuclearNorm(decompose(a._array, dtype)[0]), a), dtype, copy=False)
        sizes = svdvals(a)
        if order != "nuc" and sizes.shape[-1]:  # Unlike `max`, this leaves the others unused.
            return sizes[..., 0 if order > 0 else -1].copy()
    elif order in (1, -1, math.inf, -math.inf):
        sizes = abs(x).sum(-2 if abs(order) == 1 else -1)
    else:
        raise ValueError(f'ord must be "fro", "nuc", or 1, 2 or inf of either sign, not {order!r}.')
    if order == "nuc" or (order > 0 and not sizes.shape[-1]):
        return sizes.sum(-1)
    return sizes.max(-1) if order > 0 else sizes.min(-1)
