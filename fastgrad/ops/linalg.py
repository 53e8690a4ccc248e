"""Solving and factorising stacks of matrices, in float32 or float64."""

import functools
import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.lapack import BLOCK, invert_upper, lapack, solve
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import any_along, broadcast_mask, mask_and
from fastgrad.ops.base import OUT, Op, bare, bind, is_array
from fastgrad.ops.products import transposed as _t


def eye_like(like: Array) -> Array:
    """Return the identity that goes with a stack of square matrices."""
    return library().eye(like.shape[-1], dtype=like.dtype)


def used_columns(kept: Array) -> Array:
    """Return a row for each matrix, which says whether a column has a `kept` entry."""
    return library().asarray(any_along(kept, (kept.ndim - 2,)))


def resolution(dtype: np.dtype[Any], shape: Shape) -> float:
    """Return the relative noise in a float64 factorisation of matrices that came in `dtype`."""
    return 32 * float(np.finfo(dtype).eps) + 4 * max(shape[-2:]) * math.ulp(1)


def shared_by_ties(row: Any, values: Array, tolerance: float) -> Any:
    """Average a row over each run of equal `values`, which are sorted. It is its own adjoint."""
    before = np.concatenate([values[..., :1], values[..., :-1]], -1)
    runs = (np.abs(values - before) > np.abs(values) * tolerance).cumsum(-1)
    tied = runs == _t(runs)
    sizes = tied.sum(-2, keepdims=True).astype(values.dtype)
    return np.where(tied, _t(row), 0).sum(-2, keepdims=True) / sizes


def _lower(n: int) -> Array:
    return _triangle(n, np.dtype(bool))


def _triangle(n: int, dtype: np.dtype[Any]) -> Array:
    """Return ones in the lower triangle. Floats have a half on the diagonal. Never write to it."""
    return (_kept_triangle if n <= BLOCK and library() is np else _new_triangle)(n, dtype)


def _new_triangle(n: int, dtype: np.dtype[Any]) -> Array:
    ones = library().tri(n, dtype=dtype)
    return ones - library().eye(n, dtype=dtype) / 2 if dtype.kind == "f" else ones


_kept_triangle = functools.lru_cache(maxsize=16)(_new_triangle)


def _onto_lower_triangle(x: Array) -> Array:
    """Turn a symmetric matrix's gradient into that of the lower triangle it was read from."""
    return np.where(_lower(x.shape[-1]), x + _t(x), 0) * _triangle(x.shape[-1], x.dtype)


class OfMatrices(Op):
    """An operation on each matrix of a stack. Every output reads all of its own matrix.

    One that `drops` reads only the lower triangle.
    """

    rank = 2
    """How many axes the result has for one matrix."""

    def own_axes(self, result: Array) -> tuple[int, ...]:
        return tuple(range(result.ndim - self.rank, result.ndim))

    def by_matrix(self, result: Array) -> Array:
        """Reshape what has one entry for each matrix, so that it broadcasts against them."""
        return result.reshape(*result.shape[: result.ndim - self.rank], 1, 1)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is not None:
            kept = self.by_matrix(any_along(kept, self.own_axes(kept)))
            kept = broadcast_mask(kept, kept.shape[:-2] + shape[-2:])
        return mask_and(kept, broadcast_mask(_lower(shape[-1]), shape)) if self.drops else kept


class Selective(OfMatrices):
    """An operation whose gradient must know which outputs were kept, to leave out the others."""

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        """Return the gradient, in NumPy calls that take tensors too."""
        raise NotImplementedError

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self.selective_vjp(index, grad, None, *saved)

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        read = self.reads(index, kept, shape)
        assert read is not None
        return select(read, self.selective_vjp(index, grad, kept, *saved)), read


class Inverse(OfMatrices):
    name = "linalg.inv"

    def forward(self, a: Array) -> Array:
        return lapack("inv", a)

    def saves(self, index: int) -> tuple[int, ...]:
        return (OUT,)

    def vjp(self, index: int, grad: Array, shape: Shape, out: Array) -> Array:
        return -(_t(out) @ grad @ _t(out))


class Solve(Selective):
    """Solves `a @ x = b`, where `b` is one `vector` or has columns."""

    name = "linalg.solve"

    def __init__(self, vector: bool) -> None:
        self.rank = 1 if vector else 2
        self._shared: tuple[Any, Any] = None, None

    def _columns(self, x: Array) -> Array:
        return x[..., None] if self.rank == 1 else x

    def forward(self, a: Array, b: Array) -> Array:
        x = solve(a, self._columns(b))
        return x.reshape(x.shape[:-1]) if self.rank == 1 else x

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,) if index else (0, OUT)

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        # Both gradients start from one solution, which the first leaves behind for the second.
        (earlier, back), self._shared = self._shared, (None, None)
        traced = not is_array(grad)
        if not index or earlier is not grad:
            back = (np.linalg.solve if traced else solve)(_t(saved[0]), self._columns(grad))
        if index:
            return back[..., 0] if self.rank == 1 else back
        if not traced:  # A tensor would hold this very operation, in a cycle.
            self._shared = grad, back
        if self.rank == 1:
            return -back * saved[1][..., None, :]
        columns = self.reads(1, kept, ())
        x = saved[1] if columns is None else np.where(columns, saved[1], 0)
        return -back @ _t(x)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or not index:
            return super().reads(index, kept, shape)
        return broadcast_mask(any_along(kept, (kept.ndim - self.rank,)), kept.shape)


