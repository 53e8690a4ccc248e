"""Joining tensors, and splitting one into views."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor
from fastgrad.tensor.routines.arguments import part
from fastgrad.tensor.shapes import concatenate, expand_dims, moveaxis

__all__ = [
    "append",
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "block",
    "column_stack",
    "dsplit",
    "dstack",
    "hsplit",
    "hstack",
    "split",
    "unstack",
    "vsplit",
    "vstack",
]


def _widened(values: Iterable[Any], *new_axes: tuple[int, ...]) -> list[Tensor]:
    """Return the values as tensors, with the axes `new_axes[n]` added to one that has n."""
    tensors = map(own_tensor, values)
    return [expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in tensors]


def _one_or_all(tensors: list[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def atleast_1d(*arys: Any) -> Any:
    """Return each tensor, or a view of it, with one axis or more."""
    return _one_or_all(_widened(map(unlabelled, arys), (0,)))


def atleast_2d(*arys: Any) -> Any:
    """Return each tensor, or a view of it, with two axes or more. A vector becomes a row."""
    return _one_or_all(_widened(map(unlabelled, arys), (0, 1), (0,)))


def atleast_3d(*arys: Any) -> Any:
    """Return each tensor, or a view of it, with three axes or more."""
    return _one_or_all(_widened(map(unlabelled, arys), (0, 1, 2), (0, 2), (2,)))


def hstack(tup: Iterable[Any], *, dtype: DTypeLike | None = None) -> Tensor:
    """Join tensors along their second axis, or vectors end to end."""
    parts = _widened(tup, (0,))
    return concatenate(parts, 0 if parts and parts[0].ndim == 1 else 1, dtype=dtype)


def vstack(tup: Iterable[Any], *, dtype: DTypeLike | None = None) -> Tensor:
    """Join tensors along their first axis. A vector counts as a row."""
    return concatenate(_widened(tup, (0, 1), (0,)), 0, dtype=dtype)


def dstack(tup: Iterable[Any]) -> Tensor:
    """Join tensors along their third axis."""
    return concatenate(_widened(tup, (0, 1, 2), (0, 2), (2,)), 2)


def column_stack(tup: Iterable[Any]) -> Tensor:
    """Join tensors along their second axis. A vector counts as a column."""
    return concatenate(_widened(tup, (0, 1), (1,)), 1)


def block(arrays: Any) -> Tensor:
    """Join nested lists of tensors: the innermost along the last axis, and so on outwards."""
    depth, ndim = _nesting(arrays)

    def joined(nested: Any, level: int) -> Tensor:
        if level:
            return concatenate([joined(item, level - 1) for item in nested], -level)
        x = own_tensor(nested)
        return expand_dims(x, tuple(range(max(depth, ndim) - x.ndim)))

    return joined(arrays, depth) if depth else own_tensor(arrays).copy()


def _nesting(nested: Any) -> tuple[int, int]:
    """Return how deep the lists of `block` go, and the most axes that one of their items has."""
    if isinstance(nested, tuple):
        raise TypeError("block arranges its blocks by lists, and takes no tuple; use a list.")
    if not isinstance(nested, list):
        return 0, np.ndim(nested)
    if not nested:
        raise ValueError("A list of blocks cannot be empty.")
    depths, ndims = zip(*map(_nesting, nested), strict=True)
    if len(set(depths)) > 1:
        raise ValueError("Every block must be equally deep in the lists, as in [[a, b], [c]].")
    return depths[0] + 1, max(ndims)


def append(arr: Any, values: Any, axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Return a copy of `arr` with `values` after it, by default both flattened."""
    axis = named_axis(axis, dim)
    return concatenate((arr, values), axis)


def unstack(x: Any, /, *, axis: int = 0, dim: int | None = None) -> tuple[Tensor, ...]:
    """Return the slices along `axis`, without that axis: the reverse of `stack`."""
    axis = named_axis(axis, dim, 0)
    return tuple(moveaxis(x, axis, 0))


def array_split(
    ary: Any, indices_or_sections: Any, axis: int = 0, *, dim: int | None = None
) -> list[Tensor]:
    """Return the views between these positions, or that many of nearly one length."""
    axis = named_axis(axis, dim, 0)
    x = own_tensor(unlabelled(ary))
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(indices_or_sections):
        cuts = list(map(operator.index, indices_or_sections))
    elif (count := int(indices_or_sections)) > 0:
        length, longer = divmod(x.shape[axis], count)
        cuts = [i * length + min(i, longer) for i in range(1, count)]
    else:
        raise ValueError(f"The number of sections must be positive, got {count}.")
    return [part(x, axis, *ends) for ends in itertools.pairwise([None, *cuts, None])]


def split(
    ary: Any, indices_or_sections: Any, axis: int = 0, *, dim: int | None = None
) -> list[Tensor]:
    """Return the views between these positions, or that many of one length."""
    axis = named_axis(axis, dim, 0)
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape[axis] != parts[-1].shape[axis]:
        raise ValueError(
            f"{len(parts)} sections do not give an equal division of this axis; use array_split."
        )
    return parts


def hsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    """Return `split` along the second axis, or along a vector's only one."""
    return split(ary, indices_or_sections, 1 if np.ndim(ary) > 1 else 0)


def vsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    """Return `split` along the first of two or more axes."""
    if np.ndim(ary) < 2:
        raise ValueError("vsplit needs two axes or more; use split for a vector.")
    return split(ary, indices_or_sections, 0)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    """Return `split` along the third axis."""
    return split(ary, indices_or_sections, 2)
