"""Systems of any shape and rank."""

import math
from typing import Any

import numpy as np

from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import require_same_rows, unlabelled
from fastgrad.ops.least_squares import LeastSquares
from fastgrad.ops.singular import SingularValues, decompose
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, plain_tensor
from fastgrad.tensor.routines.linalg.arguments import floats, matrices, wide
from fastgrad.tensor.routines.linalg.factorizations import svdvals
from fastgrad.tensor.shapes import astype

_UNSET: Any = object()  # To NumPy's pinv, `rtol=None` is not the default.


def _tolerance(value: Any, function: str) -> Any:
    """Return a number, or one for each matrix, in a shape that broadcasts against rows."""
    if isinstance(value, int | float):
        return value
    return plain_tensor(value, f"The tolerance of linalg.{function}")._array[..., None]


def _rounding(a: Tensor) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def _solver(a: Tensor, dtype: np.dtype[Any], rtol: Any) -> LeastSquares:
    factors = decompose(a._array, dtype)[0]
    s = factors.s[..., 0, :]
    return LeastSquares(factors, ((s > s[..., :1] * rtol) & (s > 0))[..., None, :])


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Tensor:
    """Return the pseudoinverse, less the singular values up to `rcond` or `rtol` of the largest.

    That is 1e-15 by default, and with `rtol=None` the longer side times the dtype's epsilon.
    Derivatives hold the number of values that are left, so they exist at every rank.
    """
    if rcond is not None and rtol is not _UNSET:
        raise ValueError("rtol is another name for rcond; pass only one.")
    a = matrices(a, "pinv", hermitian)
    if rcond is None:
        rcond = 1e-15 if rtol is _UNSET else _rounding(a) if rtol is None else rtol
    dtype, a = a.dtype, wide(a)
    return astype(_solver(a, dtype, _tolerance(rcond, "pinv")).pseudoinverse(a), dtype)


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the shortest x that minimises `norm(a @ x - b)`, for a vector or for each column.

    Then come the sums of squared residuals, which are empty unless `a` is tall and of full rank,
    the rank, and the singular values. Those up to `rcond` of the largest are left out of x.
    """
    require_same_rows(a, b)
    a, b = floats(a, "lstsq"), floats(b, "lstsq")
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(
            "linalg.lstsq needs one matrix, and a vector or matrix with as many rows, but got "
            f"shapes {a.shape} and {b.shape}. For stacks, use pinv(a) @ b."
        )
    (m, n), given, dtype = a.shape, a.dtype, np.promote_types(a.dtype, b.dtype)
    a, columns = wide(a), wide(b if b.ndim == 2 else b[:, None])
    if rcond is None:
        rcond = _rounding(a)
    elif not 0 < rcond < 1:  # LAPACK's reading.
        rcond = math.ulp(1) / 2
    solver = _solver(a, given, _tolerance(rcond, "lstsq"))
    x, rank = apply(solver, a, columns), library().asarray(solver.counted.sum(), np.int32)
    s, squares = apply(SingularValues(solver.svd), a), wrap(library().zeros(0, dtype))
    if m > n and rank == n:
        with np.errstate(over="ignore"):  # As in NumPy: most callers want x alone.
            squares = astype((columns - a @ x).square().sum(0), dtype, copy=False)
    return astype(x if b.ndim == 2 else x[:, 0], dtype), squares, wrap(rank), astype(s, dtype)


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """Return how many singular values exceed `tol`, or else `rtol` of the largest.

    By default `rtol` is the longer side times the dtype's epsilon.
    """
    if tol is not None and rtol is not None:
        raise ValueError("Pass only one of tol and rtol.")
    a = plain_tensor(unlabelled(A), "linalg.matrix_rank").detach()
    if a.ndim < 2:
        return astype((a != 0).any(), np.int64)
    a = matrices(a, "matrix_rank", hermitian)
    s = svdvals(a)._array
    if tol is None:
        least = s[..., :1] * _tolerance(_rounding(a) if rtol is None else rtol, "matrix_rank")
    else:
        least = _tolerance(tol, "matrix_rank")
    return wrap(library().asarray((s > least).sum(-1)))
