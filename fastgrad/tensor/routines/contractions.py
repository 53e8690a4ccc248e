"""Products that come down to `matmul` and `multiply`."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgrad.backend.layout.axes import named_axis
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor, plain_tensor
from fastgrad.tensor.shapes import expand_dims, moveaxis, ravel, stack
from fastgrad.tensor.writes import write_out

__all__ = ["cross", "inner", "kron", "matvec", "outer", "tensordot", "vdot", "vecdot", "vecmat"]


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    a, b = own_tensor(a), own_tensor(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    summed = [a.shape[i] for i in left]
    if summed != [b.shape[i] for i in right]:
        raise ValueError(f"Axes {left} of shape {a.shape} do not match {right} of {b.shape}.")
    a = moveaxis(a, left, range(-len(left), 0))
    b = moveaxis(b, right, range(len(right)))
    rows, columns, n = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product: Tensor = a.reshape(math.prod(rows), n) @ b.reshape(n, math.prod(columns))
    return product.reshape(rows + columns)


def inner(a: Any, b: Any, /) -> Tensor:
    """Sum products over the last axis of each."""
    a, b = own_tensor(a), own_tensor(b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


def vdot(a: Any, b: Any, /) -> Tensor:
    """Return the dot product of both, flattened."""
    return ravel(own_tensor(a)) @ ravel(own_tensor(b))


def vecdot(
    x1: Any, x2: Any, /, out: Any = None, *, axis: int = -1, dim: int | None = None
) -> Tensor:
    """Return the dot products of the vectors along `axis`. The other axes broadcast."""
    axis = named_axis(axis, dim, -1)
    a, b = (moveaxis(own_tensor(x), axis, -1) for x in (x1, x2))
    return write_out(_without(expand_dims(a, -2) @ expand_dims(b, -1), (-2, -1)), out)


def matvec(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Return the product of each matrix of a stack with each vector of another."""
    return write_out(_without(_matrices(x1) @ expand_dims(own_tensor(x2), -1), (-1,)), out)


def vecmat(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Return the product of each vector of a stack with each matrix of another."""
    return write_out(_without(expand_dims(own_tensor(x1), -2) @ _matrices(x2), (-2,)), out)


def _matrices(value: Any) -> Tensor:
    if (x := own_tensor(value)).ndim < 2:
        raise ValueError(f"This operand must hold matrices, but has shape {x.shape}; use vecdot.")
    return x


def _without(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.squeeze(axes).copy()


def outer(a: Any, b: Any, out: Any = None) -> Tensor:
    """Return the matrix of all products of an entry of `a` and one of `b`."""
    return write_out(ravel(own_tensor(a)).reshape(-1, 1) * ravel(own_tensor(b)), out)


def kron(a: Any, b: Any) -> Tensor:
    """Return the Kronecker product: a block `a[i, j] * b` for each entry of `a`."""
    x, y = own_tensor(a), own_tensor(b)
    blocks, within = ((1,) * (max(x.ndim, y.ndim) - t.ndim) + t.shape for t in (x, y))
    x = x.reshape([length for n in blocks for length in (n, 1)])
    y = y.reshape([length for n in within for length in (1, n)])
    return (x * y).reshape(tuple(map(operator.mul, blocks, within)))


def cross(
    a: Any,
    b: Any,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Return the cross products of vectors of length 3.

    A vector of length 2 is padded with a zero. If both are, only the z component is returned.
    """
    axis = named_axis(axis, dim)
    if axis is not None:
        axisa = axisb = axisc = axis
    a = moveaxis(plain_tensor(a, "cross"), axisa, 0)
    b = moveaxis(plain_tensor(b, "cross"), axisb, 0)
    if not {len(a), len(b)} <= {2, 3}:
        raise ValueError(f"cross needs vectors of length 2 or 3, but got {len(a)} and {len(b)}.")
    u, v = list(a), list(b)

    def component(i: int, j: int) -> Tensor:
        terms = [u[i] * v[j]] if i < len(a) and j < len(b) else []
        if j >= len(a) or i >= len(b):
            return terms[0]
        return terms[0] - u[j] * v[i] if terms else -(u[j] * v[i])

    if len(a) == len(b) == 2:
        return component(0, 1)
    return stack([component(1, 2), component(2, 0), component(0, 1)], axisc)
