"""Reductions and softmax over the entries that share a label."""

import math
import operator
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.sparse import SparseGroups
from fastgrad.backend.layout.axes import degrees_of_freedom, named_axis
from fastgrad.backend.layout.masks import broadcast_mask, is_surely_full, mask_and
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern, checked_shape, flat_positions
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.scans import Softmax
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import as_tensor, evaluate, is_masked, summarized, with_gaps
from fastgrad.tensor.reducing import reduced
from fastgrad.tensor.shapes import moveaxis

__all__ = ["group_reduce", "group_softmax"]

_OPERATIONS = ("sum", "mean", "max", "min", "var", "std", "count")


def group_reduce(
    x: Any,
    labels: Any,
    op: Literal["sum", "mean", "max", "min", "var", "std", "count"],
    *,
    num_groups: int | None = None,
    axis: int = 0,
    ddof: float = 0,
    dim: int | None = None,
) -> Tensor:
    """Reduce the positions along `axis` that share a label, so that `axis` lists the groups.

    Labels run from 0 to `num_groups - 1`, by default to the largest. Label -1 is skipped, and so
    is a hidden one. The result is a MaskedTensor that hides empty groups; a count is plain.
    """
    axis = named_axis(axis, dim, 0)
    if op not in _OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(_OPERATIONS)}, got {op!r}.")
    if degrees_of_freedom(ddof, None) and op not in ("var", "std"):
        raise TypeError(f'ddof is for "var" and "std", but op is {op!r}.')
    x, axis = _entries(x, axis, "group_reduce")
    labels, used, count = _labels(labels, x.shape[axis], num_groups)
    if not count:  # The skipped positions need a group to be hidden in.
        result = group_reduce(x, labels - 1, op, num_groups=1, axis=axis)
        return moveaxis(moveaxis(result, axis, 0)[:0], 0, axis)
    if x._pattern is None:
        x, groups = _dense_groups(x, axis, Partition(count, labels), used)
    else:
        places, valid, shape = _sparse_groups(x, x._pattern, axis, labels, used, count)
        groups = SparseGroups(places, valid, shape, sparse=len(shape) > 1)
    if op == "count":
        result = with_layout(wrap(groups.counts(x._array)), None, groups.pattern)
    else:
        result = reduced(*summarized(op, groups, x, 0, ddof), masked=True)
    return moveaxis(result, 0, axis) if axis and x._pattern is None else result


def group_softmax(x: Any, labels: Any, *, axis: int = 0, dim: int | None = None) -> Tensor:
    """Return the softmax among the positions along `axis` that share a label, as a MaskedTensor.

    Positions whose label is -1, or hidden, are hidden.
    """
    axis = named_axis(axis, dim, 0)
    x, axis = _entries(x, axis, "group_softmax")
    labels, used, count = _labels(labels, x.shape[axis], None)
    count = max(count, 1)
    if x._pattern is None:
        x, groups = _dense_groups(x, axis, Partition(count, labels).economical(), used)
    else:
        places, valid, _ = _sparse_groups(x, x._pattern, axis, labels, used, count)
        groups = LabelGroups(places.economical(), valid)
    valid = broadcast_mask(groups.valid, x._array.shape)
    result = with_layout(evaluate(Softmax(False, groups), x), valid, x._pattern, x.layout)
    return moveaxis(result, 0, axis) if axis and x._pattern is None else result


def _entries(x: Any, axis: int, function: str) -> tuple[Tensor, int]:
    x = as_tensor(unlabelled(x))
    if x._pattern is not None and not is_masked(x):
        raise takes_no_sparse(f"{function}, unless masked_tensor(sparse) hides the absent entries,")
    return x, normalize_axis_index(axis, x.ndim)


def _labels(labels: Any, n: int, count: int | None) -> tuple[Array, Array | None, int]:
    """Return the labels clipped into range, a mask of those not skipped, and the group count."""
    given = as_tensor(with_gaps(unlabelled(labels))).to_dense()
    if given.dtype.kind not in "iu" and given.size:
        raise TypeError(
            f"labels must be integers, but are {given.dtype}; number them with "
            "pandas.factorize(labels)[0], which gives -1 to the missing ones."
        )
    if given.shape != (n,):
        raise ValueError(
            f"labels must have shape ({n},), one for each position, not {given.shape}."
        )
    values = given._array if given._valid is None else np.where(given._valid, given._array, 0)
    if count is None:
        count = max(int(values.max()) + 1, 0) if n else 0
    elif (count := operator.index(count)) < 0:
        raise ValueError(f"num_groups cannot be negative, got {count}.")
    checks.in_range(values, -1, count, f"a label among {count} groups")
    used = mask_and(given._valid, library().asarray(values >= 0))
    labels = np.clip(values.astype(np.int64), 0, max(count - 1, 0))
    return labels, None if is_surely_full(used) else used, count


def _dense_groups(
    x: Tensor, axis: int, partition: Partition, used: Array | None
) -> tuple[Tensor, LabelGroups]:
    """Return `x` with `axis` first, and its groups."""
    x = moveaxis(x, axis, 0) if axis else x
    if used is not None:
        used = broadcast_mask(used.reshape(-1, *[1] * (x.ndim - 1)), x.shape)
    return x, LabelGroups(partition, mask_and(x._valid, used), x.shape[1:])


def _sparse_groups(
    x: Tensor, pattern: Pattern, axis: int, labels: Array, used: Array | None, count: int
) -> tuple[Partition, Array | None, Shape]:
    """Return the stored entries grouped by result position, their mask, and the result's shape."""
    shape = checked_shape((*x.shape[:axis], count, *x.shape[axis + 1 :]))
    along = pattern.coordinates(axis)
    places = [labels[along] if i == axis else pattern.coordinates(i) for i in range(x.ndim)]
    valid = mask_and(x._valid, None if used is None else used[along])
    return Partition(math.prod(shape), flat_positions(places, shape)), valid, shape
