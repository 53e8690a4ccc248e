"""A tensor's operators and ndarray-like methods: other spellings of fastgrad's functions."""

import builtins
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend.device.arrays import SCALAR_TYPES, to_backend
from fastgrad.backend.device.gate import PLAIN_TYPES, is_matrix
from fastgrad.backend.layout.axes import broadcasts, named_axis
from fastgrad.ops import ufuncs as ops
from fastgrad.ops.base import Op
from fastgrad.ops.elementwise import where as choose
from fastgrad.tensor import elementwise, indexing, products, reductions, shapes
from fastgrad.tensor.attributes import Attributes
from fastgrad.tensor.core import Tensor, with_layout
from fastgrad.tensor.dispatch import apply, as_tensor, evaluate, plain_tensor, zero_filled
from fastgrad.tensor.interchange import Interchange
from fastgrad.tensor.layouts.lookup import at
from fastgrad.tensor.routines import picking, repeating, sorting, triangles
from fastgrad.tensor.spellings import Spellings
from fastgrad.tensor.writes import write, write_out

Operator = Callable[[Any, Any], Tensor]


def _unary(op: Op) -> Callable[[Any], Tensor]:
    return lambda self: apply(op, self)


def _binary(op: Op) -> Operator:
    return lambda self, other: apply(op, self, other)


def _arithmetic(forward: Operator) -> tuple[Operator, Operator, Operator]:
    """Return an operator with its reflected and its in-place form."""
    return (
        forward,
        lambda self, other: forward(other, self),
        lambda self, other: write_out(forward(self, other), self),
    )


def _equality(op: Op) -> Callable[[Any, Any], Any]:
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else apply(op, self, other)
    )


def _times(a: Any, b: Any) -> Tensor:
    if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
        for matrix in filter(is_matrix, (a, b)):
            raise TypeError(
                f"For a {type(matrix).__name__}, * is the matrix product, but for a tensor it is "
                "not. Write @, or np.multiply."
            )
    return apply(ops.multiply, a, b)


def _power(base: Any, exponent: Any) -> Tensor:
    if type(exponent) in (int, float) and exponent == 2 and base.dtype.kind == "f":
        return apply(ops.square, base)
    return apply(ops.power, base, exponent)


