"""Least squares, and the null space. Their gradients need no singular vector to be unique.

Each is in NumPy calls and in operations of this module, so it runs on tensors too.
"""

from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.ops.base import OUT, bare, bind
from fastgrad.ops.linalg import Selective, used_columns
from fastgrad.ops.products import transposed as _t
from fastgrad.ops.singular import OfSvd, Svd, decompose


def _triple(x: Any, y: Any, z: Any) -> Any:
    """Return `x @ y.mT @ z` for matrices of one shape, by way of the smaller square."""
    return x @ (_t(y) @ z) if x.shape[-2] > x.shape[-1] else x @ _t(y) @ z


class LeastSquares(OfSvd):
    """`pinv(a) @ b`, where only the `counted` singular values are inverted."""

    name = "linalg.lstsq"

    def __init__(self, svd: Svd, counted: Array) -> None:
        self.svd, self.counted = svd, counted

    def transposed(self) -> "LeastSquares":
        return LeastSquares(self.svd.transposed(), self.counted)

    def pseudoinverse(self, a: Any) -> Any:
        """Return `pinv(a)`, by solving for the smaller of the two identities."""
        eye = library().eye(min(a.shape[-2:]))
        if a.shape[-2] > a.shape[-1]:
            return _t(bind(_t(a), self.transposed(), eye))
        return bind(a, self, eye)

    def forward(self, a: Array, b: Array) -> Array:
        return self.svd.v @ (_t(self.svd.u) @ b / _t(np.where(self.counted, self.svd.s, np.inf)))

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,) if index else (0, 1, OUT)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or not index:
            return super().reads(index, kept, shape)
        return broadcast_mask(used_columns(kept), kept.shape[:-2] + shape[-2:])

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        a, transposed = saved[0], self.transposed()
        back = bind(_t(a), transposed, grad)
        if index:
            return back
        b, x = (y if kept is None else np.where(used_columns(kept), y, 0) for y in saved[1:])
        (m, n), is_truncated = a.shape[-2:], not self.counted.all()
        # Golub and Pereyra's three terms, for a matrix that keeps its rank.
        result = -back @ _t(x)
        if n and (m > n or is_truncated):
            largest = self.svd.s[..., :1]
            unit = np.where(largest > 0, largest, 1)  # Two divisions by `a` could leave the range.
            result = result + (b - a @ x) / unit @ _t(bind(a, self, back * unit))
        if m < n or is_truncated:
            result = result + bind(_t(a), transposed, x) @ _t(grad - _t(a) @ back)
        if not is_truncated:
            return result
        inverse = _t(self.pseudoinverse(a))
        return bind(result, Truncation(self), inverse, a - _triple(a, inverse, a))


class Truncation(Selective):
    """Takes a gradient back through the dropping of small singular values.

    The vectors that stay turn towards those that go, the more so the closer their values are. With
    `p` the transposed pseudoinverse and `q` the dropped part of the matrix, the result for the
    inputs `(g, p, q)` is the `y` that equals `g + p @ y.mT @ q + q @ y.mT @ p`.
    """

    name = "The gradient of linalg.lstsq"

    def __init__(self, solver: LeastSquares) -> None:
        self.svd, self.counted = solver.svd, solver.counted

    def forward(self, g: Array, p: Array, q: Array) -> Array:
        u, s, v, _ = self.svd
        ratios = np.where(self.counted, 0, s) / _t(np.where(self.counted, s, np.inf))
        ratios, rotated = ratios + _t(ratios), _t(u) @ g @ v
        return g + u @ (ratios * (ratios * rotated + _t(rotated)) / (1 - ratios**2)) @ _t(v)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1, 2, OUT) if index else (1, 2)

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        back = bind(grad, self, *saved[:2])  # The equation is its own adjoint.
        if not index:
            return back
        other, y = saved[2 - index], saved[2]
        return _triple(back, other, y) + _triple(y, other, back)


class Complement(Selective):
    """The orthonormal `columns` that complete a basis for the range of each tall matrix."""

    name = "linalg.svd or linalg.qr"

    def __init__(self, columns: Array, dtype: np.dtype[Any]) -> None:
        self.columns, self.dtype = columns, dtype

    def forward(self, a: Array) -> Array:
        return self.columns.copy()

    def saves(self, index: int) -> tuple[int, ...]:
        return (0, OUT)

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        (a, columns), used = saved, used_columns(broadcast_mask(kept, grad.shape))
        if not (a.size and used.any()):
            return np.zeros_like(a)
        svd = decompose(bare(a), self.dtype)[0]
        if columns.shape[-1] > 1 or (used & svd.zeros()).any():
            raise np.linalg.LinAlgError(
                "The columns that complete a basis have a derivative only if there is just one, "
                'and the matrix has full rank. Pass full_matrices=False or mode="reduced". To '
                "project on the null space of a, use eye(n) - pinv(a) @ a."
            )
        return -columns @ _t(bind(a, LeastSquares(svd, ~svd.zeros()), grad))