class Cholesky(OfMatrices):
    name = "linalg.cholesky"
    drops = True

    def forward(self, a: Array) -> Array:
        return lapack("cholesky", a)

    def saves(self, index: int) -> tuple[int, ...]:
        return (OUT,)

    def unblocked_vjp(self, grad: Any, factor: Any) -> Any:
        """Return the gradient, in NumPy calls that take tensors too."""
        return self._of_block(grad, factor, invert_upper(_t(factor)))

    @staticmethod
    def _of_block(grad: Array, factor: Array, inverse_transposed: Array) -> Array:
        lower = _lower(factor.shape[-1])
        inner = _t(factor) @ np.where(lower, grad, 0) * _triangle(len(lower), grad.dtype)
        return _onto_lower_triangle(inverse_transposed @ inner @ _t(inverse_transposed))

    def vjp(self, index: int, grad: Array, shape: Shape, factor: Array) -> Array:
        """Undo a blocked factorisation from its last step, in a sixth of the plain arithmetic."""
        if shape[-1] <= BLOCK:
            return self.unblocked_vjp(grad, factor)
        grad = select(_lower(shape[-1]), grad)
        for start in reversed(range(0, shape[-1], BLOCK)):
            done, own, later = slice(start), slice(start, start + BLOCK), slice(start + BLOCK, None)
            corner, row = factor[..., own, own], factor[..., own, done]
            inverse_transposed = invert_upper(_t(corner))
            below = grad[..., later, own] = grad[..., later, own] @ _t(inverse_transposed)
            rest = grad[..., own, own] - _t(below) @ factor[..., later, own]
            rest = grad[..., own, own] = self._of_block(rest, corner, inverse_transposed)
            grad[..., later, done] -= below @ row
            grad[..., own, done] -= _t(below) @ factor[..., later, done] + (rest + _t(rest)) @ row
        return grad

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        part, read = self.vjp(index, grad, shape, *saved), self.reads(index, kept, shape)
        return part if kept is None or read is None else select(read, part), read


class Eigh(Selective):
    """Gives a row of eigenvalues, and below it the matrix of eigenvectors.

    Equal values share their gradients, as in `max`, so that the solver's basis does not matter.
    """

    name = "linalg.eigh"
    drops = True

    def forward(self, a: Array) -> Array:
        values, vectors = lapack("eigh", a)
        return np.concatenate([values[..., None, :], vectors], -2)

    def saves(self, index: int) -> tuple[int, ...]:
        return (OUT,)

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        values, vectors, n = saved[0][..., :1, :], saved[0][..., 1:, :], grad.shape[-1]
        kept, ties = broadcast_mask(kept, grad.shape), (bare(values), resolution(grad.dtype, (n,)))
        used, weights = used_columns(kept[..., 1:, :]), shared_by_ties(grad[..., :1, :], *ties)
        if not used.any():  # Then a second derivative needs only the kept values' own vectors.
            vectors = np.where(shared_by_ties(used_columns(kept), *ties) > 0, vectors, 0)
            return _onto_lower_triangle(vectors * weights @ _t(vectors))
        # Eigenvectors of equal eigenvalues have no derivative, so give NaN. Zero, or a quotient
        # of rounding errors, would be silently wrong even where the loss itself is smooth.
        gaps, mixed = values - _t(values), used & (eye_like(grad) == 0)
        noise = np.abs(values).max(-1, keepdims=True) * (4 * n * np.finfo(grad.dtype).eps)
        gaps = np.where(np.abs(gaps) > noise, gaps, math.nan)
        turns = vectors @ np.where(mixed, _t(vectors) @ grad[..., 1:, :] / gaps, 0)
        return _onto_lower_triangle((vectors * weights + turns) @ _t(vectors))


class Qr(Selective):
    """Gives `q` above `r`, for float64 matrices that are not wide, and were given in `dtype`."""

    name = "linalg.qr"

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype

    def forward(self, a: Array) -> Array:
        return np.concatenate(tuple(lapack("qr", a)), -2)

    def saves(self, index: int) -> tuple[int, ...]:
        return (OUT,)

    def selective_vjp(self, index: int, grad: Any, kept: Array | None, *saved: Any) -> Any:
        n = grad.shape[-1]
        m = grad.shape[-2] - n
        q, r, grad_q, grad_r = (x[..., i, :] for x in (*saved, grad) for i in np.s_[:m, m:])
        # A column of the factors depends on no later column of the matrix.
        needed = used_columns(_t(used_columns(broadcast_mask(kept, grad.shape))) & _lower(n))
        sizes = np.abs(bare(r))
        lost = sizes.diagonal(0, -2, -1)[..., None] <= _t(sizes) * resolution(self.dtype, q.shape)
        checks.require(~(_t(needed) & lost).any(), _dependent_columns)
        inner = r @ _t(grad_r) - _t(grad_q) @ q
        right = grad_q + q @ np.where(_lower(n), inner, _t(inner))
        return _t(bind(np.where(needed, r, eye_like(sizes)), Solve(vector=False), _t(right)))


def _dependent_columns() -> None:
    raise np.linalg.LinAlgError(
        "linalg.qr has no derivative from the first column that depends on those before it. Slice "
        "those columns off, or use lstsq or pinv, which take matrices of any rank."
    )
