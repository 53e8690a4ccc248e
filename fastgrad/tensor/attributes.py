"""The methods of a tensor that are not arithmetic: gradients, layouts and protocols."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.autograd import sharing
from fastgrad.autograd.mode import mode, no_grad
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import read_only, to_host
from fastgrad.backend.layout.memory import is_same_view
from fastgrad.tensor import creation, dispatch, gradients, printing, protocols
from fastgrad.tensor.callers import called_by
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.layouts import lookup
from fastgrad.tensor.writes import write


class Attributes:
    _array: Array

    def __init__(
        self: Any,
        data: Any,
        dtype: DTypeLike | None = None,
        *,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        made = dispatch.plain_tensor(creation.tensor(data, dtype), type(self).__name__)
        self._array, self._name = made._array, name
        self.requires_grad = requires_grad

    @property
    def data(self: Any) -> Array:
        """The backend's own array. A write through it never gives backward a wrong value.

        Assigning to it, as `w.data -= step` does, counts as a write under `no_grad`.
        """
        # A private step may not write to a module's state. It gets a copy, checked afterwards.
        if mode.private and self._holds_state():
            mode.lent.append((self._array, copy := self._array.copy()))
            return copy
        return sharing.exposed(self._array, self._registered())

    @data.setter
    def data(self: Any, values: Any) -> None:
        if type(values) is type(self._array) and is_same_view(values, self._array):
            self._shared_storage().count_write()  # `-=` has written already.
            return
        with no_grad():
            target = self if self._pattern is None else dispatch.view_through(self, None)
            write(target, _of_shape(values, target.shape, "data"))

    def contiguous(self: Any) -> Tensor:
        """Return this tensor if it is contiguous, else a differentiable copy that is."""
        return self if self.is_contiguous() else self.copy()

    def to_dense(self: Any) -> Tensor:
        """Return the tensor in the strided layout: itself, if it is."""
        return lookup.to_dense(self)

    def to_sparse(self: Any) -> Any:
        """Return the tensor in the COO layout, storing its valid entries or else its non-zeros."""
        return lookup.to_sparse(self, "sparse_coo")

    to_sparse_coo = to_sparse

    def to_sparse_csr(self: Any) -> Any:
        """Return the matrix in the CSR layout, storing what `to_sparse` does."""
        return lookup.to_sparse(self, "sparse_csr")

    def sparse_mask(self: Any, mask: Any) -> Any:
        """Return the values at all the places that a sparse `mask` stores, in its layout."""
        return lookup.sparse_mask(self, dispatch.as_tensor(mask))

    def backward(
        self: Any, grad: Any = None, *, retain_graph: bool = False, retain_grads: bool = False
    ) -> None:
        """Add the gradient of `(self * grad).sum()` to the `.grad` of each leaf behind it.

        `grad` defaults to ones. The graph is freed unless `retain_graph` is set. This tensor keeps
        its own gradient, and with `retain_grads` so does every other in the graph, until it next
        enters a recorded computation.
        """
        backward = gradients.start(self, grad)
        del self  # If nobody else holds it, it dies here, and needs no copy of the seed to keep.
        gradients.finish(backward, retain_graph, retain_grads)

    @property
    def grad(self: Any) -> Tensor | None:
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
    def grad(self: Any, values: Any) -> None:
        if values is None:
            (self if self._base is None else self._grad_holder())._grad = None
        elif values is not self._grad:  # `t.grad *= 2` hands the same tensor back.
            gradients.assign(self, _of_shape(values, self.shape, "grad"))

    def gradient(self: Any) -> NDArray[Any] | None:
        """Return a copy of the gradient as a dense host array, or None. This never warns."""
        grad = self._current_grad()
        if grad is None:
            return None
        return to_host(dispatch.zero_filled(grad.to_dense())._array).copy("K")

    def __iter__(self: Any) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self: Any, value: Any) -> bool:
        return bool((self == value).any())

    __repr__ = printing.to_repr
    __str__ = printing.to_str

    __format__ = printing.to_format

    def __reduce__(self: Any) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        # xarray deep-copies in order to sort or align, and a new leaf would cut the gradient there.
        if called_by("xarray", "copy"):
            return lambda: self.copy(), ()
        if not self.is_leaf:
            raise RuntimeError("Copying or pickling would lose this tensor's history; detach() it.")
        mask = None if self._valid is None else to_host(self._valid)
        places = None
        if (pattern := self._pattern) is not None:
            places = pattern.shape, to_host(pattern.positions), self._layout
        state = to_host(self._array), mask, places, self.requires_grad, self._name
        return creation.rebuild, (type(self), *state)

    @property
    def _data(self: Any) -> NDArray[Any]:
        """What `numpy.ma` reads, bypassing NumPy's protocols. Raises if tracked or masked."""
        return read_only(to_host(dispatch.bare_array(self, "numpy.ma")))

    def __array_ufunc__(self: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return protocols.call(function, args, kwargs)

    def __array_function__(
        self: Any, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return protocols.call(function, args, kwargs)

    def __cupy_override_elementwise_kernel__(
        self: Any, kernel: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Let `w.data -= w.grad` work on a device, where `-=` never asks `__array_ufunc__`."""
        return protocols.call_cupy(kernel, args, kwargs)

    _receive, _current_grad = gradients.receive, gradients.current


def _of_shape(values: Any, shape: Shape, attribute: str) -> Tensor:
    tensor = dispatch.as_tensor(values)
    if tensor.shape != shape:
        raise ValueError(f"{attribute} must have shape {shape}, but has shape {tensor.shape}.")
    return tensor
