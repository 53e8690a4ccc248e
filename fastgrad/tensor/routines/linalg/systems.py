"""Square systems: solutions, inverses and determinants."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import require_same_rows, unlabelled
from fastgrad.backend.device.lapack import lapack
from fastgrad.ops import linalg as ops
from fastgrad.ops.determinants import Determinant, LogDeterminant
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, own_tensor, plain_tensor, recorded
from fastgrad.tensor.routines.linalg.arguments import floats, square
from fastgrad.tensor.routines.triangles import tril, triu
from fastgrad.tensor.shapes import astype, moveaxis


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def solve(a: Any, b: Any) -> Tensor:
    """Return the x with `a @ x == b`, where `b` is one vector, or matrices."""
    require_same_rows(a, b)
    a, b = square(own_tensor(a), "solve"), floats(b, "solve")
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
    require_same_rows(a, b)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans must be 0 or "N", or else 1 or "T", got {trans!r}.')
    a, skipped = square(own_tensor(a), "solve_triangular"), int(unit_diagonal)
    a = tril(a, -skipped) if lower else triu(a, skipped)
    if unit_diagonal:
        a = a + wrap(library().eye(a.shape[-1], dtype=a.dtype))
    return solve(a if trans in (0, "N") else a.mT, b)


def cho_solve(c_and_lower: tuple[Any, bool], b: Any) -> Tensor:
    """Return `solve(a, b)`, given the pair of `a`'s Cholesky factor and whether that is lower.

    As in SciPy's function, the other triangle of the factor is not read.
    """
    if not isinstance(c_and_lower, tuple | list) or list(map(np.ndim, c_and_lower))[1:] != [0]:
        raise TypeError("cho_solve takes a pair first, as in cho_solve((cholesky(a), True), b).")
    factor, b = square(c_and_lower[0], "cho_solve"), floats(b, "cho_solve")
    lower = tril(factor if c_and_lower[1] else factor.mT)
    if b.ndim == 1:  # The first solutions of a stack would look like a matrix.
        return solve(lower.mT, solve(lower, b)[..., None])[..., 0].copy()
    return solve(lower.mT, solve(lower, b))


def inv(a: Any) -> Tensor:
    """Return the inverse of each matrix."""
    return apply(ops.Inverse(), square(a, "inv"))


def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Tensor:
    """Return the x with `tensordot(a, x, x.ndim) == b`, after moving `axes` of `a` to the end."""
    a, b = floats(a, "tensorsolve"), floats(b, "tensorsolve")
    a = a if axes is None else moveaxis(a, axes, range(-len(axes), 0))
    return solve(_flattened(a, b.ndim), b.ravel()).reshape(a.shape[b.ndim :])


def tensorinv(a: Any, ind: int = 2) -> Tensor:
    """Return the inverse of `a` as a matrix whose rows are its first `ind` axes."""
    if ind <= 0:
        raise ValueError(f"ind must be positive, got {ind}.")
    a = floats(unlabelled(a), "tensorinv")
    return inv(_flattened(a, ind)).reshape(a.shape[ind:] + a.shape[:ind])


def _flattened(a: Tensor, axes: int) -> Tensor:
    return a.reshape(math.prod(a.shape[:axes]), math.prod(a.shape[axes:]))


def det(a: Any) -> Tensor:
    """Return each determinant. Its first two derivatives are correct at singular matrices too."""
    return apply(Determinant(), square(a, "det"))


def slogdet(a: Any) -> SlogdetResult:
    """Return the sign and `log(abs(det(a)))`, whose gradient is NaN at a singular matrix."""
    a = plain_tensor(square(a, "slogdet"), LogDeterminant.name)
    sign, logarithm = lapack("slogdet", a._array)
    return SlogdetResult(wrap(library().asarray(sign)), recorded(LogDeterminant(), (a,), logarithm))
