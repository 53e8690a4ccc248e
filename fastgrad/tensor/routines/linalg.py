"""The functions of `fastgrad.linalg`."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgrad.autograd.mode import mode
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.device.lapack import lapack
from fastgrad.backend.layout.axes import Axis, named_axis
from fastgrad.ops import linalg as ops
from fastgrad.ops.determinants import Determinant, LogDeterminant
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, own_tensor, plain_tensor, recorded
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.routines.arguments import floating, strided
from fastgrad.tensor.routines.picking import tril, triu
from fastgrad.tensor.shapes import astype, expand_dims, moveaxis

__all__ = [
    "cholesky",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "norm",
    "slogdet",
    "solve",
    "solve_triangular",
]


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _operand(value: Any, function: str) -> Tensor:
    x = floating(plain_tensor(value, f"linalg.{function}"))
    if x.dtype == np.float16:
        raise TypeError(f"linalg.{function} has no float16; convert with astype(numpy.float32).")
    return x


def _square(value: Any, function: str) -> Tensor:
    a = _operand(unlabelled(value), function)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(
            f"linalg.{function} needs square matrices in the last two axes, but got {a.shape}."
        )
    return a


def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangular L with `L @ L.T == a`, or with `upper` its transpose.

    Only that triangle of `a` is read, and so only that one gets a gradient.
    """
    a = _square(a, "cholesky")
    return apply(ops.Cholesky(), a.mT).mT.copy() if upper else apply(ops.Cholesky(), a)


def solve(a: Any, b: Any) -> Tensor:
    """Return the x with `a @ x == b`, where `b` is one vector, or matrices."""
    a, b = _square(own_tensor(a), "solve"), _operand(b, "solve")
    if not b.ndim or b.shape[-2:][0] != a.shape[-1]:
        raise ValueError(
            f"For matrices of shape {a.shape}, b must be a vector of length {a.shape[-1]} or "
            f"have that many rows, but has shape {b.shape}. For a stack of vectors, pass "
            "b[..., None]."
        )
    if a.dtype != b.dtype:
        a, b = astype(a, np.float64, copy=False), astype(b, np.float64, copy=False)
    return apply(ops.Solve(vector=b.ndim == 1), a, b)


def solve_triangular(
    a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """Return `solve` for the upper or the `lower` triangle of `a`, as SciPy's function does.

    With `trans` 1 or "T", that is transposed. With `unit_diagonal`, its diagonal is not read.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans must be 0 or "N", or else 1 or "T", got {trans!r}.')
    a, skipped = _square(own_tensor(a), "solve_triangular"), int(unit_diagonal)
    a = tril(a, -skipped) if lower else triu(a, skipped)
    if unit_diagonal:
        a = a + wrap(library().eye(a.shape[-1], dtype=a.dtype))
    return solve(a if trans in (0, "N") else a.mT, b)


def inv(a: Any) -> Tensor:
    """Return the inverse of each matrix."""
    return apply(ops.Inverse(), _square(a, "inv"))


def det(a: Any) -> Tensor:
    """Return each determinant. Its first two derivatives are correct at singular matrices too."""
    return apply(Determinant(), _square(a, "det"))


def slogdet(a: Any) -> SlogdetResult:
    """Return the sign and `log(abs(det(a)))`, whose gradient is NaN at a singular matrix."""
    a = plain_tensor(_square(a, "slogdet"), LogDeterminant.name)
    sign, logarithm = lapack("slogdet", a._array)
    return SlogdetResult(wrap(library().asarray(sign)), recorded(LogDeterminant(), (a,), logarithm))


def _as_lower(a: Any, triangle: str, function: str) -> Tensor:
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f'UPLO must be "L" or "U", got {triangle!r}.')
    matrices = _square(a, function)
    return matrices if triangle.upper() == "L" else matrices.mT


def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """Return the rising eigenvalues of symmetric matrices, and their eigenvectors as columns.

    Only the triangle that `UPLO` names is read, and gets a gradient. That is NaN if it passes
    through the vector of a repeated eigenvalue.
    """
    both = apply(ops.Eigh(), _as_lower(a, UPLO, "eigh"))
    return EighResult(both[..., 0, :].copy(), both[..., 1:, :].copy())


def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    """Return the eigenvalues of `eigh` alone."""
    a = _as_lower(a, UPLO, "eigvalsh")
    if a.requires_grad and mode.recording:
        return eigh(a).eigenvalues
    return wrap(lapack("eigvalsh", a._array))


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
        return _vector_norm(x, ord, axes[0], keepdims)
    result = _matrix_norm(moveaxis(x, axes, (-2, -1)), ord)
    return expand_dims(result, axes) if keepdims else result


def _vector_norm(x: Tensor, order: Any, axis: int, keepdims: bool) -> Tensor:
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
        result = (size.max if order > 1 and x.shape[axis] else size.sum)(axis, keepdims=keepdims)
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
        sizes = apply(ops.SingularValues(), _operand(x, "norm"))
    elif order in (1, -1, math.inf, -math.inf):
        sizes = abs(x).sum(-2 if abs(order) == 1 else -1)
    else:
        raise ValueError(f'ord must be "fro", "nuc", or 1, 2 or inf of either sign, not {order!r}.')
    if order == "nuc" or (order > 0 and not sizes.shape[-1]):
        return sizes.sum(-1)
    return sizes.max(-1) if order > 0 else sizes.min(-1)
