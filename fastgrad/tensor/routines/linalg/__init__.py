"""The functions of `fastgrad.linalg`."""

from fastgrad.tensor.routines.contractions import vecdot
from fastgrad.tensor.routines.linalg.factorizations import (
    cho_factor,
    cholesky,
    eigh,
    eigvalsh,
    qr,
    svd,
    svdvals,
)
from fastgrad.tensor.routines.linalg.functions import expm, matrix_power
from fastgrad.tensor.routines.linalg.least_squares import lstsq, matrix_rank, pinv
from fastgrad.tensor.routines.linalg.norms import cond, matrix_norm, norm, vector_norm
from fastgrad.tensor.routines.linalg.products import (
    cross,
    diagonal,
    matmul,
    multi_dot,
    outer,
    tensordot,
    trace,
)
from fastgrad.tensor.routines.linalg.systems import (
    cho_solve,
    det,
    inv,
    slogdet,
    solve,
    solve_triangular,
    tensorinv,
    tensorsolve,
)
from fastgrad.tensor.shapes import matrix_transpose

__all__ = [
    "cho_factor",
    "cho_solve",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
