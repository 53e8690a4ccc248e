"""Products, under the stricter signatures that `numpy.linalg` gives them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend.device.gate import require_same_terms
from fastgrad.backend.layout.axes import named_axis
from fastgrad.tensor import products, shapes
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor
from fastgrad.tensor.routines import contractions, triangles
from fastgrad.tensor.writes import write_out


def matmul(x1: Any, x2: Any, /) -> Tensor:
    """Return `x1 @ x2`."""
    return products.matmul(x1, x2)


def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of `x1` and the first of `x2`, or over two lists."""
    return contractions.tensordot(x1, x2, axes)


def outer(x1: Any, x2: Any, /) -> Tensor:
    """Return the matrix of all products of an entry of one vector and one of another."""
    a, b = own_tensor(x1), own_tensor(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"linalg.outer needs two vectors, but got shapes {a.shape}, {b.shape}.")
    return contractions.outer(a, b)


def cross(x1: Any, x2: Any, /, *, axis: int = -1, dim: int | None = None) -> Tensor:
    """Return the cross products of vectors of length 3."""
    axis = named_axis(axis, dim, -1)
    a, b = own_tensor(x1), own_tensor(x2)
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ValueError(
            f"Axis {axis} must have length 3, but the shapes are {a.shape}, {b.shape}."
        )
    return contractions.cross(a, b, axis=axis)


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """Return a read-only view of a diagonal of the last two axes."""
    return shapes.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the sum along a diagonal of the last two axes."""
    return triangles.trace(x, offset, -2, -1, dtype)


def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Tensor:
    """Return the product of matrices, in the cheapest order. The two ends may be vectors."""
    for pair in itertools.pairwise(arrays := list(arrays)):
        require_same_terms(*pair)
    factors = list(map(own_tensor, arrays))
    if len(factors) < 2:
        raise ValueError("multi_dot needs at least two arrays.")
    if len(factors) == 2:
        return products.dot(factors[0], factors[1], out)
    first, *middle, last = factors
    if {x.ndim for x in middle} != {2} or not {first.ndim, last.ndim} <= {1, 2}:
        raise np.linalg.LinAlgError(
            "multi_dot needs matrices, or a vector at either end, but got shapes "
            f"{[x.shape for x in factors]}. For stacks, use the operator @."
        )
    sides = [math.prod(first.shape[:-1]), *map(len, factors[1:]), math.prod(last.shape[1:])]
    cuts = _cheapest_cuts(sides)

    def product(start: int, stop: int) -> Tensor:
        if stop == start + 1:
            return factors[start]
        return product(start, cuts[start, stop]) @ product(cuts[start, stop], stop)

    return write_out(product(0, len(factors)), out)


def _cheapest_cuts(sides: list[int]) -> dict[tuple[int, int], int]:
    """Return where to split each run of matrices, of which number i is `sides[i : i + 2]`."""
    costs, cuts = {(i, i + 1): 0 for i in range(len(sides))}, {}
    for length in range(2, len(sides)):
        for i, k in enumerate(range(length, len(sides))):
            costs[i, k], cuts[i, k] = min(
                (costs[i, j] + costs[j, k] + sides[i] * sides[j] * sides[k], j)
                for j in range(i + 1, k)
            )
    return cuts
