"""Copies between the host and the device."""

import weakref

import numpy as np

from ..emulator import Allocation
from . import stream as device
from .array import Hazard, adopt, ndarray, poison, to_device
from .calls import offered_array, on_device_arrays, unwrap

_DLPACK_CUDA = (2, 0)


class _Pinned:
    """Host memory that kernels can reach too."""

    def __init__(self, size: int) -> None:
        self.memory = Allocation(size)
        self.__array_interface__ = self.memory.bytes.__array_interface__
        _pinned.add(self)


_pinned: weakref.WeakSet[_Pinned] = weakref.WeakSet()


def empty_pinned(shape, dtype=float, order="C") -> np.ndarray:
    size = np.empty(shape, dtype).nbytes
    pinned = np.ndarray(shape, dtype, np.asarray(_Pinned(size)), order=order)
    poison(pinned)
    return pinned


def is_memory_pinned(data: int) -> bool:
    return any(0 <= data - block.memory.ptr < block.memory.size for block in _pinned)


def _is_pinned(values) -> bool:
    return isinstance(values, np.ndarray) and is_memory_pinned(values.ctypes.data)


def _holds_device_arrays(value) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(map(_holds_device_arrays, value))
    return isinstance(value, ndarray)


@on_device_arrays
def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    obj = offered_array(obj)
    if isinstance(obj, np.ma.MaskedArray):
        raise ValueError("CuPy does not support masked arrays")
    with np.errstate(all="ignore"):
        if _holds_device_arrays(obj):
            operands: list[ndarray] = []
            values = unwrap("cupy.array", obj, operands)
            values = np.array(values, dtype, copy=copy, order=order, ndmin=ndmin)
            if values is not operands[0]._host:
                device.note("launch", "array")
            return adopt(values, operands, keep_order=True)
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        if _is_pinned(obj) and not blocking:
            raise Hazard("CuPy reads pinned memory later, by when it may have changed")
        if np.ndim(obj) == 0 and np.asarray(obj).dtype.kind == "f":
            obj = np.asarray(obj) + 0  # A scalar goes by `fill`, which loses the sign of a zero.
        device.note("transfer" if np.ndim(obj) else "launch", "upload")
        if order in (None, "K", "A"):
            order = "F" if isinstance(obj, np.ndarray) and obj.flags.fnc else "C"
        uploaded = to_device(np.array(obj, dtype, order=order, ndmin=ndmin), keep_order=True)
    if blocking:
        device.wait("blocking upload")
    return uploaded


@on_device_arrays
def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order, blocking=blocking)


@on_device_arrays
def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if isinstance(a, ndarray):
        return get(a, stream, order, out, blocking)
    return np.asarray(a, order=order)


def _check_alike(on_device: ndarray, on_host) -> None:
    if not isinstance(on_host, np.ndarray):
        raise TypeError(f"a copy to or from the host needs a numpy.ndarray, not {type(on_host)}")
    if on_host.dtype != on_device.dtype:
        raise TypeError(f"dtypes {on_host.dtype} and {on_device.dtype} must be equal")
    if on_host.shape != on_device.shape:
        raise ValueError(f"shapes {on_host.shape} and {on_device.shape} must be equal")


@on_device_arrays
def get(self, stream=None, order="C", out=None, blocking=True) -> np.ndarray:
    if out is None:
        out = np.empty_like(self._host, order=order)
    _check_alike(self, out)
    device.note("transfer", "get")
    if not out.flags.forc:
        raise RuntimeError("`out` must be contiguous")
    if blocking or not _is_pinned(out):  # a copy to pageable memory always blocks
        device.wait("get")
        out[...] = self._host
    else:
        poison(out)
        device.download_later(out, self._host)
    return out


@on_device_arrays
def set_(self, arr, stream=None) -> None:
    _check_alike(self, arr)
    if not self._host.flags.forc:
        raise RuntimeError("Cannot set to non-contiguous array")
    device.note("transfer", "set")
    self._host[...] = arr


class _Capsule:
    """Only the stand-in's from_dlpack can open this, as host libraries refuse device memory."""

    def __init__(self, array: ndarray) -> None:
        self.array = array


def to_dlpack(self, *, stream=None, max_version=None, dl_device=None, copy=None) -> _Capsule:
    return _Capsule(self)


def dlpack_device(self) -> tuple[int, int]:
    return _DLPACK_CUDA


@on_device_arrays
def from_dlpack(array, *, copy=None) -> ndarray:
    if array.__dlpack_device__() != _DLPACK_CUDA:
        raise TypeError("from_dlpack takes only device memory: upload host arrays with asarray")
    source = array.__dlpack__().array
    shared = ndarray(source.shape, source.dtype, source.data, source.strides)
    return shared.copy() if copy else shared
