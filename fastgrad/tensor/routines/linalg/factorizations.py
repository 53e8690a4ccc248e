"""Factorisations, eigenvalues and singular values."""

from typing import Any, NamedTuple

from fastgrad.backend.device.choice import library
from fastgrad.backend.device.lapack import lapack
from fastgrad.ops import linalg as ops
from fastgrad.ops.least_squares import Complement
from fastgrad.ops.singular import SingularValues, decompose
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, is_recorded
from fastgrad.tensor.routines.linalg.arguments import matrices, square, wide
from fastgrad.tensor.routines.triangles import triu
from fastgrad.tensor.shapes import astype, concatenate


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangular L with `L @ L.T == a`, or with `upper` its transpose.

    Only that triangle of `a` is read, and so only that one gets a gradient.
    """
    a = square(a, "cholesky")
    return apply(ops.Cholesky(), a.mT).mT.copy() if upper else apply(ops.Cholesky(), a)


def cho_factor(a: Any, lower: bool = False) -> tuple[Tensor, bool]:
    """Return the upper or the `lower` Cholesky factor, and `lower`: the pair for `cho_solve`."""
    return cholesky(a, upper=not lower), lower


def _as_lower(value: Any, triangle: str, function: str) -> Tensor:
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f'UPLO must be "L" or "U", got {triangle!r}.')
    a = square(value, function)
    return a if triangle.upper() == "L" else a.mT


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
    if is_recorded(a):
        return eigh(a).eigenvalues
    return wrap(lapack("eigvalsh", a._array))


def qr(a: Any, mode: str = "reduced") -> Any:
    """Return Q with orthonormal columns and upper triangular R, whose product is `a`.

    Q is square if `mode` is "complete", and left out if it is "r". A derivative raises LinAlgError
    if it passes through a column that depends on those before it.
    """
    if mode not in ("reduced", "complete", "r", "raw"):
        raise ValueError(f'mode must be "reduced", "complete", "r" or "raw", got {mode!r}.')
    a = matrices(a, "qr")
    if not is_recorded(a):
        found = lapack("qr", a._array, mode)
        if mode == "r":
            return wrap(found)
        return tuple(map(wrap, found)) if mode == "raw" else QRResult(*map(wrap, found))
    if mode == "raw":
        raise TypeError('linalg.qr has no gradient in mode "raw"; use "reduced", or detach().')
    (m, n), dtype, a = a.shape[-2:], a.dtype, wide(a)
    both = apply(ops.Qr(dtype), a[..., :m])
    q, r = both[..., :m, :], triu(both[..., m:, :])
    if m < n:
        r = concatenate([r, q.mT @ a[..., m:]], -1)
    elif m > n and mode == "complete":
        rest = Complement(lapack("qr", a._array, mode)[0][..., n:], dtype)
        q = concatenate([q, apply(rest, a)], -1)
        r = concatenate([r, library().zeros((*a.shape[:-2], m - n, n))], -2)
    return astype(r, dtype) if mode == "r" else QRResult(astype(q, dtype), astype(r, dtype))


def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Return orthonormal U and Vh, and the falling singular values S, with `U * S @ Vh == a`.

    With `full_matrices`, U and Vh are completed to squares. A derivative raises LinAlgError if it
    passes through a vector that is not unique, such as that of a repeated value.
    """
    a = matrices(a, "svd", hermitian)
    if not compute_uv:
        return svdvals(a)
    (m, n), dtype, a = a.shape[-2:], a.dtype, wide(a)
    factors, rest = decompose(a._array, dtype, bool(full_matrices))
    u, s, v = factors.of(a)
    if full_matrices and m > n:
        u = concatenate([u, apply(Complement(rest, dtype), a)], -1)
    if full_matrices and m < n:
        v = concatenate([v, apply(Complement(rest, dtype), a.mT)], -1)
    return SVDResult(*(astype(x, dtype) for x in (u, s[..., 0, :], v.mT)))


def svdvals(x: Any, /) -> Tensor:
    """Return the falling singular values. Equal ones share their gradients, and a zero has none."""
    a = matrices(x, "svdvals")
    if not is_recorded(a):
        return wrap(lapack("svd", a._array, compute_uv=False))
    dtype, a = a.dtype, wide(a)
    return astype(apply(SingularValues(decompose(a._array, dtype)[0]), a), dtype, copy=False)
