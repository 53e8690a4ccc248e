"""Linear algebra on matrices and stacks of them. `numpy.linalg`'s namesakes call these."""

from fastgrad.tensor.routines.linalg import (
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    norm,
    slogdet,
    solve,
    solve_triangular,
)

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
