"""The device array and its memory. `methods.py` gives it its methods and operators."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..emulator import Allocation
from .stream import Device


class Hazard(AssertionError):
    """CuPy would raise nothing here, and could give a wrong result."""


@dataclass(frozen=True)
class MemoryPointer:
    mem: Allocation
    offset: int

    @property
    def ptr(self) -> int:
        return self.mem.ptr + self.offset

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.offset + offset)

    def __sub__(self, offset: int) -> "MemoryPointer":
        return self + -offset


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    owndata: bool


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "_host", "base", "data")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C") -> None:
        shape = tuple(shape) if np.iterable(shape) else (shape,)
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufcV":
            raise ValueError(f"Unsupported dtype {dtype}")
        size = math.prod(shape)
        self.base = None
        self.data = memptr or MemoryPointer(Allocation(size * dtype.itemsize), 0)
        offset = self.data.offset if size else 0
        try:
            self._host = np.ndarray(shape, dtype, self.data.mem.bytes, offset, strides, order)
        except (TypeError, ValueError) as error:
            if memptr is None:
                raise
            raise Hazard(f"the array does not fit in the memory it was given: {error}") from None
        if not self._host.flags.aligned:
            raise Hazard("the array's elements are misaligned")
        if memptr is None:
            poison(self._host)

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    device = property(lambda self: Device())

    @property
    def flags(self) -> Flags:
        flags = self._host.flags
        return Flags(flags.c_contiguous, flags.f_contiguous, self.base is None)

    @property
    def __cuda_array_interface__(self) -> dict:
        return {**self._host.__array_interface__, "stream": 1}

    def __len__(self) -> int:
        return len(self._host)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed: use `.get()`")


def poison(values: np.ndarray) -> None:
    """Fill with values that show up in a result, and that are out of range as indices."""
    kind = values.dtype.kind
    if kind != "V":
        values[...] = np.iinfo(values.dtype).max // 3 * 2 if kind in "iu" else np.nan


def to_device(values: np.ndarray | np.generic, keep_order: bool = False) -> ndarray:
    """A new device array that holds a copy of the values."""
    strides = np.empty_like(values).strides if keep_order and values.size else None
    array = ndarray(values.shape, values.dtype.newbyteorder("="), strides=strides)
    array._host[...] = values
    return array


def adopt(result, operands: list[ndarray], keep_order: bool = False):
    """Turn NumPy's result into CuPy's: one of the operands, a view of one, or a new array."""
    if isinstance(result, tuple | list):
        kind = list if isinstance(result, list) else tuple  # NumPy's named tuples become plain.
        return kind(adopt(item, operands, keep_order) for item in result)
    if result is None or isinstance(result, ndarray):
        return result
    for operand in operands:
        if result is operand._host:
            return operand
    result = np.asarray(result)
    if result.base is not None:
        address = result.__array_interface__["data"][0]
        for operand in operands:
            memory = operand.data.mem
            if memory.ptr <= address <= memory.ptr + memory.size:
                pointer = MemoryPointer(memory, address - memory.ptr)
                view = ndarray(result.shape, result.dtype, pointer, result.strides)
                view.base = operand if operand.base is None else operand.base
                return view
    return to_device(result, keep_order)


def check_writable(target: np.ndarray) -> None:
    """CuPy has no read-only arrays: its threads would race to write an element that repeats."""
    if target.flags.forc:
        return
    reach = target.itemsize
    for stride, length in sorted(zip(map(abs, target.strides), target.shape, strict=True)):
        if length > 1 and stride < reach:
            raise Hazard("a write to a view whose elements overlap, such as a broadcast one")
        reach += stride * (length - 1)


def check_apart(target: np.ndarray, source) -> None:
    """CuPy may copy with a plain memcpy, which does not allow for overlap."""
    if not isinstance(source, np.ndarray) or not np.shares_memory(target, source):
        return
    if target.__array_interface__ != source.__array_interface__:
        raise Hazard("the source of an assignment overlaps its target: copy the source first")
