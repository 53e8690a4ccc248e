"""The standard's questions about dtypes and devices."""

from typing import Any, NamedTuple

import numpy as np

from fastgrad.tensor.interchange import default_device, require_device

DType = np.dtype[Any]

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64"


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def _dtype(value: Any) -> Any:
    return value if isinstance(value, type) else getattr(value, "dtype", value)


def finfo(type: Any, /) -> FloatInfo:
    """Return the limits of a float dtype, or of a tensor's, as Python's numbers."""
    info = np.finfo(_dtype(type))
    eps, high, low, tiny = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, high, low, tiny, info.dtype)


def iinfo(type: Any, /) -> "np.iinfo[Any]":
    """Return the limits of an integer dtype, or of a tensor's."""
    return np.iinfo(_dtype(type))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Return whether promotion can take a dtype, or a tensor's, to another."""
    return bool(np.can_cast(_dtype(from_), to))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Return the dtype that tensors, dtypes and Python's numbers promote to."""
    return np.result_type(*map(_dtype, arrays_and_dtypes))


class Info:
    """What the namespace offers."""

    def capabilities(self) -> dict[str, bool | int]:
        """Return which of the standard's optional features there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Any:
        """Return where new tensors are made."""
        return default_device()

    def devices(self) -> tuple[Any, ...]:
        """Return the one device that this process's tensors live on."""
        return (default_device(),)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        """Return the dtype that each kind of number gets."""
        require_device(device)
        whole = np.dtype(np.int64)
        return {"real floating": np.dtype(np.float64), "integral": whole, "indexing": whole}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """Return the standard's dtypes by name: all but the complex ones, or those of a `kind`."""
        require_device(device)
        every = {name: np.dtype(name) for name in _NAMES.split()}
        return {name: x for name, x in every.items() if kind is None or np.isdtype(x, kind)}


def __array_namespace_info__() -> Info:
    """Return what can be asked about the namespace's features, devices and dtypes."""
    return Info()
