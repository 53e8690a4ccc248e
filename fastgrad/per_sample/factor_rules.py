"""The operations whose per-sample gradients are sums of outer products, and need not be formed."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.gather import take
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import is_surely_full
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import flat_positions
from fastgrad.ops.base import Op
from fastgrad.ops.embedding import Embedding
from fastgrad.ops.indexing import Selection
from fastgrad.ops.multilinear import Skipping
from fastgrad.ops.norms import Standardize
from fastgrad.ops.products import Einsum, Linear, Matmul, aligned
from fastgrad.ops.sparse import Lookup
from fastgrad.ops.sparse_products import SampledProduct, SparseProduct, as_rows
from fastgrad.ops.windows import Convolution, alike, channels_last
from fastgrad.per_sample.sample_id_rules import entry_ids, listed_ids
from fastgrad.per_sample.sample_ids import Cotangent, SampleIds, by_label, collapse


class Factors(NamedTuple):
    """A gradient as a sum of *terms*: one outer product for each position of a grid.

    For a linear layer's weight and inputs of shape (B, T, n), the grid is (B, T), `left` is the
    output's gradient and `right` is the input. The sum has shape (stack, m, n), and reshapes to the
    gradient. `stack` counts separate matrices, such as the groups of a convolution.
    """

    left: Array  # Of shape (*grid, stack, m); or if one-hot, row numbers of shape `grid`.
    right: Array  # Of shape (*grid, stack, n).
    sample_ids: SampleIds  # The sample that each position of the grid belongs to.


@functools.singledispatch
def factors(op: Op, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    """Return the gradient of input `index`, of that `shape`, as factors, or None if it has none.

    `out` is the cotangent of the result. A product's `saved` inputs have been through `op.cleaned`.
    """
    return None


@factors.register
def _(op: Skipping, index: int, *args: Any) -> Factors | None:
    return factors(op.product, index, *args)


@factors.register
def _(op: Selection, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    count, listed = len(op.axes), listed_ids(op, out.sample_ids)
    whole_rows = all(part == slice(None) for part in op.basic[:-1])
    ids = collapse(listed, range(1, listed.ndim))
    if ids is None or not whole_rows or op.axes != list(range(count)):
        return None
    places = flat_positions(op.indices, op.lengths)
    return Factors(places, op.listed(out.grad).reshape(len(places), 1, -1), ids.reshape(-1))


@factors.register
def _(op: Embedding, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    if (ids := collapse(out.sample_ids, [-1])) is None:
        return None
    right = op.rows_of(out.grad).reshape(*op.shape, 1, shape[1])
    return Factors(op.ids.labels.reshape(op.shape), right, ids[..., 0])


@factors.register
def _(op: Matmul, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    return factors(op.as_einsum(), index, out, shape, *saved)


@factors.register
def _(op: Linear, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    if index != 1 or (ids := collapse(out.sample_ids, [-1])) is None:
        return None
    return Factors(out.grad[..., None, :], saved[0][..., None, :], ids[..., 0])


@factors.register
def _(op: Einsum, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    if len(saved) != 1:
        return None
    sides = [(out.grad, op.result), (saved[0], op.labels[1 - index])]
    lengths = {c: n for x, labels in sides for c, n in zip(labels, x.shape, strict=True) if n > 1}
    own = "".join(c for c, n in zip(op.labels[index], shape, strict=True) if n > 1)
    grid = "".join(c for c in lengths if c not in own)
    ids = collapse(out.sample_ids, (i for i, c in enumerate(op.result) if c in own))
    if ids is None or tuple(map(lengths.get, own)) != tuple(n for n in shape if n > 1):
        return None
    # Split the input's labels into (stack, m, n): n is the trailing run that only one side has,
    # and m is the run before it that only the other has.
    has = [{c for c, n in zip(labels, x.shape, strict=True) if n > 1} for x, labels in sides]
    if own[-1:] in has[0]:
        sides, has = sides[::-1], has[::-1]
    lead = own.rstrip("".join(has[1] - has[0]))
    stack = lead.rstrip("".join(has[0] - has[1]))

    def factor(x: Array, labels: str, last: str) -> Array:
        full = [lengths[c] for c in grid + stack + last]
        x = np.broadcast_to(aligned(x, labels, grid + stack + last), full)
        return x.reshape(*full[: len(grid)], -1, math.prod(lengths[c] for c in last))

    left, right = factor(*sides[0], lead[len(stack) :]), factor(*sides[1], own[len(lead) :])
    return Factors(left, right, aligned(ids, op.result, grid))


@factors.register
def _(op: Lookup, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    return None if op.spare else Factors(op.sources.labels, out.grad[:, None, None], out.sample_ids)


@factors.register
def _(op: SparseProduct, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    if not index or (ids := entry_ids(op, out.sample_ids)) is None or not op.sources.size:
        return None
    return _row_factors(op.sources, saved[0], op.targets, out.grad, ids, None)


@factors.register
def _(
    op: SampledProduct, index: int, out: Cotangent, shape: Shape, *saved: Array
) -> Factors | None:
    own, others = op.sides[index], op.sides[1 - index]
    return _row_factors(own, out.grad, others, saved[0], out.sample_ids, out.kept)


@factors.register
def _(op: Standardize, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    own = tuple(axis for axis in range(-len(shape), 0) if shape[axis] > 1)
    if not index or (ids := collapse(out.sample_ids, own)) is None:
        return None
    parts = op.masked_vjp(index, out.grad, out.kept, shape, *saved)[0]
    parts = np.moveaxis(parts, own, range(-len(own), 0))
    parts = parts.reshape(*parts.shape[: parts.ndim - len(own)], 1, -1)
    return Factors(np.ones_like(parts[..., :1]), parts, ids.squeeze(own))


@factors.register
def _(op: Convolution, index: int, out: Cotangent, shape: Shape, *saved: Array) -> Factors | None:
    if index != 1 or (ids := collapse(out.sample_ids, [1])) is None:
        return None
    (x, grad), ids = alike(*map(channels_last, (*saved, out.grad))), ids[:, 0]
    m, n = shape[0] // op.groups, math.prod(shape[1:])
    if ids.size > len(ids) or m * n > op.windows.count * (m + n):
        return Factors(*op.method.factors(x, grad), ids)
    # The images' gradients are smaller than their factors, so form them and skip the patches.
    formed = op.method.image_gradients(x, grad).reshape(len(x), 1, -1)
    return Factors(np.ones_like(formed[..., :1]), formed, ids.reshape(-1))


def _row_factors(
    own: Partition,
    values: Array,
    others: Partition,
    dense: Array,
    ids: SampleIds,
    kept: Array | None,
) -> Factors:
    """Return the factors for a dense operand of a sparse product.

    Each `kept` entry i adds `values[i] * dense[others.labels[i]]` to row `own.labels[i]`.
    """
    dense, by_row = as_rows(dense, others), by_label(ids, others.labels, others.count)
    if by_row is None or others.count * own.count > values.size * dense.shape[1]:
        rows = values[:, None] * take(dense, others.labels)
        rows = rows if kept is None or is_surely_full(kept) else select(kept[:, None], rows)
        return Factors(own.labels, rows[:, None], ids)
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    left = np.zeros_like(values, shape=(others.count, 1, own.count))  # Smaller than the terms.
    library_of(left).add.at(left, (others.labels, 0, own.labels), values)
    return Factors(left, dense[:, None], by_row)
