"""Matrix products and contractions."""

import math
import string
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.launch.products import matmul
from fastgrad.backend.layout.masks import any_along, any_to
from fastgrad.backend.layout.memory import compact, may_overlap
from fastgrad.ops.multilinear import Product


def _materialized(grad: Array) -> Array:
    """Expand a broadcast, such as a sum's gradient, which NumPy would not hand to BLAS."""
    return grad.copy() if type(grad) is np.ndarray and 0 in grad.strides else grad


def _rows(x: Array) -> Array:
    """Merge all axes but the last, so that they make one product."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def transposed(x: Array) -> Array:
    """Swap the last two axes."""
    return x.swapaxes(-1, -2)


class Matmul(Product):
    """`a @ b` for operands of these shapes."""

    name, fresh = "matmul", True

    def __init__(self, a: Shape, b: Shape) -> None:
        if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
            raise ValueError(
                f"matmul cannot multiply shapes {a} and {b}: the last axis of the first must "
                "match the second-last (or only) axis of the second."
            )
        self.shapes = a, b

    def result_shape(self) -> Shape:
        a, b = self.shapes
        return np.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]

    def forward(self, a: Array, b: Array) -> Array:
        if a.ndim > 2 and b.ndim == 2:
            return matmul(_rows(a), b).reshape(*a.shape[:-1], b.shape[1])
        return matmul(a, b)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def _as_matrix(self, result: Array) -> Array:
        """Give back the axes that vector operands lack."""
        a, b = self.shapes
        result = result[..., None] if len(b) == 1 else result
        return result[..., None, :] if len(a) == 1 else result

    def _as_matrices(self, index: int, grad: Array, other: Array) -> tuple[Array, Array]:
        if other.ndim == 1:
            other = other[None] if index else other[:, None]
        return self._as_matrix(grad), other

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None:
            return None
        kept = self._as_matrix(kept)
        return any_to(any_along(kept, (kept.ndim - 1 - index,)), shape)

    def paired(self, index: int, other: Array | None, shape: Shape) -> Array | None:
        if other is None:
            return None
        used = other[None] if other.ndim == 1 else other if index else transposed(other)
        used = any_along(used, (used.ndim - 2,))
        return any_to(transposed(used) if index and len(shape) > 1 else used, shape)

    def vjp(self, index: int, grad: Array, shape: Shape, other: Array) -> Array:
        if other.ndim == 2 and len(shape) == 1:
            grad = _materialized(grad)
            return matmul(grad, other) if index else matmul(other, grad)
        grad, other = self._as_matrices(index, _materialized(grad), other)
        if len(shape) > 2:
            return matmul(transposed(other), grad) if index else matmul(grad, transposed(other))
        left, right = (other, grad) if index else (transposed(grad), transposed(other))
        left, right = _rows(left).T, _rows(right)
        # NumPy's matmul is ten times slower than this at an outer product.
        return (left * right if len(right) == 1 else matmul(left, right)).reshape(shape)

    def as_einsum(self) -> "Einsum":
        a, b = (len(shape) for shape in self.shapes)
        stack = string.ascii_uppercase[: max(a, b, 2) - 2]
        left, right = "ik"[-a:], "kj"[:b]
        labels = [stack[len(stack) + len(own) - n :] + own for own, n in ((left, a), (right, b))]
        return Einsum(labels, stack + left[:-1] + right[1:])


class Linear(Product):
    """`x @ weight.T + bias`, with `weight` of shape (out, in)."""

    name, bias, fresh = "linear", 2, True

    def forward(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        if x.ndim == 2:
            return matmul(x, weight.T, bias)
        return matmul(_rows(x), weight.T, bias).reshape(*x.shape[:-1], len(weight))

    def saves(self, index: int) -> tuple[int, ...]:
        return ((1,), (0,), ())[index]

    def vjp(self, index: int, grad: Array, shape: Shape, other: Any = None) -> Array:
        if index == 2:
            return grad
        grad = _rows(_materialized(grad))
        return matmul(grad.T, _rows(other)) if index else matmul(grad, other).reshape(shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None or index == 2:
            return kept
        if index == 0:
            return any_to(any_along(kept, (kept.ndim - 1,)), shape)
        return any_to(kept[..., None], shape)


class Einsum(Product):
    """A contraction in which no term has an ellipsis or a repeated label."""

    name = "einsum"

    def __init__(self, labels: list[str], result: str) -> None:
        self.labels, self.result = labels, result

    def forward(self, *operands: Array) -> Array:
        out = _contract(self.labels, self.result, operands)
        aliased = out.ndim and any(may_overlap(out, operand) for operand in operands)
        return out.copy() if aliased else out

    def saves(self, index: int) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.labels)) if i != index)

    def vjp(self, index: int, grad: Array, shape: Shape, *others: Array) -> Array:
        own = self.labels[index]
        terms = [self.result, *(self.labels[i] for i in self.saves(index))]
        known = "".join(label for label in own if label in "".join(terms))
        partial = _contract(terms, known, (grad, *others))
        # The gradient is constant along a label that only this operand has.
        partial = partial[(*(slice(None) if label in known else None for label in own), ...)]
        full = tuple(m if n == 1 else n for m, n in zip(shape, partial.shape, strict=True))
        return partial if partial.shape == full else np.broadcast_to(partial, full)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        if kept is None:
            return None
        own = self.labels[index]
        read = any_along(kept, tuple(i for i, c in enumerate(self.result) if c not in own))
        return any_to(aligned(compact(read), self.result, own), shape)


def aligned(x: Array, labels: str, wanted: str) -> Array:
    """Return `x` with an axis for each wanted label. The axes that go must have length 1."""
    order = sorted(range(x.ndim), key=lambda axis: wanted.find(labels[axis]))
    shape = [x.shape[labels.index(c)] if c in labels else 1 for c in wanted]
    return x.transpose(order).reshape(shape)


def _contract(terms: list[str], result: str, operands: tuple[Array, ...]) -> Array:
    if np.result_type(*operands) == np.float16:  # Or each partial sum would be rounded.
        wide = tuple(operand.astype(np.float32) for operand in operands)
        return _contract(terms, result, wide).astype(np.float16)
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
