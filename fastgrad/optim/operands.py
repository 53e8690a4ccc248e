"""The arrays behind what optimizers are given, whichever library that comes from."""

import itertools
import sys
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import numpy as np

from fastgrad.autograd import sharing
from fastgrad.autograd.storage import Storage
from fastgrad.backend import Array, Shape, address
from fastgrad.backend.device.arrays import (
    as_array,
    checked_dtype,
    to_backend,
    to_library,
)
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.gate import is_numpy_ma, is_torch, split_mask, view_of
from fastgrad.kernels.interface import BFLOAT16
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import bare_array, is_sparse


class RowNumbers(NamedTuple):
    """The rows of a parameter to which those of a sparse gradient belong."""

    numbers: Array
    are_sorted: bool = False  # They are known to be a vector that rises, and stays in range.


class Indexed(NamedTuple):
    """A sparse gradient that was given in two parts."""

    values: Array
    rows: RowNumbers


Gradient = tuple[Array, RowNumbers | None]


def target(value: Any, name: str) -> Array:
    """Return the array behind `value`, never a copy, so that it can be updated in place.

    Any library's bfloat16 comes as `BFLOAT16`.
    """
    if isinstance(value, Tensor):
        if value._read_only:
            raise ValueError(f"{name} is read-only; pass a writable copy.")
        return value._array
    array = _from_torch(value) if is_torch(value) else view_of(value)
    if array is None:
        raise TypeError(
            f"{name} is updated in place, so it must be an array or a tensor, "
            f"not {type(value).__name__}."
        )
    if array.dtype.kind != "V" or is_torch(value):
        return array
    if not _is_bfloat16(array):
        checked_dtype(array.dtype)  # It raises, as other raw bytes must not pass for bfloat16.
    return array.view(BFLOAT16)


def _is_bfloat16(array: Array) -> bool:
    """Return whether an array has the dtype from `ml_dtypes`."""
    return array.dtype.type.__name__ == "bfloat16" and array.dtype.isnative


def fingerprint(value: Any) -> Any:
    """Return something that changes when `target(value)` does, and costs far less."""
    array: Any = value._array if isinstance(value, Tensor) else value
    if type(array) is np.ndarray:
        if not array.flags.writeable:  # Only `target` can tell whether it is merely locked.
            return object()
        if array is not value:  # A tensor's array keeps its layout.
            return id(array)
        return id(array), array.shape, array.strides, array.dtype
    if is_torch(array):
        return array.data_ptr(), array.shape, array.stride(), array.dtype
    if on_device(array):
        return id(array), array.shape, array.strides, array.dtype
    return object()  # Such as a `numpy.ma` array, whose mask may have changed.


class Versions:
    """The version counters on some values' memory, by which a stale backward pass raises."""

    def __init__(self, values: Collection[Any]) -> None:
        self._tensors = [value for value in values if isinstance(value, Tensor)]
        self._foreign = [value for value in values if not isinstance(value, Tensor)]
        self._torch = list(filter(is_torch, self._foreign))
        self._shared: list[weakref.ref[Storage]] = []  # Of tensors that lie in foreign memory.
        self._edition = -1

    def count_write(self) -> None:
        """Raise them all."""
        for tensor in self._tensors:
            tensor._shared_storage().count_write()
        if self._foreign and sharing.in_use():
            if self._edition != (edition := sharing.edition):
                found = (sharing.storages_on(target(value, "param")) for value in self._foreign)
                self._shared, self._edition = [*map(weakref.ref, itertools.chain(*found))], edition
            for reference in self._shared:
                if (storage := reference()) is not None:
                    storage.count_write()
        if self._torch:
            sys.modules["torch"].autograd.graph.increment_version(self._torch)


def count_write(*values: Any) -> None:
    """Count a write to each of these."""
    Versions(values).count_write()


def mask_of(value: Any) -> Array | None:
    """Return the mask of a masked tensor or a `numpy.ma` array."""
    if isinstance(value, Tensor):
        return value._valid
    return split_mask(value)[1] if is_numpy_ma(value) else None


def gradient(value: Any, param: Any) -> Gradient:
    """Return a gradient's values, with zeros where it is hidden, and their rows if it is sparse."""
    is_tensor = isinstance(value, Tensor)
    if (is_tensor and value._pattern is not None) or (
        isinstance(param, Tensor) and param._pattern is not None
    ):
        return _sparse_gradient(value, param)
    if is_tensor:
        grad, valid = value._array, value._valid
    elif type(value) is np.ndarray and value.dtype.kind == "f" and value.flags.aligned:
        return value, None
    elif is_torch(value):
        return _torch_gradient(value, param)
    elif isinstance(value, Indexed):
        return value
    elif (type(value) is np.ndarray or on_device(value)) and _is_bfloat16(value):
        return value.view(BFLOAT16), None
    else:
        values, valid = split_mask(value)
        grad = as_array(values)
    return grad if valid is None else np.where(to_library(valid, library_of(grad)), grad, 0), None


