"""What the functions of linear algebra do to their arguments."""

from typing import Any

import numpy as np

from fastgrad.backend.device.gate import unlabelled
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import plain_tensor
from fastgrad.tensor.routines.arguments import floating
from fastgrad.tensor.routines.triangles import tril
from fastgrad.tensor.shapes import astype


def floats(value: Any, function: str) -> Tensor:
    """Return a plain tensor in float32 or float64."""
    x = floating(plain_tensor(value, f"linalg.{function}"))
    if x.dtype == np.float16:
        raise TypeError(f"linalg.{function} has no float16; convert with astype(numpy.float32).")
    return x


def matrices(value: Any, function: str, hermitian: bool = False) -> Tensor:
    """Return `floats` with two axes or more. If `hermitian`, the lower triangle is mirrored."""
    if hermitian:
        a = square(value, function)
        return tril(a) + tril(a, -1).mT
    a = floats(unlabelled(value), function)
    if a.ndim < 2:
        raise np.linalg.LinAlgError(
            f"linalg.{function} needs matrices in the last two axes, but got shape {a.shape}."
        )
    return a


def square(value: Any, function: str) -> Tensor:
    """Return `floats` whose last two axes have one length."""
    return require_square(floats(unlabelled(value), function), function)


def require_square(a: Tensor, function: str) -> Tensor:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(
            f"linalg.{function} needs square matrices in the last two axes, but got {a.shape}."
        )
    return a


def wide(x: Tensor) -> Tensor:
    """Return `x` in float64, in which NumPy factorises float32 too."""
    return astype(x, np.float64, copy=False)
