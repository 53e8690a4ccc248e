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
from fastgrad.ops.sparse import (
    Lookup,
    SampledProduct,
    SparseProduct,
    as_rows,
)
from fastgrad.ops.windows import Convolution, alike, channels_last
from fastgrad.per_sample.ownership import entry_owners, listed_owners
from fastgrad.per_sample.sample_ids import (
    SampleIds,
    by_label,
    fold,
)


class Factors(NamedTuple):
    """A gradient as a sum of outer products, one for each cell of a grid that samples own.

    That sum has shape (stack, m, n), and holds the gradient in C order.
    """

    left: Array  # Of shape (*grid, stack, m); or integers of shape `grid`, for one-hot rows.
    right: Array  # Of shape (*grid, stack, n).
    owners: SampleIds  # Of the grid.


@functools.singledispatch
def factors(
    op: Op,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    """Return the gradient of input `index` in factors, if it has that form.

    `owners`, `grad` and `kept` describe the result. A product's `saved` inputs come `cleaned`.
    """
    return None


@factors.register
def _(op: Skipping, index: int, *args: Any) -> Factors | None:
    return factors(op.product, index, *args)


@factors.register
def _(
    op: Selection,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    count, listed = len(op.axes), listed_owners(op, owners)
    whole_rows = all(part == slice(None) for part in op.basic[:-1])
    rows = fold(listed, range(1, listed.ndim))
    if rows is None or not whole_rows or op.axes != list(range(count)):
        return None
    ids = flat_positions(op.indices, op.lengths)
    return Factors(ids, op.listed(grad).reshape(len(ids), 1, -1), rows.reshape(-1))


@factors.register
def _(
    op: Embedding,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    if (rows := fold(owners, [owners.ndim - 1])) is None:
        return None
    right = op.rows_of(grad).reshape(*op.shape, 1, shape[1])
    return Factors(op.ids.labels.reshape(op.shape), right, rows[..., 0])


@factors.register
def _(
    op: Matmul,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    return factors(op.as_einsum(), index, owners, grad, kept, shape, *saved)


@factors.register
def _(
    op: Linear,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    if index != 1 or (rows := fold(owners, [owners.ndim - 1])) is None:
        return None
    return Factors(grad[..., None, :], saved[0][..., None, :], rows[..., 0])


@factors.register
def _(
    op: Einsum,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    if len(saved) != 1:
        return None
    sides = [(grad, op.result), (saved[0], op.labels[1 - index])]
    lengths = {c: n for x, labels in sides for c, n in zip(labels, x.shape, strict=True) if n > 1}
    own = "".join(c for c, n in zip(op.labels[index], shape, strict=True) if n > 1)
    grid = "".join(c for c in lengths if c not in own)
    folded = fold(owners, (i for i, c in enumerate(op.result) if c in own))
    if folded is None or tuple(map(lengths.get, own)) != tuple(n for n in shape if n > 1):
        return None
    # The last labels that only one side has are its factor's; the other's come before them.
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
    return Factors(left, right, aligned(folded, op.result, grid))


@factors.register
def _(
    op: Lookup,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    return None if op.spare else Factors(op.sources.labels, grad[:, None, None], owners)


@factors.register
def _(
    op: SparseProduct,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    if not index or (entries := entry_owners(op, owners)) is None or not op.sources.size:
        return None
    return _row_factors(op.sources, saved[0], op.targets, grad, entries, None)


@factors.register
def _(
    op: SampledProduct,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    return _row_factors(op.sides[index], grad, op.sides[1 - index], saved[0], owners, kept)


@factors.register
def _(
    op: Standardize,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    own = tuple(axis for axis in range(-len(shape), 0) if shape[axis] > 1)
    if not index or (cells := fold(owners, own)) is None:
        return None
    parts = op.masked_vjp(index, grad, kept, shape, *saved)[0]
    parts = np.moveaxis(parts, own, range(-len(own), 0))
    parts = parts.reshape(*parts.shape[: parts.ndim - len(own)], 1, -1)
    return Factors(np.ones_like(parts[..., :1]), parts, cells.squeeze(own))


@factors.register
def _(
    op: Convolution,
    index: int,
    owners: SampleIds,
    grad: Array,
    kept: Array | None,
    shape: Shape,
    *saved: Array,
) -> Factors | None:
    if index != 1 or (cells := fold(owners, [1])) is None:
        return None
    (x, grad), cells = alike(*map(channels_last, (*saved, grad))), cells[:, 0]
    m, n = shape[0] // op.groups, math.prod(shape[1:])
    if cells.size > len(cells) or m * n > op.windows.count * (m + n):
        return Factors(*op.method.factors(x, grad), cells)
    # The images' gradients are smaller than their factors, so all patches need never exist.
    formed = op.method.image_gradients(x, grad).reshape(len(x), 1, -1)
    return Factors(np.ones_like(formed[..., :1]), formed, cells.reshape(-1))


def _row_factors(
    own: Partition,
    values: Array,
    others: Partition,
    dense: Array,
    owners: SampleIds,
    kept: Array | None,
) -> Factors:
    """Each `kept` entry adds its value times its row of `dense` to its own row of the gradient."""
    dense, by_row = as_rows(dense, others), by_label(owners, others.labels, others.count)
    if by_row is None or others.count * own.count > values.size * dense.shape[1]:
        rows = values[:, None] * take(dense, others.labels)
        rows = rows if kept is None or is_surely_full(kept) else select(kept[:, None], rows)
        return Factors(own.labels, rows[:, None], owners)
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    left = np.zeros_like(values, shape=(others.count, 1, own.count))  # Smaller than the terms.
    library_of(left).add.at(left, (others.labels, 0, own.labels), values)
    return Factors(left, dense[:, None], by_row)
