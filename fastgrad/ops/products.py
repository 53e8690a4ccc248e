"""Matrix products and contractions."""

import math

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.memory import Shape, may_overlap
from fastgrad.ops.base import Op, broadcast_axis, no_sample_rule


def _rows(x: Array) -> Array:
    """Merge all axes but the last, so that BLAS sees one product."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _by_sample(x: Array, axis: int) -> Array:
    """Arrange `x` as (samples, positions within a sample, its last axis)."""
    x = np.moveaxis(x, axis, 0) if axis else x
    return x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])


def _transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)


class Matmul(Op):
    """`a @ b` for operands of these shapes."""

    name = "matmul"
    factored = (0, 1)

    def __init__(self, a: Shape, b: Shape) -> None:
        if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
            raise ValueError(
                f"matmul cannot multiply shapes {a} and {b}: the last axis of the first must "
                "match the second-last (or only) axis of the second."
            )
        self.shapes = a, b

    def forward(self, a: Array, b: Array) -> Array:
        if a.ndim > 2 and b.ndim == 2:
            return np.matmul(_rows(a), b).reshape(*a.shape[:-1], b.shape[1])
        return np.matmul(a, b)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def _as_matrices(self, index: int, grad: Array, other: Array) -> tuple[Array, Array]:
        """Give back the axes that vector operands lack."""
        a, b = self.shapes
        grad = grad[..., None] if len(b) == 1 else grad
        grad = grad[..., None, :] if len(a) == 1 else grad
        if other.ndim == 1:
            other = other[None] if index else other[:, None]
        return grad, other

    def gradient(self, index: int, grad: Array, shape: Shape, other: Array) -> Array:
        grad, other = self._as_matrices(index, grad, other)
        if len(shape) > 2:
            return _transposed(other) @ grad if index else grad @ _transposed(other)
        left, right = (other, grad) if index else (_transposed(grad), _transposed(other))
        return (_rows(left).T @ _rows(right)).reshape(shape)

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        a, b = self.shapes
        stack = out_shape[: max(len(a), len(b), 2) - 2]
        if axis < len(stack):
            own = broadcast_axis(axis, shape[:-2], stack)
        elif axis == len(stack) and len(a) > 1:
            own = None if index else len(a) - 2
        else:
            own = len(b) - 1 if index else None
        if own is None and len(shape) > 2:
            raise no_sample_rule("matmul with a shared stack of matrices")
        return own

    def factors(
        self, index: int, axis: int, grad: Array, shape: Shape, other: Array
    ) -> tuple[Array, Array]:
        grad, other = self._as_matrices(index, grad, other)
        if index:
            return _by_sample(other, axis), _by_sample(grad, axis)
        axis = min(axis, grad.ndim - 2)  # Columns are about to become rows.
        return _by_sample(_transposed(grad), axis), _by_sample(_transposed(other), axis)


class Linear(Op):
    """`x @ weight.T + bias`, with `weight` of shape (out, in)."""

    name = "linear"
    factored = (1,)

    def forward(self, x: Array, weight: Array, bias: Array = None) -> Array:
        out = np.matmul(_rows(x), weight.T).reshape(*x.shape[:-1], len(weight))
        if bias is None:
            return out
        return np.add(out, bias, out=out) if bias.dtype == out.dtype else out + bias

    def saves(self, index: int) -> tuple[int, ...]:
        return ((1,), (0,), ())[index]

    def gradient(self, index: int, grad: Array, shape: Shape, other: Array = None) -> Array:
        if index == 0:
            return (_rows(grad) @ other).reshape(shape)
        return _rows(grad).T @ _rows(other) if index == 1 else grad

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        if axis == len(out_shape) - 1:
            raise no_sample_rule("linear when its output features are the samples")
        return None if index else axis

    def factors(
        self, index: int, axis: int, grad: Array, shape: Shape, x: Array
    ) -> tuple[Array, Array]:
        return _by_sample(grad, axis), _by_sample(x, axis)


class Einsum(Op):
    """A contraction in which no term has an ellipsis or a repeated label."""

    name = "einsum"

    def __init__(self, terms: list[str], result: str) -> None:
        self.terms, self.result = terms, result

    def forward(self, *operands: Array) -> Array:
        out = _contract(self.terms, self.result, operands)
        aliased = out.ndim and any(may_overlap(out, operand) for operand in operands)
        return out.copy() if aliased else out

    def saves(self, index: int) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.terms)) if i != index)

    def gradient(self, index: int, grad: Array, shape: Shape, *others: Array) -> Array:
        own = self.terms[index]
        terms = [self.result, *(self.terms[i] for i in self.saves(index))]
        known = "".join(label for label in own if label in "".join(terms))
        partial = _contract(terms, known, (grad, *others))
        # The gradient is constant along a label that only this operand has.
        partial = partial[(*(slice(None) if label in known else None for label in own), ...)]
        full = tuple(m if n == 1 else n for m, n in zip(shape, partial.shape, strict=True))
        return partial if partial.shape == full else np.broadcast_to(partial, full)


def _contract(terms: list[str], result: str, operands: tuple[Array, ...]) -> Array:
    lengths = {
        label: n
        for term, operand in zip(terms, operands, strict=True)
        for label, n in zip(term, operand.shape, strict=True)
        if n != 1
    }
    # Planning a path through BLAS takes about as long as this many multiplications.
    plan = len(terms) > 1 and math.prod(lengths.values()) > 1 << 16
    if plan:  # A path may sum an operand alone, which must not happen in a narrower dtype.
        dtype = np.result_type(*(operand.dtype for operand in operands))
        operands = tuple(operand.astype(dtype, copy=False) for operand in operands)
    return np.einsum(f"{','.join(terms)}->{result}", *operands, optimize=plan)
