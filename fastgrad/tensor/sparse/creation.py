"""Making sparse tensors from indices, which are checked and put in order."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import checked_dtype, to_library
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.gather import index_dtype
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern, checked_shape, flat_positions
from fastgrad.ops.elementwise import cast
from fastgrad.tensor.dispatch import bare_array, evaluate, plain_tensor, summarized
from fastgrad.tensor.layouts.lookup import placed
from fastgrad.tensor.shapes import as_lengths
from fastgrad.tensor.sparse.classes import SparseTensor

__all__ = ["sparse_coo_tensor", "sparse_csr_tensor"]


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    shape: Any = None,
    dtype: DTypeLike | None = None,
    *,
    size: Any = None,
    requires_grad: bool = False,
) -> SparseTensor:
    """Return the COO tensor with `values[i]` at `indices[:, i]`, differentiably.

    Entries are copied and sorted. Those at one place are added, or for booleans joined by `or`.
    """
    shape, indices = _shape(shape, size), _integers(indices, "indices")
    values = _values(values, dtype, scalar=not shape)
    if not indices.size and not (shape and len(values)):  # An empty list has no rank to speak of.
        indices = indices.reshape(len(shape), len(values))
    if indices.shape != (len(shape), len(values)):
        raise ValueError(
            f"indices must have shape {(len(shape), len(values))}, a row for each axis and a "
            f"column for each value, but has shape {indices.shape}."
        )
    for axis, n in enumerate(shape):
        _check_bounds(indices[axis], n, f"indices[{axis}, {{}}]", f"axis {axis}")
    rows = [along.astype(np.int64, copy=False) for along in indices]
    positions = flat_positions(rows, shape) if shape else library().zeros(len(values), np.int64)
    return _canonical(shape, positions, values, "sparse_coo", requires_grad)


def sparse_csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    shape: Any = None,
    dtype: DTypeLike | None = None,
    *,
    size: Any = None,
    requires_grad: bool = False,
) -> SparseTensor:
    """Return the CSR matrix whose row i has entries `crow_indices[i]` to `crow_indices[i + 1]`.

    Like `sparse_coo_tensor`, this copies, sorts and merges, differentiably.
    """
    shape, values = _shape(shape, size), _values(values, dtype)
    if len(shape) != 2:
        raise ValueError(f"CSR is for matrices, but the shape is {shape}; use sparse_coo_tensor.")
    offsets = _integers(crow_indices, "crow_indices")
    columns = _integers(col_indices, "col_indices")
    if columns.shape != values.shape:
        raise ValueError(f"col_indices has shape {columns.shape}, but values has {values.shape}.")
    _check_offsets(offsets, shape[0], len(values))
    _check_bounds(columns, shape[1], "col_indices[{}]", "the columns")
    offsets, columns = offsets.astype(np.int64), columns.astype(index_dtype(shape[1]))
    pattern = Pattern.from_rows(shape, offsets, columns)
    rising = library().ones(len(values) + 1, bool)
    rising[1:-1] = columns[1:] > columns[:-1]
    rising[offsets] = True
    if rising.all():
        return _finished(values, pattern, "sparse_csr", requires_grad)
    return _canonical(shape, pattern.positions, values, "sparse_csr", requires_grad)


def from_scipy(array: Any) -> SparseTensor:
    """Return a copy of a SciPy sparse array or matrix: COO if it is that, else CSR."""
    if array.format == "coo" or array.ndim != 2:
        array = array.tocoo()
        return sparse_coo_tensor(np.stack(array.coords), array.data, array.shape)
    array = array.tocsr()
    used = slice(array.indptr[-1])  # SciPy may keep spare room after the entries.
    return sparse_csr_tensor(array.indptr, array.indices[used], array.data[used], array.shape)


def _canonical(
    shape: Shape, positions: Array, values: Any, layout: str, requires_grad: bool
) -> SparseTensor:
    if not (positions[1:] > positions[:-1]).all():
        places, positions = Partition(int(positions.max()) + 1, positions).occupied
        statistic = "any" if values.dtype == bool else "sum"
        _, merged = summarized(statistic, LabelGroups(places), values)
        values = evaluate(cast(values.dtype, "C"), merged)
    return _finished(values, Pattern.from_positions(shape, positions), layout, requires_grad)


def _finished(values: Any, pattern: Pattern, layout: str, requires_grad: bool) -> SparseTensor:
    result: Any = placed(values, pattern, layout)
    return result.requires_grad_() if requires_grad else result


def _shape(shape: Any, size: Any) -> Shape:
    if (shape is None) == (size is None):
        raise TypeError("Give the shape once: as shape, or in its other spelling, size.")
    return checked_shape(as_lengths(size if shape is None else shape))


def _values(values: Any, dtype: DTypeLike | None, scalar: bool = False) -> Any:
    """Return a differentiable copy of the values, which must be a vector."""
    values = plain_tensor(values, "A sparse tensor's constructor")
    values = values.reshape(1) if scalar and not values.ndim else values
    if values.ndim != 1:
        raise ValueError(f"values must have one axis, but has shape {values.shape}.")
    return evaluate(cast(values.dtype if dtype is None else checked_dtype(dtype), "C"), values)


def _integers(indices: Any, name: str) -> Array:
    try:
        array = bare_array(indices, name)
    except (TypeError, ValueError) as error:  # For huge integers, and for ragged lists.
        raise ValueError(f"{name} must be an array of 64-bit integers: {error}") from None
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"{name} must hold integers, but has dtype {array.dtype}.")
    return to_library(array if array.size else array.astype(np.int64), library())


def _check_bounds(indices: Array, n: int, entry: str, what: str) -> None:
    if indices.size and not 0 <= int(indices.min()) <= int(indices.max()) < n:
        bad = int((indices.argmin if int(indices.min()) < 0 else indices.argmax)())
        raise ValueError(
            f"{entry.format(bad)} is {int(indices[bad])}, which is out of bounds for {what}, of "
            f"length {n}. Indices count from 0, and none may be negative."
        )


def _check_offsets(offsets: Array, rows: int, nnz: int) -> None:
    if offsets.shape != (rows + 1,):
        raise ValueError(
            f"crow_indices must have shape ({rows + 1},), one more than there are rows, but has "
            f"shape {offsets.shape}."
        )
    for place, wanted in ((0, 0), (rows, nnz)):
        if int(offsets[place]) != wanted:
            raise ValueError(
                f"crow_indices[{place}] is {int(offsets[place])}, but the row pointers must run "
                f"from 0 to the number of values, {nnz}."
            )
    if (falls := offsets[1:] < offsets[:-1]).any():
        bad = int(falls.argmax()) + 1
        raise ValueError(
            f"crow_indices[{bad}] is {int(offsets[bad])}, after {int(offsets[bad - 1])}; the row "
            "pointers must never fall."
        )
