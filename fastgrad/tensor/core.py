"""The Tensor class."""

from __future__ import annotations

import itertools
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.autograd import sharing
from fastgrad.autograd.mode import mode, no_grad
from fastgrad.autograd.variable import Variable, new_untracked
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import read_only, to_host
from fastgrad.backend.launch.groups import AxisGroups, Groups
from fastgrad.backend.layout.memory import is_same_view
from fastgrad.ops.base import Op
from fastgrad.tensor import creation, dispatch, gradients, printing, protocols
from fastgrad.tensor.layouts import lookup
from fastgrad.tensor.methods import Methods
from fastgrad.tensor.writes import write

_serial_numbers = itertools.count()

_WAYS_TO_KEEP_IT = (
    "To keep it, build arrays with fg.array([t, u]), fill np.zeros(n, like=t), wrap the other "
    "operand in fg.asarray(other), and call NumPy's functions instead of math's. If no gradient "
    "is wanted"
)


class Tensor(Variable, Methods):
    """An array that can record how it was computed, in order to give gradients.

    It follows NumPy in dtypes, broadcasting, indexing and views, and NumPy's functions work on it.
    Make one with `tensor` or `asarray`.
    """

    _base: Tensor | None
    _grad: Tensor | None
    _name: str | None = None
    _layout = "strided"
    _unrounded: Array | None = None  # Of a float16 gradient that several passes added to.
    _origin: tuple[Any, Any] = None, None  # See `lookup.to_sparse`.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return new_untracked(cls, None)

    def __init__(
        self,
        data: Any,
        dtype: DTypeLike | None = None,
        *,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        self._array = dispatch.plain_tensor(
            creation.tensor(data, dtype), type(self).__name__
        )._array
        self._name = name
        self.requires_grad = requires_grad

    def _sibling(self, data: Array, cover: Array | None = None) -> Tensor:
        """Return an untracked tensor with this one's pattern, and its mask or else `cover`."""
        valid = cover if self._valid is None else self._valid
        return dispatch.with_layout(dispatch.wrap(data), valid, self._pattern, self._layout)

    def _is_plain(self) -> bool:
        return self._valid is None and self._pattern is None

    def _applying(self, op: Op) -> Tensor:
        return dispatch.apply(op, self)

    def _groups(self, axes: Shape, keepdims: bool) -> Groups:
        """Return the entries as a reduction over `axes` sees them."""
        return AxisGroups(self._array.shape, axes, keepdims, self._valid)

    if TYPE_CHECKING:  # A result is masked or sparse if its operands are, which no type can say.

        def filled(self, value: Any) -> Tensor: ...
        def keep(self, condition: Any) -> Tensor: ...
        def get_data(self) -> Tensor: ...
        def get_mask(self) -> Tensor: ...
        def to_numpy_ma(self) -> np.ma.MaskedArray[Any, Any]: ...
        def values(self) -> Tensor: ...
        def indices(self) -> Tensor: ...
        def crow_indices(self) -> Tensor: ...
        def col_indices(self) -> Tensor: ...
        def with_values(self, values: Any) -> Tensor: ...
        def coalesce(self) -> Self: ...
        def to_scipy(self) -> Any: ...
        @property
        def nnz(self) -> int: ...

        grad_sample: Any  # Left by an ExpandedWeight.

    # What it holds.

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        shape: Shape = self._array.shape
        return shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._array.shape)

    @property
    def size(self) -> int:
        """The number of entries."""
        return int(self._array.size)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the entries."""
        dtype: np.dtype[Any] = self._array.dtype
        return dtype

    @property
    def nbytes(self) -> int:
        """The number of bytes that the stored values take."""
        return int(self._array.size) * self.dtype.itemsize

    @property
    def layout(self) -> str:
        """How the entries are stored: "strided", "sparse_coo" or "sparse_csr"."""
        return self._layout

    @property
    def name(self) -> str:
        """The name that it was given, or a unique generated one."""
        if self._name is None:
            self._name = f"tensor_{next(_serial_numbers)}"
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @property
    def data(self) -> Array:
        """The backend's own array. A write through it changes nothing that backward needs.

        Assigning to it, as `w.data -= step` does, counts as a write under `no_grad`.
        """
        if mode.private and self._holds_state():  # A write must be refused before it lands.
            mode.lent.append((self._array, copy := self._array.copy()))
            return copy
        return sharing.exposed(self._array, self._registered())

    @data.setter
    def data(self, values: Any) -> None:
        if type(values) is type(self._array) and is_same_view(values, self._array):
            self._shared_storage().count_write()  # `-=` has written already.
            return
        with no_grad():
            target = self if self._pattern is None else dispatch.view_through(self, None)
            write(target, _of_shape(values, target.shape, "data"))

    @property
    def base(self) -> Tensor | None:
        """The tensor that owns this view's memory, or None if this is no view."""
        return self._base

    @property
    def inplace_version(self) -> int:
        """How many times this tensor's memory has been written, through any tensor on it."""
        return 0 if self._storage is None else self._storage.version

    def is_contiguous(self) -> bool:
        """Return whether the entries lie in C order with no gaps."""
        return bool(self._array.flags.c_contiguous)

    def contiguous(self) -> Tensor:
        """Return this tensor if it is contiguous, else a differentiable copy that is."""
        return self if self.is_contiguous() else self.copy()

    # Other layouts, all reached differentiably.

    def to_dense(self) -> Tensor:
        """Return the tensor in the strided layout: itself, if it is."""
        return lookup.to_dense(self)

    def to_sparse(self) -> Any:
        """Return the tensor in the COO layout, storing its valid entries or else its non-zeros."""
        return lookup.to_sparse(self, "sparse_coo")

    to_sparse_coo = to_sparse

    def to_sparse_csr(self) -> Any:
        """Return the matrix in the CSR layout, storing what `to_sparse` does."""
        return lookup.to_sparse(self, "sparse_csr")

    def sparse_mask(self, mask: Any) -> Any:
        """Return the values at all the places that a sparse `mask` stores, in its layout."""
        return lookup.sparse_mask(self, dispatch.as_tensor(mask))

    # Tracking.

    @property
    def requires_grad(self) -> bool:
        """Whether it is tracked. Setting this makes a leaf; clearing it cuts the history."""
        return self._is_tracked()

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        if flag:
            self._start_tracking()
        elif self._is_tracked():
            self._stop_tracking()

    def requires_grad_(self, flag: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = flag
        return self

    @property
    def stop_gradient(self) -> bool:
        """The inverse of `requires_grad`."""
        return not self.requires_grad

    @stop_gradient.setter
    def stop_gradient(self, flag: bool) -> None:
        self.requires_grad = not flag

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made it."""
        node = self._history()
        return node is None or node.op is None

    def detach(self) -> Tensor:
        """Return an untracked tensor with this one's memory, name and version counter."""
        detached = self._sibling(self._array.view())
        detached._become_base_beside(self)
        detached._name = self.name
        return detached

    # Gradients.

    def backward(
        self, grad: Any = None, *, retain_graph: bool = False, retain_grads: bool = False
    ) -> None:
        """Add the gradient of `(self * grad).sum()` to the `.grad` of each leaf behind it.

        `grad` defaults to ones. The graph is freed unless `retain_graph` is set. This tensor keeps
        its own gradient, and with `retain_grads` so does every other in the graph, until it next
        enters a recorded computation.
        """
        gradients.backward(self, grad, retain_graph, retain_grads)

    _receive, _current_grad = gradients.receive, gradients.current

    def retain_grads(self) -> None:
        """Make this tensor, or a view's base, accumulate its gradient as a leaf does."""
        if not self._is_tracked():
            raise RuntimeError("An untracked tensor gets no gradient; set requires_grad first.")
        self._grad_holder()._accumulates = True

    @property
    def grad(self) -> Tensor | None:
        """The gradient, as an untracked tensor. A view's is that same view of its base's."""
        grad = self._current_grad()
        if grad is None and self._is_tracked() and not self._grad_holder()._accumulates:
            warnings.warn(
                "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed. Its "
                ".grad is None unless you call retain_grads() on it before backward, or pass "
                "retain_grads=True to backward.",
                stacklevel=2,
            )
        return grad

    @grad.setter
    def grad(self, values: Any) -> None:
        if values is None:
            self._grad_holder()._grad = None
        elif values is not self._grad:  # `t.grad *= 2` hands the same tensor back.
            gradients.assign(self, _of_shape(values, self.shape, "grad"))

    def gradient(self) -> NDArray[Any] | None:
        """Return a copy of the gradient as a dense host array, or None. This never warns."""
        grad = self._current_grad()
        if grad is None:
            return None
        return np.array(to_host(dispatch.zero_filled(grad.to_dense())._array))

    # Plain conversion, which gives untracked values.

    def _check_convertible(self, *, implicitly: bool = False) -> None:
        if mode.differentiating and mode.recording and self._is_tracked():
            raise TypeError(
                "Converting a tracked tensor inside a function that grad is differentiating would "
                f"lose its gradient. {_WAYS_TO_KEEP_IT}, say so with detach()."
            )
        if implicitly and self._loses_gradient() and not _called_by_an_assertion():
            raise TypeError(
                "Converting a tracked tensor to plain values would lose its gradient. "
                f"{_WAYS_TO_KEEP_IT}, say so with detach() or item()."
            )

    def _values(self) -> NDArray[Any]:
        self._check_convertible()
        return to_host(self._array)

    def numpy(self) -> NDArray[Any]:
        """Return the values as a read-only host array, which on the CPU shares their memory."""
        values = self._values()
        if values is self._array:
            self._registered()
        return read_only(values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        values = self.numpy()
        self._check_convertible(implicitly=True)
        return np.array(values, dtype, copy=copy)

    def item(self) -> Any:
        """Return the only entry as a Python scalar."""
        return self._values().item()

    def tolist(self) -> Any:
        """Return the values as nested lists of Python scalars."""
        return self.numpy().tolist()

    def __float__(self) -> float:
        self._check_convertible(implicitly=True)
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError("Only a 0-d integer tensor can stand for an integer.")
        return operator.index(self.item())

    def __bool__(self) -> bool:
        with no_grad():  # A branch has no gradient to lose.
            return bool(self._values())

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    __hash__ = object.__hash__
    __repr__ = printing.to_repr
    __str__ = printing.to_str
    __format__ = printing.to_format

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        if not self.is_leaf:
            raise RuntimeError("Copying or pickling would lose this tensor's history; detach() it.")
        mask = None if self._valid is None else to_host(self._valid)
        places = None
        if (pattern := self._pattern) is not None:
            places = pattern.shape, to_host(pattern.positions), self._layout
        state = to_host(self._array), mask, places, self.requires_grad, self._name
        return creation.rebuild, (type(self), *state)

    # Other libraries' protocols.

    __array_priority__ = __pandas_priority__ = 10_000  # Leave `theirs + tensor` to us.

    @property
    def _data(self) -> NDArray[Any]:
        """How `numpy.ma` reads an operand. It heeds no other protocol, so this must refuse."""
        return read_only(to_host(dispatch.bare_array(self, "numpy.ma")))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return protocols.call(function, args, kwargs)

    def __array_function__(
        self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return protocols.call(function, args, kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """Let `w.data -= w.grad` work on a device, where `-=` never asks `__array_ufunc__`."""
        return protocols.call_cupy(kernel, args, kwargs)


def _called_by_an_assertion() -> bool:
    """Return whether `numpy.testing` asks for the values, with no user's code in between."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("numpy.testing"):
            return True
        if module.partition(".")[0] not in ("numpy", "fastgrad"):
            break
    return False


def _of_shape(values: Any, shape: Shape, attribute: str) -> Tensor:
    tensor = dispatch.as_tensor(values)
    if tensor.shape != shape:
        raise ValueError(f"{attribute} must have shape {shape}, but has shape {tensor.shape}.")
    return tensor
