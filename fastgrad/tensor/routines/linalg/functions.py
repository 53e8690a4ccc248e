"""Functions of square matrices: powers and the exponential."""

import math
import operator
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.ops import linalg as ops
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import plain_tensor
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.routines.linalg.arguments import require_square, square, wide
from fastgrad.tensor.routines.linalg.systems import inv, solve
from fastgrad.tensor.shapes import astype

_PADE = [math.comb(7, k) / math.perm(14, k) for k in range(8)]
"""The numerator of the [7/7] Padé approximant of `exp`, from the constant term up."""
_REACH = 0.75  # The norm up to which that and its derivatives are exact in float64.


def matrix_power(a: Any, n: int) -> Tensor:
    """Return the product of `n` copies of each matrix, or if `n` is negative, of its inverse."""
    base = require_square(plain_tensor(unlabelled(a), "linalg.matrix_power"), "matrix_power")
    if not hasattr(n, "__index__"):
        raise TypeError(f"The exponent of matrix_power must be an integer, got {n!r}.")
    if (n := operator.index(n)) == 0:
        # Choosing none of `base` keeps the result tracked, with a gradient of zero.
        return where(False, base, wrap(ops.eye_like(base._array)))
    result = base = inv(base) if n < 0 else base
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result.copy() if n == 1 else result


def expm(A: Any) -> Tensor:
    """Return the exponential of each matrix, by scaling and squaring.

    It needs no eigenvectors, so it and its derivatives are as accurate at repeated eigenvalues.
    """
    a = square(A, "expm")
    if not a.size:
        return a.copy()
    dtype, squarings = a.dtype, _halvings(a._array)
    a, eye = wide(a) * 0.5**squarings, library().eye(a.shape[-1])
    second = a @ a
    fourth = second @ second
    sixth = fourth @ second
    even, odd = (
        sixth * _PADE[k + 6] + fourth * _PADE[k + 4] + second * _PADE[k + 2] + wrap(eye * _PADE[k])
        for k in (0, 1)
    )
    odd = a @ odd
    # The power is `rest + ones`. A diagonal entry near 1 is held apart from its 1, or else each
    # squaring would double its error, and a fast rate in the matrix would swamp the slow ones.
    rest, ones = solve(even - odd, odd + odd), library().ones(a.shape[:-1])[..., None]
    for _ in range(squarings):
        diagonal = rest._array.diagonal(0, -2, -1)[..., None] + ones
        near = (diagonal > 0.5).astype(np.float64)
        rest, ones = rest + wrap(eye * (ones - near)), near
        rest = rest @ rest + rest * wrap(ones + ones.swapaxes(-1, -2))
    return astype(rest + wrap(eye * ones), dtype, copy=False)


def _halvings(a: Array) -> int:
    """Return how often the matrices must be halved to bring their norms within `_REACH`."""
    n = a.shape[-1]
    mean = (np.abs(np.where(np.isfinite(a), a, 0)).astype(np.float64) / n).sum(-2).max()
    return int(np.ceil(np.log2(np.maximum(mean, _REACH / n) / 2) + math.log2(2 * n / _REACH)))
