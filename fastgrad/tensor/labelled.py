"""Reductions and softmax over the entries that share a label."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.scattered import ScatteredGroups, checked_labels
from fastgrad.backend.groups.sparse import SparseGroups
from fastgrad.backend.layout.axes import named_axis
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern, checked_shape, flat_positions
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.grouping import Operation, bare_labels, checked_levels, labelled_axes
from fastgrad.ops.scans import Softmax
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import as_tensor, evaluate, is_masked, summarized, with_gaps
from fastgrad.tensor.reducing import group_quantiles, reduced
from fastgrad.tensor.shapes import moveaxis, reshape

__all__ = ["group_reduce", "group_softmax"]


class _Labels(NamedTuple):
    flat: Array  # -1 where a position is skipped.
    groups: int
    axes: tuple[int, ...]


def group_reduce(
    x: Any,
    labels: Any,
    op: Operation,
    *,
    num_groups: int | None = None,
    axis: int | tuple[int, ...] = 0,
    ddof: float = 0,
    q: Any = None,
    dim: int | tuple[int, ...] | None = None,
) -> Tensor:
    """Reduce the positions along `axis` that share a label, so that `axis` lists the groups.

    Labels are a Categorical, or whole numbers from 0 to `num_groups - 1`, by default to the
    largest. Label -1 is skipped, and so is a missing one. They may span several axes, which become
    one: those of a tuple, or `axis` and the next ones. Positions, as from "argmax", then count in
    the labels' C order. The axes of a quantile's `q` come first.

    The result is a MaskedTensor that hides empty groups; a count is plain.
    """
    levels = checked_levels(op, ddof, q)
    x, given = _arguments("group_reduce", x, labels, named_axis(axis, dim, 0), num_groups)
    some = given._replace(groups=max(given.groups, 1))  # Skipped positions are hidden in a group.
    groups: LabelGroups
    if x._pattern is None:
        (x, groups), positions = _dense_groups(x, some), None
    else:
        places, valid, shape, positions = _sparse_groups(x, x._pattern, some)
        groups = SparseGroups(places, valid, shape, sparse=len(shape) > 1)
    if levels:
        result = group_quantiles(levels, x, groups, masked=True)
    elif op == "count":
        result = with_layout(wrap(groups.counts(x._array)), None, groups.pattern)
    elif op in ("first", "last"):
        result = reduced(*summarized("max", _only_end(op, groups, x), x), masked=True)
    else:
        result = reduced(*summarized(op, groups, x, 0, ddof), masked=True)
        if op.startswith("arg") and positions is not None and positions.size:
            result = result._sibling(positions[result._array].astype(np.int64))
    lead = len(levels.shape) if levels else 0
    axis = lead + min(given.axes)
    result = moveaxis(result, lead, axis) if axis > lead and x._pattern is None else result
    return result if given.groups else moveaxis(moveaxis(result, axis, 0)[:0], 0, axis)


def group_softmax(x: Any, labels: Any, *, axis: int = 0, dim: int | None = None) -> Tensor:
    """Return the softmax among the positions along `axis` that share a label, as a MaskedTensor.

    Positions whose label is -1, or missing, are hidden.
    """
    x, given = _arguments("group_softmax", x, labels, named_axis(axis, dim, 0), None)
    if len(given.axes) > 1:
        raise ValueError(f"group_softmax runs along one axis, but got {given.axes}; reshape first.")
    given, axis = given._replace(groups=max(given.groups, 1)), given.axes[0]
    if x._pattern is None:
        x, dense = _dense_groups(x, given)
        places, valid, rest = dense.partition, dense.valid, dense.rest
    else:
        (places, valid, *_), rest = _sparse_groups(x, x._pattern, given), ()
    groups = LabelGroups(places.economical(), valid, rest)
    valid = broadcast_mask(groups.valid, x._array.shape)
    result = with_layout(evaluate(Softmax(False, groups), x), valid, x._pattern, x.layout)
    return moveaxis(result, 0, axis) if axis and x._pattern is None else result


def _arguments(
    function: str, data: Any, labels: Any, axis: int | tuple[int, ...], count: int | None
) -> tuple[Tensor, _Labels]:
    x = as_tensor(unlabelled(data))
    if x._pattern is not None and not is_masked(x):
        raise takes_no_sparse(f"{function}, unless masked_tensor(sparse) hides the absent entries,")
    numbers, count = bare_labels(labels, count)
    given = as_tensor(with_gaps(numbers)).to_dense()
    axes = labelled_axes(data, labels, axis, x.shape, given.shape)
    return x, _Labels(*checked_labels(given._array, given._valid, count), axes)


def _dense_groups(x: Tensor, labels: _Labels) -> tuple[Tensor, ScatteredGroups]:
    """Return `x` with the labelled axes first, as one, and its groups."""
    flat, count, axes = labels
    x = x if axes == (0,) else moveaxis(x, axes, tuple(range(len(axes))))
    x = x if len(axes) == 1 else reshape(x, (len(flat), *x.shape[len(axes) :]))
    return x, ScatteredGroups(flat, count, x._valid, x.shape[1:]).settled()


def _sparse_groups(
    x: Tensor, pattern: Pattern, labels: _Labels
) -> tuple[Partition, Array | None, Shape, Array]:
    """Group the stored entries by their place in the result.

    Also return their mask, the result's shape, and their positions among the labels.
    """
    flat, count, axes = labels
    rows = ScatteredGroups(flat, count, None, ()).settled()
    along = flat_positions([*map(pattern.coordinates, axes)], tuple(x.shape[i] for i in axes))
    kept = [i for i in range(x.ndim) if i == min(axes) or i not in axes]
    shape = checked_shape(tuple(count if i in axes else x.shape[i] for i in kept))
    places = [rows.labels[along] if i in axes else pattern.coordinates(i) for i in kept]
    valid = mask_and(x._valid, None if rows.valid is None else rows.valid[along])
    if list(axes) != sorted(axes):  # The entries would not be stored in the order of the labels.
        raise ValueError(f"For a sparse tensor, axis must rise, not {axes}; transpose the labels.")
    return Partition(math.prod(shape), flat_positions(places, shape)), valid, shape, along


def _only_end(end: str, groups: LabelGroups, x: Tensor) -> LabelGroups:
    """Return the groups with all but their "first" or "last" valid entry hidden."""
    rows = groups.reduce(f"arg{end}", x._array, -1).values
    numbers = library().arange(len(x._array)).reshape(-1, *[1] * len(groups.rest))
    return groups.under(groups.spread(rows) == numbers)