class Methods(Attributes, Interchange, Spellings):
    """What `attach` gives to Tensor."""

    __add__, __radd__, __iadd__ = _arithmetic(_binary(ops.add))
    __sub__, __rsub__, __isub__ = _arithmetic(_binary(ops.subtract))
    __mul__, __rmul__, __imul__ = _arithmetic(_times)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(_binary(ops.divide))
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(_binary(ops.floor_divide))
    __mod__, __rmod__, __imod__ = _arithmetic(_binary(ops.remainder))
    __pow__, __rpow__, __ipow__ = _arithmetic(_power)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(products.matmul)
    __and__, __rand__, __iand__ = _arithmetic(_binary(ops.bitwise_and))
    __or__, __ror__, __ior__ = _arithmetic(_binary(ops.bitwise_or))
    __xor__, __rxor__, __ixor__ = _arithmetic(_binary(ops.bitwise_xor))
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(_binary(ops.left_shift))
    __rshift__, __rrshift__, __irshift__ = _arithmetic(_binary(ops.right_shift))
    __divmod__ = elementwise.divmod
    __lt__, __le__ = _binary(ops.less), _binary(ops.less_equal)
    __gt__, __ge__ = _binary(ops.greater), _binary(ops.greater_equal)
    __eq__, __ne__ = _equality(ops.equal), _equality(ops.not_equal)
    __neg__, __pos__ = _unary(ops.negative), _unary(ops.positive)
    __abs__, __invert__ = _unary(ops.absolute), _unary(ops.invert)
    __getitem__, __setitem__ = indexing.getitem, indexing.setitem

    __round__, dot = elementwise.round, products.dot

    sum, prod, count = reductions.sum, reductions.prod, reductions.count
    mean, var, std, norm = reductions.mean, reductions.var, reductions.std, reductions.norm
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    amax, amin = max, min
    all, any = reductions.all, reductions.any
    median, quantile = reductions.median, reductions.quantile
    cumsum, cumprod, logsumexp = reductions.cumsum, reductions.cumprod, reductions.logsumexp
    softmax, log_softmax = reductions.softmax, reductions.log_softmax

    astype, ravel, diagonal = shapes.astype, shapes.ravel, shapes.diagonal
    squeeze, swapaxes = shapes.squeeze, shapes.swapaxes
    take, trace, repeat = picking.take, triangles.trace, repeating.repeat
    argsort, nonzero = sorting.argsort, picking.nonzero

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return elementwise.divmod(other, self)

    @property
    def real(self) -> Tensor:
        """This very tensor, as no dtype is complex."""
        return shapes.real(self)

    @property
    def imag(self) -> Tensor:
        """Untracked zeros, as no dtype is complex."""
        return shapes.imag(self)

    @property
    def itemsize(self: Any) -> int:
        """The number of bytes that an entry takes."""
        return self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        """The view with the axes reversed."""
        return shapes.transpose(self)

    @property
    def mT(self) -> Tensor:
        """The view with the last two axes swapped."""
        return shapes.matrix_transpose(self)

    def transpose(self, *axes: Any) -> Tensor:
        """Return the view with its axes in this order, by default reversed."""
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, order: shapes.Order = "C") -> Tensor:
        """Return the entries in another shape: a view where NumPy's is one, else a copy."""
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def flatten(self, order: shapes.Order = "C") -> Tensor:
        """Return a copy with one axis."""
        return shapes.flatten(self, order)

    def copy(self, order: str = "C") -> Tensor:
        """Return a differentiable copy."""
        return shapes.copy(self, order)

    clone = copy

    def sort(
        self: Any,
        axis: int = -1,
        kind: str | None = None,
        order: None = None,
        *,
        stable: builtins.bool | None = None,
        dim: int | None = None,
    ) -> None:
        """Sort along `axis`, in place."""
        axis = named_axis(axis, dim, -1)
        write(self, sorting.sort(self, operator.index(axis), kind, order, stable=stable))

    def searchsorted(self: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
        """Return, as a host array, where each of `v` would go in this rising vector."""
        return np.searchsorted(self, v, side, sorter)

    def fill(self: Any, value: Any) -> None:
        """Assign `value` to every entry."""
        write(self, value)

    def masked_fill(self: Any, mask: Any, value: Any) -> Tensor:
        """Return a copy with `value` where `mask` holds. Hidden entries stay hidden."""
        mask = as_tensor(mask)
        if mask.dtype != np.bool_:
            raise TypeError(f"mask must be boolean, but is {mask.dtype}.")
        if not broadcasts(mask.shape, self.shape):
            raise ValueError(f"A mask of shape {mask.shape} does not fit {self.shape}.")
        if type(value) in SCALAR_TYPES:  # Unlike an array, a number that does not fit is refused.
            value = to_backend(np.asarray(value).item(), self.dtype)
        value, pattern = plain_tensor(value, "masked_fill").astype(self.dtype), self._pattern
        if self._valid is None:  # Absent zeros may be filled too, so the result is dense.
            return elementwise.where(zero_filled(mask.to_dense()), value, self.to_dense())
        mask, value = (x.to_dense() if pattern is None else at(x, pattern) for x in (mask, value))
        filled = evaluate(choose, zero_filled(mask)._array, value, self)
        return with_layout(filled, self._valid, pattern, self.layout)

    def masked_fill_(self: Any, mask: Any, value: Any) -> Tensor:
        """Write `masked_fill` to this tensor, and return it."""
        return write_out(self.masked_fill(mask, value), self)

    def expand_as(self, other: Any) -> Tensor:
        """Return the read-only view that is stretched to the shape of `other`."""
        return shapes.broadcast_to(self, np.shape(other))

    def dim(self: Any) -> int:
        """Return `ndim`."""
        return self.ndim

    def numel(self: Any) -> int:
        """Return `size`, the number of entries."""
        return self.size

    def to(self, dtype: DTypeLike) -> Tensor:
        """Return this tensor if it has that dtype, else `astype(dtype)`."""
        return shapes.astype(self, dtype, copy=False)

    def bool(self) -> Tensor:
        """Return whether each entry is not zero."""
        return self.to(np.bool_)


def attach() -> None:
    """Copy these methods onto Tensor. It cannot inherit them, as their modules import it."""
    for part in (Spellings, Attributes, Interchange, Methods):
        for name, member in vars(part).items():
            if callable(member) or isinstance(member, property):
                setattr(Tensor, name, member)
