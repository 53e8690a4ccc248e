"""Polynomials, as vectors of coefficients with the highest power's first."""

import operator
import warnings
from typing import Any

import numpy as np

from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import require_same_rows
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import own_tensor, plain_tensor
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.routines.arguments import floating, strided
from fastgrad.tensor.routines.calculus import convolve
from fastgrad.tensor.routines.joining import atleast_1d
from fastgrad.tensor.routines.linalg import inv, lstsq
from fastgrad.tensor.shapes import astype, concatenate

__all__ = ["polyadd", "polyder", "polyfit", "polyint", "polymul", "polysub", "polyval", "vander"]


def polyval(p: Any, x: Any) -> Tensor:
    """Return the polynomial with the coefficients `p`, the highest power's first, at `x`."""
    if isinstance(x, np.poly1d):
        raise TypeError("polyval cannot compose polynomials; pass the points as an array.")
    coefficients, x = plain_tensor(p, "polyval, for its coefficients,"), strided(x, "polyval")
    result = own_tensor(library().zeros(x.shape, x.dtype))
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


def _coefficients(value: Any, function: str) -> Tensor:
    if isinstance(value, np.poly1d):
        raise TypeError(f"{function} gives coefficients, and takes no poly1d; pass its coeffs.")
    p: Tensor = atleast_1d(plain_tensor(value, function))
    if p.ndim != 1:
        raise ValueError(f"{function} needs a vector of coefficients, but got shape {p.shape}.")
    return p


def _aligned(function: str, *values: Any) -> list[Tensor]:
    """Return the polynomials with leading zeros, up to one length."""
    vectors = [_coefficients(value, function) for value in values]
    length = max(map(len, vectors))
    return [concatenate([library().zeros(length - len(p), p.dtype), p]) for p in vectors]


def polyadd(a1: Any, a2: Any) -> Tensor:
    """Return the sum of two polynomials."""
    p, q = _aligned("polyadd", a1, a2)
    return p + q


def polysub(a1: Any, a2: Any) -> Tensor:
    """Return the difference of two polynomials."""
    p, q = _aligned("polysub", a1, a2)
    return p - q


def polymul(a1: Any, a2: Any) -> Tensor:
    """Return the product of two polynomials.

    Leading zeros are dropped first, as in NumPy, unless they are tracked: they have a gradient.
    """
    p, q = (_trimmed(_coefficients(a, "polymul")) for a in (a1, a2))
    return convolve(p, q)


def _trimmed(p: Tensor) -> Tensor:
    if p.requires_grad:
        return p
    present = np.flatnonzero(p._array)
    return p[int(present[0]) if present.size else -1 :]


def polyder(p: Any, m: int = 1) -> Tensor:
    """Return the `m`-th derivative of a polynomial."""
    if m < 0:
        raise ValueError(f"The order of polyder cannot be negative, got {m}; use polyint.")
    result = _coefficients(p, "polyder")
    for _ in range(m):
        result = result[:-1] * wrap(library().arange(len(result) - 1, 0, -1))
    return result


def polyint(p: Any, m: int = 1, k: Any = None) -> Tensor:
    """Return the `m`-th antiderivative, with the constant `k`, or one for each integration."""
    if m < 0:
        raise ValueError(f"The order of polyint cannot be negative, got {m}; use polyder.")
    result, constants = _coefficients(p, "polyint"), _coefficients(0 if k is None else k, "polyint")
    if len(constants) != 1 and len(constants) < m:
        raise ValueError(f"k must be one constant or {m}, but has {len(constants)}.")
    for i in range(m):
        powers = wrap(library().arange(len(result), 0, -1))
        result = concatenate([result / powers, constants[i % len(constants), None]])
    return result


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    """Return a row for each entry of `x`, with its powers from `N - 1` down to 0, or up from 0."""
    x = plain_tensor(x, "vander")
    if x.ndim != 1:
        raise ValueError(f"vander needs a vector, but got shape {x.shape}.")
    if (count := len(x) if N is None else operator.index(N)) < 0:
        raise ValueError(f"N cannot be negative, got {count}.")
    column = astype(x, np.promote_types(x.dtype, int), copy=False)[:, None]
    powers = where(library().arange(count) > 0, column, 1).cumprod(1)
    return powers if increasing else powers[:, ::-1].copy()


def polyfit(
    x: Any,
    y: Any,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: Any = None,
    cov: bool | str = False,
) -> Any:
    """Return the polynomial of degree `deg` that is closest to `y`, or to each column, at `x`.

    The weights `w` multiply the residuals. `full` adds the other results of `lstsq`, and `rcond`.
    `cov` adds the coefficients' covariance, scaled by the residuals unless it is "unscaled".
    """
    require_same_rows(x, y, w)
    x, y = (floating(plain_tensor(value, "polyfit")) for value in (x, y))
    w = None if w is None else plain_tensor(w, "polyfit")
    if deg < 0:
        raise ValueError(f"The degree cannot be negative, got {deg}.")
    if x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape:
        raise TypeError(
            "polyfit needs a vector x that is not empty, and a vector or matrix y with a row for "
            f"each entry, but got shapes {x.shape} and {y.shape}."
        )
    if w is not None and w.shape != x.shape:
        raise TypeError(f"w must have the shape of x, {x.shape}, but has shape {w.shape}.")
    rcond = len(x) * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    order, columns = int(deg) + 1, (slice(None), *[None] * (y.ndim - 1))
    design, y = vander(x, order), astype(y, np.float64, copy=False)
    if w is not None:
        design, y = design * w[:, None], y * w[columns]
    lengths = design.norm(0)  # Columns of one length make the rank meaningful.
    design = design / lengths
    scaled, squares, rank, singular_values = lstsq(design, y, rcond)
    coefficients = scaled / lengths[columns]
    if full:
        return coefficients, squares, rank, singular_values, rcond
    if rank != order:
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    if not cov:
        return coefficients
    covariance = (inv(design.T @ design) / lengths / lengths[:, None])[:, *columns]
    if cov == "unscaled":
        return coefficients, covariance
    if not squares.size:
        raise ValueError(
            f"To scale the covariance, {order} coefficients need more points than that, at no "
            'fewer distinct x. Lower the degree, or pass cov="unscaled".'
        )
    return coefficients, covariance * (squares / (len(x) - order))