def located_gradient(value: Any, param: Any) -> tuple[Any, RowNumbers | None, int, Any]:
    """Return `gradient`, the address of its values, and all else that a step's checks depend on.

    A dense PyTorch tensor on the CPU comes as it is, since to view it takes longer than to step it.
    """
    if type(value) is type(param) is Tensor:
        if value._pattern is None and value._valid is None and param._pattern is None:
            grad = value._array
            return grad, None, address(grad), (grad.shape, grad.strides, grad.dtype, grad.device)
    elif (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
        is_plain = value.is_cpu and value.layout is torch.strided and not value.is_neg()
        if is_plain and (at := value.data_ptr()):  # Zeros may have no memory.
            return value, None, at, (value.shape, value.stride(), value.dtype)
    grad, rows = gradient(value, param)
    # Sorted rows are known to fit the parameter, and may be of any number but 0.
    shape = grad.shape if rows is None else rows.are_sorted and grad.size > 0
    return grad, rows, address(grad), (shape, grad.strides, grad.dtype, grad.device)


def _sparse_gradient(value: Any, param: Any) -> Gradient:
    if is_sparse(value):
        _check_shape(value._pattern.shape, param)
    if not is_sparse(param):
        rows, values = _zero_filled(value)._as_rows()
        return values, RowNumbers(rows, are_sorted=True)
    if not is_sparse(value) or not param._pattern.same_places(value._pattern):
        raise ValueError(
            "A sparse param needs a gradient with its own pattern; use param.with_values(values)."
        )
    return _zero_filled(value)._array, None


def _zero_filled(sparse: Any) -> Any:
    """Return a sparse tensor with zeros in place of any hidden values that it stores."""
    if sparse._valid is None:
        return sparse
    return sparse.with_values(wrap(np.where(sparse._valid, sparse._array, 0)))


def _torch_gradient(value: Any, param: Any) -> Gradient:
    if not value.is_sparse:
        array = _from_torch(value.resolve_neg())
        return array if array.dtype == BFLOAT16 else as_array(array), None
    if value.sparse_dim() != 1:
        raise TypeError("A sparse PyTorch gradient must hold whole rows; pass its to_dense().")
    _check_shape(tuple(value.shape), param)
    values, rows = (_from_torch(x, may_grow=True) for x in (value._values(), value._indices()[0]))
    return values, RowNumbers(rows)


def _check_shape(shape: Shape, param: Any) -> None:
    wanted = (param if isinstance(param, Tensor) else target(param, "param")).shape
    if shape != wanted:
        raise ValueError(f"grad must have shape {wanted}, but has shape {shape}.")


def _from_torch(tensor: Any, may_grow: bool = False) -> Array:
    """Return a view of a PyTorch tensor.

    After the quick way, `numpy()`, PyTorch can never resize that memory. `may_grow` avoids it.
    """
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        raise TypeError(f"A PyTorch tensor in {tensor.layout} is not supported; use to_dense().")
    if tensor.dtype == torch.bfloat16:
        return _from_torch(tensor.view(torch.int16), may_grow).view(BFLOAT16)
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize < 2):
        raise TypeError(
            f"fastgrad has no dtype {tensor.dtype}; use float16, bfloat16, float32 or float64."
        )
    if tensor.is_cpu:
        is_quick = not (may_grow or tensor._is_zerotensor())
        return tensor.detach().numpy() if is_quick else cast(Array, view_of(tensor))
    if not tensor.is_cuda:
        raise TypeError(f"fastgrad has no kernels for {tensor.device}; use the CPU or CUDA.")
    array: Any = view_of(tensor)
    with array.device:
        ours = sys.modules["cupy"].cuda.get_current_stream().ptr
    if torch.cuda.current_stream(tensor.device).cuda_stream != ours:
        raise RuntimeError(
            "PyTorch is on another CUDA stream than CuPy, and would not wait for this step. "
            "Take it on the default stream, or make the same stream current in both."
        )
    return array


def learning_rate(value: Any) -> float | Array:
    """Return a float, or a one-element array if reading it would mean waiting for a device."""
    if isinstance(value, float):
        return float(value)
    array = bare_array(value, "An optimizer")
    if array.size != 1:
        raise ValueError(f"lr must be a number or have one element, but has shape {array.shape}.")
    # A copy, which the step cannot overwrite.
    return array.astype(np.float64) if on_device(array) else float(array.item())


def like(model: Any, array: Array) -> Any:
    """Return `array` as a tensor of the same library as `model`, if that is one."""
    if isinstance(model, Tensor):
        return wrap(to_backend(array))
    return sys.modules["torch"].from_dlpack(array) if is_torch(model) else array
