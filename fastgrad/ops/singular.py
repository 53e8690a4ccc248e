"""The singular value decomposition, and what is read off it.

A matrix is decomposed once, and each operation holds the factors. Values, vectors and least squares
are separate operations because each is smooth in places where the others are not. Every gradient is
in NumPy calls and in operations of this module, so it runs on tensors too.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.lapack import lapack
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.ops.base import bind, is_array
from fastgrad.ops.linalg import Selective, resolution, shared_by_ties, used_columns
from fastgrad.ops.products import transposed as _t


class Svd(NamedTuple):
    """The thin factors of float64 matrices, `u * s @ v.mT`, where `s` is a falling row."""

    u: Array
    s: Array
    v: Array
    resolution: float
    """Singular values closer than this fraction of the largest are equal but for rounding."""

    def transposed(self) -> Self:
        return self._replace(u=self.v, v=self.u)

    def zeros(self) -> Array:
        """Return which singular values are zero."""
        return self.s <= self.s[..., :1] * self.resolution

    def repeats(self) -> Array:
        """Return, for each pair of singular values, whether they are equal."""
        return np.abs(self.s - _t(self.s)) <= self.s[..., :1] * self.resolution

    def of(self, a: Any) -> tuple[Any, Any, Any]:
        """Return `u`, `s` and `v`. If the matrix `a` is a tensor, they have its history."""
        if is_array(a):
            return self.u, self.s, self.v
        both, s = bind(a, SingularVectors(self)), bind(a, SingularValues(self, signed=True))
        return both[..., : a.shape[-2], :], s[..., None, :], both[..., a.shape[-2] :, :]


def decompose(a: Array, dtype: np.dtype[Any], full: bool = False) -> tuple[Svd, Array]:
    """Factorise float64 matrices that were given in `dtype`.

    With `full`, the second result has the columns that make the taller of `u` and `v` square.
    """
    if not np.isfinite(a).all():  # LAPACK may never return from an infinity.
        raise np.linalg.LinAlgError("SVD did not converge: the matrix has a NaN or an infinity.")
    u, s, vh = lapack("svd", a, full_matrices=full)
    k, v = s.shape[-1], _t(vh)
    svd = Svd(u[..., :k], s[..., None, :], v[..., :k], resolution(dtype, a.shape))
    return svd, (u if a.shape[-2] > k else v)[..., k:]


def _pairs(used: Array) -> Array:
    """Return which pairs of different columns include a `used` one."""
    return (used | _t(used)) & ~library().eye(used.shape[-1], dtype=bool)


def _outside(basis: Any, x: Any) -> Any:
    """Return the part of each column of `x` that is orthogonal to `basis`."""
    return x - basis @ (_t(basis) @ x)


def _no_vectors() -> None:
    raise np.linalg.LinAlgError(
        "This derivative passes through the singular vectors of a singular value that is repeated "
        "or zero. Those are not unique, and have no derivative. Slice off the vectors that you do "
        "not need, or use svdvals, pinv, lstsq or matrix_norm, which do without them."
    )


def _no_curvature() -> None:
    raise np.linalg.LinAlgError(
        "A singular value that is repeated or zero has no second derivative. Slice off those that "
        'you do not need. For their sum use matrix_norm(a, ord="nuc"), which is smooth at full '
        "rank; for that of their squares, (a * a).sum(); for that of their logarithms, slogdet."
    )


class OfSvd(Selective):
    """An operation on the matrices that `svd` was computed from, which are its first input."""

    name = "linalg.svd"

    def __init__(self, svd: Svd) -> None:
        self.svd = svd

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)


class SingularVectors(OfSvd):
    """Gives `u` above `v`."""

    def forward(self, a: Array) -> Array:
        return np.concatenate([self.svd.u, self.svd.v], -2)

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        (m, n), kept = saved[0].shape[-2:], broadcast_mask(kept, grad.shape)
        pairs = _pairs(used_columns(kept))
        longer = used_columns(kept[..., :m, :] if m > n else kept[..., m:, :]) & (m != n)
        undefined = (pairs & self.svd.repeats()).any() | (longer & self.svd.zeros()).any()
        checks.require(~undefined, _no_vectors)

        u, s, v = self.svd.of(saved[0])
        grad_u, grad_v = grad[..., :m, :], grad[..., m:, :]
        in_u, in_v = _t(u) @ grad_u, _t(v) @ grad_v
        # The textbook divides by differences of squares, which would leave the range.
        together = (in_u + in_v) / np.where(pairs, 2 * (s - _t(s)), np.inf)
        opposed = (in_u - in_v) / np.where(pairs, 2 * (s + _t(s)), np.inf)
        inner = together + _t(together) + opposed - _t(opposed)
        if m == n:
            return u @ inner @ _t(v)
        s = np.where(longer, s, np.inf)  # The longer vectors also turn out of their own span.
        if m > n:
            return (u @ (inner - in_u / s) + grad_u / s) @ _t(v)
        return u @ _t(v @ (_t(inner) - in_v / s) + grad_v / s)


class SingularValues(OfSvd):
    """Equal values share their gradients, as in `max`, and a zero has none, as in `abs`.

    A `signed` zero has one: it goes with its vectors, whose product turns over as it passes zero.
    """

    rank = 1

    def __init__(self, svd: Svd, signed: bool = False) -> None:
        self.svd, self.signed = svd, signed

    def forward(self, a: Array) -> Array:
        return self.svd.s[..., 0, :].copy()

    def selective_vjp(
        self, index: int, grad: Any, kept: Array | None, *saved: Any, constant: Array | None = None
    ) -> Any:
        """`constant` has the values of `grad`, if that is known not to vary with the matrix."""
        used = used_columns(broadcast_mask(kept, grad.shape)[..., None, :])
        constant = None if constant is None else constant[..., None, :]
        return bind(saved[0], Reweighted(self.svd, self.signed, used, constant), grad[..., None, :])


class NuclearNorm(OfSvd):
    """The sum of the singular values, which is smooth where they are repeated."""

    name = "linalg.norm"
    rank = 0

    def forward(self, a: Array) -> Array:
        return self.svd.s.sum((-2, -1))

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        ones = np.ones_like(self.svd.s)
        kept = None if kept is None else self.by_matrix(kept)
        used = used_columns(broadcast_mask(kept, ones.shape))
        return grad[..., None, None] * bind(saved[0], Reweighted(self.svd, False, used, ones), ones)


class Reweighted(OfSvd):
    """`u * weights @ v.mT`, of the matrix and a row of weights: the gradient of singular values.

    Only the `used` weights can be other than 0. Equal weights that are `constant` make a repeated
    value smooth. Equal weights that vary do not: their difference quotient is unknown.
    """

    name = "The gradient of singular values"

    def __init__(self, svd: Svd, signed: bool, used: Array, constant: Array | None) -> None:
        self.svd, self.signed, self.used, self.constant = svd, signed, used, constant

    def _shared(self, row: Any) -> Any:
        row = shared_by_ties(row, self.svd.s, self.svd.resolution)
        return row if self.signed else row * np.sign(self.svd.s)

    def forward(self, a: Array, weights: Array) -> Array:
        return self.svd.u * self._shared(weights) @ _t(self.svd.v)

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,) if index else (0, 1)

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        u, s, v = self.svd.of(saved[0])
        if index:
            return self._shared((u * (grad @ v)).sum(-2, keepdims=True))
        used = self.used if self.constant is None else self.used & (self.constant != 0)
        unequal = pairs = _pairs(used)
        if self.constant is not None:
            unequal = pairs & (self.constant != _t(self.constant))
        (m, n), zeros = grad.shape[-2:], self.svd.zeros()
        # A lone signed zero of a square matrix is a value like any other.
        kinks = pairs & zeros & _t(zeros) if self.signed and m == n else used & zeros
        undefined = kinks | (unequal & self.svd.repeats())
        nonzero = self.svd.s[..., :1] > 0  # A matrix of zeros gets NaN, like any norm of zero.
        checks.require(~(undefined & nonzero).any(), _no_curvature)

        w, rotated = saved[1], _t(u) @ grad @ v
        inner = (rotated + _t(rotated)) * (w - _t(w)) / np.where(unequal, s - _t(s), 1)
        inner = inner + (rotated - _t(rotated)) * (w + _t(w)) / np.where(pairs, s + _t(s), 1)
        result, ratios = u @ (inner / 2) @ _t(v), w / np.where(used, s, 1)
        if m > n:
            result = result + _outside(u, grad @ v) * ratios @ _t(v)
        if m < n:
            result = result + u * ratios @ _t(_outside(v, _t(grad) @ u))
        return result * np.where(nonzero, 1, math.nan) if min(m, n) else result
