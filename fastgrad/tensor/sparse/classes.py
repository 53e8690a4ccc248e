"""SparseTensor, and MaskedTensor in a sparse layout."""

import math
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from fastgrad.autograd.node import Node
from fastgrad.backend import Array, Shape, imported
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.dense import Groups
from fastgrad.backend.groups.sparse import SparseAxisGroups, ZeroFilledGroups
from fastgrad.backend.launch.gather import put
from fastgrad.backend.layout.masks import mask_and
from fastgrad.backend.sparse.pattern import Pattern, RowPattern
from fastgrad.ops.base import Op, takes_no_sparse
from fastgrad.ops.elementwise import Elementwise, cast
from fastgrad.ops.movement import Concatenate, Stack
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import as_tensor, evaluate, is_sparse, view_through
from fastgrad.tensor.layouts.elementwise import elementwise
from fastgrad.tensor.layouts.lookup import as_operand
from fastgrad.tensor.layouts.movement import concatenate
from fastgrad.tensor.masked import MaskedTensor
from fastgrad.tensor.shapes import expand_dims


class Sparse(Tensor):
    """The base of SparseTensor and SparseMaskedTensor. `data` lists the stored values."""

    _pattern: Pattern
    _from_scipy: Any  # For `dispatch`, which meets SciPy's arrays before this class exists.

    @property
    def shape(self) -> Shape:
        return self._pattern.shape

    @property
    def ndim(self) -> int:
        return len(self._pattern.shape)

    @property
    def size(self) -> int:
        return math.prod(self._pattern.shape)

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self._pattern.nnz

    def values(self) -> Tensor:
        """Return the stored values in C order, as a plain, differentiable view."""
        return view_through(self, self._valid)

    def with_values(self, values: Any) -> Tensor:
        """Return a differentiable copy of `values`, with this tensor's places and mask."""
        values = as_tensor(values)
        if values.shape != (self.nnz,) or is_sparse(values):
            raise ValueError(
                f"values must be strided and have shape ({self.nnz},), one for each stored entry, "
                f"but is {values.layout} of shape {values.shape}."
            )
        copy = evaluate(cast(values.dtype, "C"), values)
        return with_layout(copy, mask_and(self._valid, values._valid), self._pattern, self.layout)

    def indices(self) -> Tensor:
        """Return the stored entries' coordinates, as int64 of shape (ndim, nnz)."""
        indices = library().empty((self.ndim, self.nnz), np.int64)
        for axis in range(self.ndim):
            indices[axis] = self._pattern.coordinates(axis)
        return wrap(indices)

    def crow_indices(self) -> Tensor:
        """Return the entry at which each row of a CSR matrix starts, and then `nnz`."""
        self._require_csr("crow_indices")
        return wrap(self._pattern.by((0,)).offsets.astype(np.int64))

    def col_indices(self) -> Tensor:
        """Return the column of each entry of a CSR matrix."""
        self._require_csr("col_indices")
        return wrap(self._pattern.coordinates(1).astype(np.int64))

    def _require_csr(self, method: str) -> None:
        if self.layout != "sparse_csr":
            raise TypeError(f"{method} is for the CSR layout; use indices(), or to_sparse_csr().")

    def coalesce(self) -> Self:
        """Return this tensor: its entries are always sorted and distinct."""
        return self

    def to_scipy(self) -> Any:
        """Return an untracked copy of the valid entries, as a SciPy COO or CSR array.

        SciPy has no float16, which becomes float32.
        """
        self._check_convertible()
        if not self.ndim:
            raise ValueError("SciPy has no sparse arrays without axes; use to_dense().")
        valid = slice(None) if self._valid is None else to_host(self._valid)
        values = to_host(self._array)[valid].astype(np.float32 if self.dtype == "e" else self.dtype)
        indices = self.indices().numpy()[:, valid].copy()
        result = imported("scipy.sparse").coo_array((values, indices), self.shape)
        return result.tocsr() if self.layout == "sparse_csr" else result

    def is_contiguous(self) -> NoReturn:
        """Raise ValueError: there are no strides to speak of."""
        kind = "SparseTensors" if self._valid is None else "MaskedTensors with sparse data"
        raise ValueError(f"{kind} do not have is_contiguous; use to_dense().")

    def numpy(self) -> NoReturn:
        """Raise TypeError: an array of the dense shape is made only on request."""
        dense = "to_dense()" if self._valid is None else "filled(value)"
        raise TypeError(f"A sparse tensor is no plain array; use {dense} or to_scipy().")

    def _values(self) -> NDArray[Any]:
        if self.size != 1:
            raise ValueError(f"Only a tensor with one entry is a scalar; this has {self.size}.")
        return self.to_dense()._values()

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def _enter(self) -> Node | None:
        return as_operand(self, super()._enter())

    def _apply(self, op: Op, operands: list[Any]) -> Tensor:
        """Run an operation that has a sparse operand. `dispatch.apply` hands those over to this."""
        if isinstance(op, Elementwise):
            return elementwise(op, operands)
        if isinstance(op, Stack):
            if len({part.shape for part in map(as_tensor, operands)}) > 1:
                raise ValueError("All tensors must have the same shape to be stacked.")
            return concatenate([expand_dims(part, op.axis) for part in operands], op.axis)
        if isinstance(op, Concatenate):
            return concatenate(operands, op.axis)
        raise takes_no_sparse(op.name)

    def _groups(self, axes: Shape, keepdims: bool) -> Groups:
        kind = ZeroFilledGroups if self._valid is None else SparseAxisGroups
        return kind(self._pattern, axes, keepdims, self._valid)

    def _as_rows(self) -> tuple[Array, Array]:
        """Return the numbers of the rows that have entries, and those rows in dense form."""
        if isinstance(pattern := self._pattern, RowPattern):
            return pattern.rows, self._array.reshape(pattern.rows.shape + pattern.shape[1:])
        rows, numbers = self._pattern.by((0,)).occupied
        width = math.prod(self.shape[1:])
        places = rows.labels.astype(np.int64) * width + self._pattern.positions % max(width, 1)
        values = put(self._array, places, library().zeros(rows.count * width, self.dtype))
        return numbers.astype(np.int64), values.reshape(rows.count, *self.shape[1:])


class SparseTensor(Sparse):
    """A tensor that stores only some entries, in the COO or the CSR layout. The others are zero.

    Its gradient has the same sparsity pattern. Make one with `sparse_coo_tensor`,
    `sparse_csr_tensor`, `to_sparse` or, from a SciPy array, `asarray`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make one with sparse_coo_tensor, sparse_csr_tensor or asarray.")


class SparseMaskedTensor(Sparse, MaskedTensor):
    """A MaskedTensor in which the entries that are not stored are hidden."""
