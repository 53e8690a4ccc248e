"""Checks a launch's shape and arguments against the kernel. CuPy checks neither."""

import ctypes
from dataclasses import dataclass

import numpy as np

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024

_PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64}


class LaunchError(AssertionError):
    """A device would refuse this launch, or would misread its arguments."""


@dataclass(frozen=True)
class DevicePointer:
    """An address, and the bytes that a kernel may touch through it."""

    address: int
    span: range
    dtype: np.dtype | None  # None for a raw pointer, which fits any type


class Parameter(ctypes.Structure):
    _fields_ = (
        ("letter", ctypes.c_char),
        ("is_pointer", ctypes.c_bool),
        ("is_const", ctypes.c_bool),
        ("size", ctypes.c_int),
    )

    @property
    def kind(self) -> str:
        return self.letter.decode()

    @property
    def may_carry_addresses(self) -> bool:
        """True for a struct, and for a table of structs, pointers or uint64."""
        return self.kind in "VP" or (self.is_pointer and (self.kind, self.size) == ("u", 8))

    def __str__(self) -> str:
        others = {"V": f"struct of {self.size} bytes", "P": "pointer", "v": "void"}
        name = others.get(self.kind) or np.dtype(f"{self.kind}{self.size}").name
        return f"pointer to {name}" if self.is_pointer else name


def dimensions(what: str, shape: tuple[int, ...], limits: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a grid or block, padded to three dimensions."""
    if not isinstance(shape, tuple) or not 1 <= len(shape) <= 3:
        raise LaunchError(f"the {what} must be a tuple of one to three integers, not {shape!r}")
    if not all(1 <= size <= limit for size, limit in zip(shape, limits, strict=False)):
        raise LaunchError(f"the {what} {shape} must lie between (1, 1, 1) and {limits}")
    return (*shape, 1, 1)[:3]


def encode(position: int, parameter: Parameter, argument: object) -> bytes:
    """The bytes that CuPy would hand to the kernel for this argument."""
    if argument is None or isinstance(argument, DevicePointer):
        given = "a raw or null pointer"
        if argument is not None and argument.dtype is not None:
            given = f"an array of {argument.dtype}"
        if parameter.is_pointer and (argument is None or _points_to(parameter, argument)):
            return np.uintp(0 if argument is None else argument.address).tobytes()
    else:
        value = _by_value(position, argument)
        given = f"a host value of {value.dtype} ({value.itemsize} bytes)"
        if not parameter.is_pointer and _is_of_type(parameter, value.dtype):
            return value.tobytes()
    raise LaunchError(f"argument {position} is {given}, but the kernel takes {parameter}")


def _by_value(position: int, argument: object) -> np.ndarray | np.generic:
    if type(argument) in _PYTHON_SCALARS:
        return _PYTHON_SCALARS[type(argument)](argument)
    if isinstance(argument, np.number | np.bool_ | np.ndarray) and argument.size == 1:
        return argument
    raise LaunchError(
        f"argument {position} is a {type(argument).__name__} on the host: a kernel takes device "
        "arrays, None, numbers, and NumPy arrays of one element by value"
    )


def _is_of_type(parameter: Parameter, dtype: np.dtype) -> bool:
    return parameter.size == dtype.itemsize and parameter.kind in (dtype.kind, "V")


def _points_to(parameter: Parameter, pointer: DevicePointer) -> bool:
    dtype = pointer.dtype
    if dtype is None or parameter.kind == "v":
        return True
    if parameter.kind == "P":
        return dtype == np.uintp
    if parameter.kind == "V" and dtype.kind != "V":  # such as float4 over float32
        return parameter.size % dtype.itemsize == 0
    reads_mask_as_bytes = dtype == np.bool_ and _is_of_type(parameter, np.dtype(np.uint8))
    return reads_mask_as_bytes or _is_of_type(parameter, dtype)
