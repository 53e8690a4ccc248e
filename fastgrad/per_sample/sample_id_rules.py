"""Each operation's rule for sample ids: from the ids of its result to those of an input.

The rules are never called for empty arrays.
"""

import copy
import functools

import numpy as np

from fastgrad.autograd.regions import Region
from fastgrad.autograd.writes import Indexer, MaskedIndexer, Overwrite
from fastgrad.backend import Shape
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.sparse.partition import Partition
from fastgrad.ops.base import Op, Opaque
from fastgrad.ops.convolution import Convolve
from fastgrad.ops.elementwise import Elementwise
from fastgrad.ops.embedding import Embedding
from fastgrad.ops.indexing import Selection
from fastgrad.ops.least_squares import LeastSquares
from fastgrad.ops.linalg import OfMatrices, Solve
from fastgrad.ops.losses import CrossEntropy
from fastgrad.ops.movement import Concatenate, Reshape, Stack
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.ops.norms import Standardize
from fastgrad.ops.products import Einsum, Linear, Matmul, aligned
from fastgrad.ops.rearranging import BinSums, Permutation
from fastgrad.ops.reductions import GroupReduction
from fastgrad.ops.scans import Scan
from fastgrad.ops.sparse import Lookup, Scatter, ZerosLeftOut
from fastgrad.ops.sparse_products import SampledProduct, SparseProduct
from fastgrad.ops.windows import Convolution, Pool
from fastgrad.per_sample.sample_ids import (
    NO_SAMPLE,
    SampleIds,
    at_labels,
    by_label,
    collapse,
    compact,
    reshaped,
    unread,
    varying_axes,
)
from fastgrad.per_sample.tiling import geometry


