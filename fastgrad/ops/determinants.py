"""Determinants of stacks of matrices, and their derivatives where those are singular."""

import math

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library, on_device
from fastgrad.backend.device.lapack import lapack
from fastgrad.ops.base import OUT, bind
from fastgrad.ops.linalg import OfMatrices, eye_like
from fastgrad.ops.products import transposed as _t
from fastgrad.ops.scans import product_of_others


class LogDeterminant(OfMatrices):
    """The logarithm of the determinant's absolute value."""

    name = "linalg.slogdet"
    rank = 0

    def forward(self, a: Array) -> Array:
        return lapack("slogdet", a)[1]

    def saves(self, index: int) -> tuple[int, ...]:
        return (0, OUT)

    def vjp(self, index: int, grad: Array, shape: Shape, a: Array, out: Array) -> Array:
        grad, singular = grad[..., None, None], out[..., None, None] == -math.inf
        if singular.any():
            grad, a = np.where(singular, math.nan, grad), np.where(singular, eye_like(a), a)
        return grad * _t(lapack("inv", a))


class Determinant(OfMatrices):
    name = "linalg.det"
    rank = 0

    def forward(self, a: Array) -> Array:
        return lapack("det", a)

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def vjp(self, index: int, grad: Array, shape: Shape, a: Array) -> Array:
        return grad[..., None, None] * bind(a, Cofactors())


class Cofactors(OfMatrices):
    """The determinant's gradient. It is a polynomial, and so is smooth at singular matrices too."""

    name = "The gradient of linalg.det"

    def forward(self, a: Array) -> Array:
        if on_device(a):  # There, the determinant and the inverse do not share an LU.
            return _cofactors_by_svd(a)
        # However small the determinant, its error cancels that of the inverse from the same LU.
        determinant = library().asarray(lapack("det", a))[..., None, None]
        tiny = np.abs(determinant) < np.finfo(a.dtype).tiny  # Zero, or short of digits.
        with np.errstate(all="ignore"):
            regular = np.where(tiny, eye_like(a), a) if tiny.any() else a
            quick = determinant * _t(lapack("inv", regular))
        # Either factor can overflow where their product would not.
        spoilt = tiny | ~np.isfinite(quick).all((-2, -1), keepdims=True)
        return np.where(spoilt, _cofactors_by_svd(a), quick) if spoilt.any() else quick

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def vjp(self, index: int, grad: Array, shape: Shape, a: Array) -> Array:
        # In terms of the inverse, two terms would cancel as `a` nears a singular matrix.
        sign, u, s, vh = _signed_svd(a)
        eye, rotated = eye_like(a), _t(u) @ grad @ _t(vh)
        pairs = product_of_others(np.where(eye == 1, 1, s[..., None, :])) * (1 - eye)
        inner = eye * (pairs @ rotated.diagonal(0, -2, -1)[..., None]) - pairs * _t(rotated)
        return sign * u @ inner @ vh


def _cofactors_by_svd(a: Array) -> Array:
    sign, u, s, vh = _signed_svd(a)
    return sign * (u * product_of_others(s)[..., None, :]) @ vh


def _signed_svd(a: Array) -> tuple[Array, Array, Array, Array]:
    """Return `det(u @ vh)`, which is NaN for a matrix that is not finite, and then the SVD."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = lapack("svd", np.where(finite, a, 0))
    sign = library().asarray(np.sign(lapack("det", u @ vh)))[..., None, None]
    return np.where(finite, sign, math.nan), u, s, vh
