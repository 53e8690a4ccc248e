"""Each operation's per-sample rule: from the owners of its result to the owners of an input.

No array in these calls is empty.
"""

import copy
import functools

import numpy as np

from fastgrad.autograd.regions import Indexer, MaskedIndexer, Overwrite, Region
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
from fastgrad.ops.linalg import OfMatrices, Solve
from fastgrad.ops.losses import CrossEntropy
from fastgrad.ops.movement import Concatenate, Reshape, Stack
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.ops.norms import Standardize
from fastgrad.ops.products import Einsum, Linear, Matmul, aligned
from fastgrad.ops.rearranging import BinSums, Permutation
from fastgrad.ops.reductions import Reduction
from fastgrad.ops.scans import Scan
from fastgrad.ops.sparse import (
    Lookup,
    SampledProduct,
    Scatter,
    SparseProduct,
    ZerosLeftOut,
)
from fastgrad.ops.windows import Convolution, Pool
from fastgrad.per_sample.sample_ids import (
    NO_SAMPLE,
    SampleIds,
    at_labels,
    by_label,
    fold,
    nobody,
    reshaped,
    tidy,
    varying,
)
from fastgrad.per_sample.tiling import geometry


@functools.singledispatch
def sample_ids(op: Op, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    """Return which sample reads each entry of input `index`, given the owners of the result.

    This may be left in the shape that the input was broadcast to. None means that samples share an
    entry, which is always safe to say: their gradients are then kept apart as `factors`, or failing
    that by one call of `vjp` for each sample.
    """
    raise NotImplementedError(
        f"There is no per-sample gradient rule for {op.name}. Write that step another way, "
        "or run one backward pass for each sample."
    )


def looks_up(op: Op) -> bool:
    """Return whether data picks what `op` reads, so that samples may avoid each other by chance."""
    if isinstance(op, Skipping):
        return looks_up(op.product)
    lookups = Embedding, Lookup, SparseProduct, SampledProduct, Opaque
    return not op.unique if isinstance(op, Selection) else isinstance(op, lookups)


def mixes_entries(op: Op) -> bool:
    """Return whether each output reads its own entry of input 0 and others, as in a softmax.

    If samples share that input, it is then no shared parameter: each loss reads the other samples.
    """
    return isinstance(op, Scan | Permutation | Standardize)


def is_pointwise(op: Op, index: int) -> bool:
    """Return whether the gradient of input `index` has the result's shape, entry for entry."""
    return isinstance(op, Elementwise) or (isinstance(op, Product) and index == op.bias)


@sample_ids.register
def _(op: Elementwise, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return owners


@sample_ids.register
def _(op: Reduction, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    if isinstance(groups := op.groups, AxisGroups):
        return owners if groups.keepdims else np.expand_dims(owners, groups.axes)
    assert isinstance(groups, LabelGroups)
    if not groups.rest:
        return at_labels(owners, groups.shape, groups.partition.labels)
    return owners[to_host(groups.partition.labels)] if len(owners) > 1 else owners


@sample_ids.register
def _(op: Scan, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    if isinstance(groups := op.groups, AxisGroups):
        return fold(owners, groups.axes)
    assert isinstance(groups, LabelGroups)
    labels = to_host(groups.partition.labels)
    pooled = by_label(owners, labels, groups.partition.count)
    return None if pooled is None else pooled[labels]


@sample_ids.register
def _(op: Reshape, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    if op.order == "C":
        return reshaped(owners, op.shape, shape)
    return reshaped(owners.T, op.shape[::-1], shape[::-1]).T


@sample_ids.register
def _(op: Concatenate, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return owners if owners.shape[op.axis] == 1 else tidy(op.vjp(index, owners, shape))


@sample_ids.register
def _(op: Stack, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return tidy(op.vjp(index if owners.shape[op.axis] > 1 else 0, owners, shape))


@sample_ids.register
def _(op: Permutation, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return fold(owners, [op.axis])


@sample_ids.register
def _(op: BinSums, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return _selected(op.places, owners, (op.count,))


@sample_ids.register
def _(op: Selection, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    listed, count = listed_owners(op, owners), len(op.axes)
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
    changing = varying(sliced)
    whole = nobody(tuple(n if i in changing else 1 for i, n in zip(axes, shape, strict=True)))
    whole[
        *(part if i in changing or part is None else slice(None) for i, part in enumerate(parts))
    ] = sliced
    return whole


@sample_ids.register
def _(op: Embedding, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    listed = np.broadcast_to(owners, (*op.shape, owners.shape[-1]))
    return by_label(listed.reshape(op.ids.size, -1), op.ids.labels, shape[0])


@sample_ids.register
def _(op: Region, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    if op.whole:
        return owners
    folded = fold(owners, (axis for axis, stride in enumerate(op.strides) if not stride))
    if folded is None:
        return None
    # A batch takes over the whole of each tile that it touches; a lone sample must not.
    changing = varying(folded)
    tiles = geometry(op, shape).tiled(changing, (), whole_tiles=not changing)
    base, view = tiles.laid_out(NO_SAMPLE)
    view[...] = folded
    return tidy(base) if (view == folded).all() else None  # A view may overlap itself.


@sample_ids.register
def _(op: Overwrite, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    region, entries = op.region, op.entries
    layout = geometry(region, op.shape)
    if index == 1:
        _, view = layout.tiled((), varying(owners), whole_tiles=False).laid_out(owners)
        return _picked(entries, tidy(view), region.shape)
    tiles = layout.tiled((), varying(owners), whole_tiles=True)
    within_samples = tiles != layout.tiled((), varying(owners), whole_tiles=False)
    if entries is not None or 0 in region.shape or (within_samples and owners.size > 1):
        return owners  # A sample may go on owning entries that get no gradient.
    base, view = tiles.laid_out(owners)
    view[...] = NO_SAMPLE
    return tidy(base)


@sample_ids.register
def _(op: Matmul, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return sample_ids(op.as_einsum(), index, owners, shape)


@sample_ids.register
def _(op: Linear, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    if index == 2:
        return owners
    if index == 0:
        return fold(owners, [owners.ndim - 1])
    features = fold(owners, range(owners.ndim - 1))
    return None if features is None else features.reshape(-1, 1)


@sample_ids.register
def _(op: Einsum, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    own = op.labels[index]
    folded = fold(owners, (i for i, c in enumerate(op.result) if c not in own))
    return None if folded is None else aligned(folded, op.result, own)


@sample_ids.register
def _(op: Skipping, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return sample_ids(op.product, index, owners, shape)


@sample_ids.register
def _(op: Convolve, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return fold(owners, [0])


@sample_ids.register
def _(op: Lookup, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    flat = by_label(owners, op.sources.labels, op.sources.count)
    return None if flat is None else op.shaped(flat, shape)


@sample_ids.register
def _(op: Scatter, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return owners if index else at_labels(owners, op.shape, op.positions)


@sample_ids.register
def _(op: SparseProduct, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    entries = entry_owners(op, owners)
    return _row_owners(op.sources, entries, shape) if index else entries


@sample_ids.register
def _(op: SampledProduct, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return _row_owners(op.sides[index], owners, shape)


@sample_ids.register
def _(op: OfMatrices, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    folded = fold(owners, op.own_axes(owners))
    return None if folded is None else op.by_matrix(folded)


@sample_ids.register
def _(op: Solve, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return (
        fold(owners, [owners.ndim - op.rank])
        if index
        else sample_ids.dispatch(OfMatrices)(op, 0, owners, ())
    )


@sample_ids.register
def _(op: CrossEntropy, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return owners[..., None]


@sample_ids.register
def _(op: Standardize, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    if index:
        return owners
    first = owners.ndim - len(op.parameters)
    folded = fold(owners, range(first + 1, owners.ndim))
    if folded is None or folded.shape[first] == 1:
        return folded
    rows = fold(folded.reshape(op.as_rows(folded.shape)), [first + 1])
    members = shape[first] // op.norm.groups
    return None if rows is None else rows.repeat(members, -1).reshape(folded.shape)


@sample_ids.register
def _(op: Convolution, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    if index == 0:
        return fold(owners, range(1, owners.ndim))
    return owners if index == 2 else None


@sample_ids.register
def _(op: Pool, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    return fold(owners, range(2, owners.ndim))


@sample_ids.register
def _(op: ZerosLeftOut, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
    op.vjp()


def _picked(entries: Indexer | None, owners: SampleIds, shape: Shape) -> SampleIds:
    if isinstance(entries, MaskedIndexer):
        entries = entries.entries
    return _selected(entries, owners, shape) if isinstance(entries, Selection) else owners


def _selected(op: Selection, owners: SampleIds, shape: Shape) -> SampleIds:
    """Return the owners of the entries that are picked from an array of `shape`."""
    host = copy.copy(op)
    host.indices = tuple(map(to_host, op.indices))
    host.winners = None if op.winners is None else to_host(op.winners)
    return tidy(host.forward(np.broadcast_to(owners - NO_SAMPLE, shape)) + NO_SAMPLE)


def listed_owners(op: Selection, owners: SampleIds) -> SampleIds:
    picked, lengths = op.result_axes(), list(owners.shape)
    lengths[picked.start : picked.stop] = op.picked
    return tidy(op.listed(np.broadcast_to(owners, lengths)))


def entry_owners(op: SparseProduct, owners: SampleIds) -> SampleIds | None:
    rows = fold(owners, [owners.ndim - 1])
    return None if rows is None else at_labels(rows, (*op.shape[:-1], 1), op.targets.labels)


def _row_owners(groups: Partition, entries: SampleIds | None, shape: Shape) -> SampleIds | None:
    rows = None if entries is None else by_label(entries, groups.labels, groups.count)
    return None if rows is None else rows.reshape(*shape[:-1], 1)