@functools.singledispatch
def input_sample_ids(op: Op, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    """Return which sample reads each entry of input `index`, given the `ids` of the result.

    The input has `shape`, but the ids may be left in the shape that it was broadcast to. None means
    that samples share an entry. That is always safe to return: their gradients are then kept apart
    by `factor_rules.factors`, or failing that by one call of `vjp` for each sample.
    """
    raise NotImplementedError(
        f"There is no per-sample gradient rule for {op.name}. Write that step another way, "
        "or run one backward pass for each sample."
    )


def looks_up(op: Op) -> bool:
    """Return whether index data chooses the entries that `op` reads, as in an embedding."""
    if isinstance(op, Skipping):
        return looks_up(op.product)
    lookups = Embedding, Lookup, SparseProduct, SampledProduct, Opaque
    return not op.unique if isinstance(op, Selection) else isinstance(op, lookups)


def mixes_along_axis(op: Op) -> bool:
    """Return whether `op` keeps the shape of input 0 but combines its entries, as a softmax does.

    If each sample reads its own outputs, yet they share that input, then the operation ran across
    the batch. That is mixing of samples, and not the use of a shared weight.
    """
    return isinstance(op, Scan | Permutation | Standardize)


def is_pointwise(op: Op, index: int) -> bool:
    """Return whether the gradient of input `index` has the result's shape, entry for entry."""
    return isinstance(op, Elementwise) or (isinstance(op, Product) and index == op.bias)


@input_sample_ids.register
def _(op: Elementwise, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return ids


@input_sample_ids.register
def _(op: GroupReduction, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if isinstance(groups := op.groups, AxisGroups):
        return ids if groups.keepdims else np.expand_dims(ids, groups.axes)
    assert isinstance(groups, LabelGroups)
    if not groups.rest:
        return at_labels(ids, groups.shape, groups.partition.labels)
    return ids[to_host(groups.partition.labels)] if len(ids) > 1 else ids


@input_sample_ids.register
def _(op: Scan, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if isinstance(groups := op.groups, AxisGroups):
        return collapse(ids, groups.axes)
    assert isinstance(groups, LabelGroups)
    labels = to_host(groups.partition.labels)
    pooled = by_label(ids, labels, groups.partition.count)
    return None if pooled is None else pooled[labels]


@input_sample_ids.register
def _(op: Reshape, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if op.order == "C":
        return reshaped(ids, op.shape, shape)
    return reshaped(ids.T, op.shape[::-1], shape[::-1]).T


@input_sample_ids.register
def _(op: Concatenate, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return ids if ids.shape[op.axis] == 1 else compact(op.vjp(index, ids, shape))


@input_sample_ids.register
def _(op: Stack, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return compact(op.vjp(index if ids.shape[op.axis] > 1 else 0, ids, shape))


@input_sample_ids.register
def _(op: Permutation, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return collapse(ids, [op.axis])


@input_sample_ids.register
def _(op: BinSums, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return _selected(op.places, ids, op.shape)


@input_sample_ids.register
def _(op: Selection, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    listed, count = listed_ids(op, ids), len(op.axes)
    front = listed[(None,) * (count - 1)]
    if len(listed) > 1 or listed.size == 1:
        # One axis of the input must tell the samples apart; best, one that simply counts them.
        indices = list(map(to_host, op.indices))
        counting = [np.array_equal(places, listed.reshape(-1)) for places in indices]
        for i in sorted(range(count), key=lambda i: not counting[i]):
            if (rows := by_label(listed, indices[i], op.lengths[i])) is not None:
                front = np.moveaxis(rows[(None,) * (count - 1)], count - 1, i)
                break
        else:
            return None
    sliced = np.moveaxis(front, range(count), op.axes)
    parts = [*op.basic[:-1], *[slice(None)] * (sliced.ndim + 1 - len(op.basic))]
    axes = [axis for axis, part in enumerate(parts) if part is not None]
    changing = varying_axes(sliced)
    whole = unread(tuple(n if i in changing else 1 for i, n in zip(axes, shape, strict=True)))
    key = (part if i in changing or part is None else slice(None) for i, part in enumerate(parts))
    whole[*key] = sliced
    return whole


@input_sample_ids.register
def _(op: Embedding, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    listed = np.broadcast_to(ids, (*op.shape, ids.shape[-1]))
    return by_label(listed.reshape(op.ids.size, -1), op.ids.labels, shape[0])


@input_sample_ids.register
def _(op: Region, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if op.whole:
        return ids
    collapsed = collapse(ids, (axis for axis, stride in enumerate(op.strides) if not stride))
    if collapsed is None:
        return None
    # If the view holds several samples, each may claim the whole of a tile that it touches. If it
    # holds one, as `x[0]` does, the rest of the tile may be another sample's.
    changing = varying_axes(collapsed)
    tiles = geometry(op, shape).tiled(changing, (), whole_tiles=not changing)
    base, view = tiles.laid_out(NO_SAMPLE)
    view[...] = collapsed
    return compact(base) if (view == collapsed).all() else None  # A view may overlap itself.


@input_sample_ids.register
def _(op: Overwrite, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    region, entries = op.region, op.entries
    layout = geometry(region, op.shape)
    if index == 1:
        _, view = layout.tiled((), varying_axes(ids), whole_tiles=False).laid_out(ids)
        return _picked(entries, compact(view), region.shape)
    tiles = layout.tiled((), varying_axes(ids), whole_tiles=True)
    within_samples = tiles != layout.tiled((), varying_axes(ids), whole_tiles=False)
    if entries is not None or 0 in region.shape or (within_samples and ids.size > 1):
        return ids  # Overwritten entries get no gradient, so they may keep their ids.
    base, view = tiles.laid_out(ids)
    view[...] = NO_SAMPLE
    return compact(base)


@input_sample_ids.register
def _(op: Matmul, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return input_sample_ids(op.as_einsum(), index, ids, shape)


@input_sample_ids.register
def _(op: Linear, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if index == 2:
        return ids
    if index == 0:
        return collapse(ids, [ids.ndim - 1])
    features = collapse(ids, range(ids.ndim - 1))
    return None if features is None else features.reshape(-1, 1)


@input_sample_ids.register
def _(op: Einsum, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    own = op.labels[index]
    collapsed = collapse(ids, (i for i, c in enumerate(op.result) if c not in own))
    return None if collapsed is None else aligned(collapsed, op.result, own)


@input_sample_ids.register
def _(op: Skipping, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return input_sample_ids(op.product, index, ids, shape)


@input_sample_ids.register
def _(op: Convolve, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return collapse(ids, [0])


@input_sample_ids.register
def _(op: Lookup, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    flat = by_label(ids, op.sources.labels, op.sources.count)
    return None if flat is None else op.shaped(flat, shape)


@input_sample_ids.register
def _(op: Scatter, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return ids if index else at_labels(ids, op.shape, op.positions)


@input_sample_ids.register
def _(op: SparseProduct, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    entries = entry_ids(op, ids)
    return _row_ids(op.sources, entries, shape) if index else entries


@input_sample_ids.register
def _(op: SampledProduct, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return _row_ids(op.sides[index], ids, shape)


@input_sample_ids.register
def _(op: OfMatrices, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    collapsed = collapse(ids, op.own_axes(ids))
    return None if collapsed is None else op.by_matrix(collapsed)


@input_sample_ids.register
def _(op: Solve | LeastSquares, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if index:
        return collapse(ids, [ids.ndim - op.rank])
    return input_sample_ids.dispatch(OfMatrices)(op, 0, ids, ())


@input_sample_ids.register
def _(op: CrossEntropy, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return ids[..., None]


@input_sample_ids.register
def _(op: Standardize, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if index:
        return ids
    first = ids.ndim - len(op.parameters)
    collapsed = collapse(ids, range(first + 1, ids.ndim))
    if collapsed is None or collapsed.shape[first] == 1:
        return collapsed
    rows = collapse(collapsed.reshape(op.as_rows(collapsed.shape)), [first + 1])
    members = shape[first] // op.norm.groups
    return None if rows is None else rows.repeat(members, -1).reshape(collapsed.shape)


@input_sample_ids.register
def _(op: Convolution, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    if index == 0:
        return collapse(ids, range(1, ids.ndim))
    return ids if index == 2 else None


@input_sample_ids.register
def _(op: Pool, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    return collapse(ids, range(2, ids.ndim))


@input_sample_ids.register
def _(op: ZerosLeftOut, index: int, ids: SampleIds, shape: Shape) -> SampleIds | None:
    op.vjp()  # It has no gradient, and raises to say so.


def _picked(entries: Indexer | None, ids: SampleIds, shape: Shape) -> SampleIds:
    if isinstance(entries, MaskedIndexer):
        entries = entries.entries
    return _selected(entries, ids, shape) if isinstance(entries, Selection) else ids


def _selected(op: Selection, ids: SampleIds, shape: Shape) -> SampleIds:
    """Return the ids of the entries that `op` picks from an array with these `ids` and `shape`."""
    host = copy.copy(op)
    host.indices = tuple(map(to_host, op.indices))
    host.winners = None if op.winners is None else to_host(op.winners)
    return compact(host.forward(np.broadcast_to(ids - NO_SAMPLE, shape)) + NO_SAMPLE)


def listed_ids(op: Selection, ids: SampleIds) -> SampleIds:
    """Rearrange the ids of `op`'s result to one row for each index, as `op.listed` does values."""
    picked, lengths = op.result_axes(), list(ids.shape)
    lengths[picked.start : picked.stop] = op.picked
    return compact(op.listed(np.broadcast_to(ids, lengths)))


def entry_ids(op: SparseProduct, ids: SampleIds) -> SampleIds | None:
    """Return the ids of the sparse operand's stored values, given those of the product."""
    rows = collapse(ids, [ids.ndim - 1])
    return None if rows is None else at_labels(rows, (*op.shape[:-1], 1), op.targets.labels)


def _row_ids(groups: Partition, entries: SampleIds | None, shape: Shape) -> SampleIds | None:
    rows = None if entries is None else by_label(entries, groups.labels, groups.count)
    return None if rows is None else rows.reshape(*shape[:-1], 1)
