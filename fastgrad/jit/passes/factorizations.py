"""Linear algebra on one small matrix, as formulas of its entries. Like LAPACK's, they use float64.

Each ends with a boolean, which is False near a singular matrix. Whether LAPACK would raise there
depends on its rounding, so then the function runs as it is.
"""

import functools
import operator
from typing import Any

import numpy as np

from fastgrad.kernels.expression import Expr, Function, as_expr, larger, variable

MOST = 6
"""The largest order. Choosing pivots takes as many steps as the arithmetic does."""

_LEAST_PIVOT = 1e-13  # Beside the largest entry of its column.

Matrix = list[list[Any]]


@functools.cache
def factorization(name: str, n: int, columns: int, dtype: np.dtype[Any]) -> Function:
    """Return NumPy's function of that name, on entries in C order. `columns` are `solve`'s."""
    inputs = [variable(dtype) for _ in range(n * (n + columns))]
    wide = iter([x.astype(np.float64) for x in inputs])
    a, b = ([[next(wide) for _ in range(width)] for _ in range(n)] for width in (n, columns))
    if name == "inv":
        b = [[as_expr(i == j, np.float64) for j in range(n)] for i in range(n)]
    if name == "cholesky":
        results, sound = _cholesky(a)
    else:
        rows, sign, sound = _eliminated(a, b)
        pivots = [rows[i][i] for i in range(n)]
        if name == "det":
            results = [[_product([sign, *pivots])]]
            sound.append(np.isfinite(results[0][0]) & (results[0][0] != 0))
        elif name == "slogdet":
            logs = functools.reduce(operator.add, [np.log(abs(pivot)) for pivot in pivots])
            results = [[_product([sign, *map(np.sign, pivots)]), logs]]
        else:
            results = _substituted(rows)
    outputs = [x.astype(dtype) for row in results for x in row]
    return Function(inputs, (*outputs, functools.reduce(operator.and_, sound)))


def _product(factors: list[Expr]) -> Expr:
    return functools.reduce(operator.mul, factors)


def _eliminated(a: Matrix, b: Matrix) -> tuple[Matrix, Expr, list[Expr]]:
    """Gaussian elimination with partial pivoting. Return the rows, and their order's sign."""
    n, rows = len(a), [left + right for left, right in zip(a, b, strict=True)]
    sign: Any = as_expr(1, np.float64)
    sound = []
    for k in range(n):
        for i in range(k + 1, n):
            swaps = abs(rows[i][k]) > abs(rows[k][k])
            pairs = list(zip(rows[k], rows[i], strict=True))
            rows[k] = [np.where(swaps, theirs, ours) for ours, theirs in pairs]
            rows[i] = [np.where(swaps, ours, theirs) for ours, theirs in pairs]
            sign = np.where(swaps, -sign, sign)
        scale = functools.reduce(larger, [abs(row[k]) for row in a])
        sound.append(abs(rows[k][k]) > _LEAST_PIVOT * scale)
        for i in range(k + 1, n):
            factor = -rows[i][k] / rows[k][k]
            rows[i] = [x + factor * y for x, y in zip(rows[i], rows[k], strict=True)]
    return rows, sign, sound


def _substituted(rows: Matrix) -> Matrix:
    n = len(rows)
    solution = [row[n:] for row in rows]
    for k in reversed(range(n)):
        solution[k] = [x / rows[k][k] for x in solution[k]]
        for i in range(k):
            solution[i] = [
                x + -rows[i][k] * y for x, y in zip(solution[i], solution[k], strict=True)
            ]
    return solution


def _cholesky(a: Matrix) -> tuple[Matrix, list[Expr]]:
    n, sound = len(a), []
    lower: Matrix = [[as_expr(0, np.float64)] * n for _ in range(n)]
    for j in range(n):
        for i in range(j, n):
            rest = functools.reduce(
                operator.sub, map(operator.mul, lower[i][:j], lower[j]), a[i][j]
            )
            lower[i][j] = np.sqrt(rest) if i == j else rest / lower[j][j]
            if i == j:
                sound.append(rest > _LEAST_PIVOT * abs(a[j][j]))
    return lower, sound
