"""The Tensor class."""

from __future__ import annotations

import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.autograd.mode import mode, no_grad
from fastgrad.autograd.regions import Region
from fastgrad.autograd.variable import Variable, blank
from fastgrad.backend import Array, Statistic
from fastgrad.backend.arrays import read_only, to_host
from fastgrad.backend.memory import Shape, overlaps_itself, zeros_like_strided
from fastgrad.ops.reductions import Moment
from fastgrad.tensor import creation, dispatch, printing, protocols
from fastgrad.tensor.methods import Methods

if TYPE_CHECKING:
    from fastgrad.tensor.masked import MaskedTensor

_serial_numbers = itertools.count()
_accumulating = threading.Lock()  # Separate graphs may share a leaf.


class Tensor(Variable, Methods):
    """An array that can record how it was computed, in order to give gradients.

    It follows NumPy in dtypes, broadcasting, indexing and views, and NumPy's functions work on it.
    Make one with `tensor` or `asarray`.
    """

    _base: Tensor | None
    _grad: Tensor | None
    _name: str | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return blank(cls, None)

    def __init__(
        self,
        data: Any,
        dtype: DTypeLike | None = None,
        *,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        self._array = dispatch.plain(creation.tensor(data, dtype), type(self).__name__)._array
        self._name = name
        self.requires_grad = requires_grad

    def _sibling(self, data: Array) -> Tensor:
        """Return an untracked tensor of this kind on other data of the same shape."""
        return dispatch.wrap(data)

    def _masked_by(self, mask: Array) -> MaskedTensor:
        from fastgrad.tensor.masked import masked_view

        return masked_view(self, mask)

    def _zero_filled(self) -> Tensor:
        """Return this tensor with any hidden entries counting as zero."""
        return self

    def _moment(
        self, name: Statistic, axes: tuple[int, ...], keepdims: bool, ddof: float
    ) -> Tensor:
        return dispatch.apply(Moment(name, axes, keepdims, ddof), self)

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
        """The number of bytes that the entries take."""
        return self.size * self.dtype.itemsize

    @property
    def layout(self) -> str:
        """How the entries are stored: "strided"."""
        return "strided"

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
        """The backend's own array. Writes through it are neither recorded nor counted.

        Assigning another array copies its values in, as a write under `no_grad` does.
        """
        return self._array

    @data.setter
    def data(self, values: Any) -> None:
        if values is not self._array:  # `t.data -= step` hands the same array back.
            with no_grad():
                dispatch.write(self, _of_shape(values, self.shape, "data"))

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
        seed = np.ones_like(self._array)
        if grad is not None:
            given = dispatch.plain(grad, "backward")._array
            if not dispatch.broadcasts(given.shape, self.shape):
                raise ValueError(f"grad must have shape {self.shape}, but has {given.shape}.")
            seed[...] = given
        shares = self._gradients(seed, retain_graph=retain_graph, keep_all=retain_grads)
        with _accumulating, np.errstate(all="ignore"):
            for holder, share in shares:
                holder._receive(share)

    def _receive(self, share: Array) -> None:
        if self._grad is None or not self._accumulates:
            self._grad = self._sibling(share)
        else:
            self._grad._array += share
            self._grad._shared_storage().count_write()

    def retain_grads(self) -> None:
        """Make this tensor, or a view's base, accumulate its gradient as a leaf does."""
        if not self._is_tracked():
            raise RuntimeError("An untracked tensor gets no gradient; set requires_grad first.")
        self._grad_holder()._accumulates = True

    def _current_grad(self) -> Tensor | None:
        holder = self._grad_holder()
        if holder._grad is None:
            return None
        holder._grad.requires_grad = False  # Even after `w.grad += decay * w`.
        if holder is self:
            return holder._grad
        grad = dispatch.view(holder._grad, Region(self._array, holder._array).forward)
        grad._read_only = overlaps_itself(self._array)
        return grad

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
        holder = self._grad_holder()
        if values is None:
            holder._grad = None
        elif values is not self._grad:  # `t.grad *= 2` hands the same tensor back.
            values = _of_shape(values, self.shape, "grad")._zero_filled()
            if overlaps_itself(self._array) or overlaps_itself(holder._array):
                raise ValueError("A broadcast's gradient is read-only; assign to its base's.")
            if holder is not self and (own := self._current_grad()) is not None:
                own.data = values
                return
            whole = zeros_like_strided(holder._array)
            Region(self._array, holder._array).forward(whole)[...] = values._array
            holder._grad = None
            holder._receive(whole)

    def gradient(self) -> NDArray[Any] | None:
        """Return a copy of the gradient as a host array, or None. This never warns."""
        grad = self._current_grad()
        return None if grad is None else np.array(to_host(grad._array))

    # Plain conversion, which gives untracked values.

    def _check_convertible(self) -> None:
        if mode.differentiating and mode.recording and self._is_tracked():
            raise TypeError(
                "Converting a tracked tensor inside a function that grad is differentiating would "
                "lose its gradient. Keep it a tensor (fg.array builds one from a list), or say "
                "that this is meant with detach()."
            )

    def _values(self) -> NDArray[Any]:
        self._check_convertible()
        return to_host(self._array)

    def numpy(self) -> NDArray[Any]:
        """Return the values as a read-only host array, which on the CPU shares their memory."""
        return read_only(self._values())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def item(self) -> Any:
        """Return the only entry as a Python scalar."""
        return self._values().item()

    def tolist(self) -> Any:
        """Return the values as nested lists of Python scalars."""
        return self.numpy().tolist()

    def __float__(self) -> float:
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
        state = to_host(self._array), mask, self.requires_grad, self._name
        return creation.rebuild, (type(self), *state)

    # Other libraries' protocols.

    __array_priority__ = __pandas_priority__ = 10_000  # Leave `theirs + tensor` to us.

    @property
    def _data(self) -> NDArray[Any]:
        """How `numpy.ma` reads an operand. It heeds no other protocol, so this must refuse."""
        return read_only(to_host(dispatch.bare(self, "numpy.ma")))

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


def _of_shape(values: Any, shape: Shape, attribute: str) -> Tensor:
    tensor = creation.asarray(values)
    if tensor.shape != shape:
        raise ValueError(f"{attribute} must have shape {shape}, but has shape {tensor.shape}.")
    return tensor
