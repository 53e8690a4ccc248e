"""Pointers, through which a traced kernel reads and writes arrays."""

import dataclasses
from typing import Any

import numpy as np
from llvmlite import ir

from ..interface import BFLOAT16, Array
from . import bfloat16, half
from .control import either, when
from .values import (
    INT32,
    WIDTH,
    WORD,
    Number,
    Value,
    as_value,
    call_llvm,
    current,
    lane_numbers,
    llvm_type,
    smaller,
    splat,
    suffix,
    where,
)

NARROW: dict[np.dtype[Any], Any] = {np.dtype(np.float16): half, BFLOAT16: bfloat16}
"""The dtypes that a kernel sees as float32, and the modules that convert them."""


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which a kernel sees the elements of an array."""
    return np.dtype(np.float32 if dtype in NARROW else np.uint8 if dtype.kind == "b" else dtype)


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A place in an array. Adding an integer moves it by that many elements.

    `bounds` are the addresses between which the array lies, and `NUMBA_BOUNDSCHECK` enforces them.
    """

    address: Value
    dtype: np.dtype[Any]
    bounds: tuple[Value, Value] | None = None

    @staticmethod
    def on_stack(dtype: Any, size: int) -> "Pointer":
        dtype = np.dtype(dtype)
        with current.builder.goto_entry_block():
            room = current.builder.alloca(ir.IntType(8), size * dtype.itemsize)
            room.align = 64
            address = Value(current.builder.ptrtoint(room, WORD), np.int64)
            return Pointer(address, dtype, (address, address + size * dtype.itemsize))

    @staticmethod
    def to_constant(name: str, table: Array) -> "Pointer":
        """Point to a table that is part of the kernel's code. It is emitted once for each name."""
        module = current.builder.module
        if name not in module.globals:
            kind = ir.ArrayType(ir.IntType(8), table.nbytes)
            stored = ir.GlobalVariable(module, kind, name)
            stored.initializer, stored.align = kind(bytearray(table.tobytes())), 64
            stored.linkage, stored.global_constant = "private", True
        address = Value(current.builder.ptrtoint(module.globals[name], WORD), np.int64)
        return Pointer(address, table.dtype, (address, address + table.nbytes))

    def __add__(self, offset: Number) -> "Pointer":
        step = as_value(offset, np.int64) * self.dtype.itemsize
        return Pointer(self.address + step, self.dtype, self.bounds)

    def view(self, dtype: Any) -> "Pointer":
        return Pointer(self.address, np.dtype(dtype), self.bounds)

    def unless(self, condition: Value, other: "Pointer") -> "Pointer":
        """Return `other` if `condition` holds, and else this place."""
        ends = zip(other.bounds or (), self.bounds or (), strict=True)
        low, high = (where(condition, *pair) for pair in ends)
        return Pointer(where(condition, other.address, self.address), self.dtype, (low, high))

    def size(self) -> Value:
        """Return how many elements a contiguous array has from here on."""
        assert self.bounds
        return (self.bounds[1] - self.address) // self.dtype.itemsize

    def holds(self, count: Number) -> Value:
        """Return whether the array goes on for `count` elements from here."""
        assert self.bounds
        return (self + count).address <= self.bounds[1]

    def check(self, count: Number) -> None:
        """Raise if bounds are being checked and `count` elements from here are out of them."""
        if self.bounds and current.out_of_bounds:
            is_outside = (self.address < self.bounds[0]) | ~self.holds(count)
            with when(is_outside & (as_value(count) > 0)):
                current.out_of_bounds()

    def __getitem__(self, index: Number) -> Value:
        return (self + index).load(None)

    def __setitem__(self, index: Number, value: Number) -> None:
        (self + index).store(as_value(value))

    def load(self, lanes: int | None = WIDTH, count: Value | None = None) -> Value:
        """Read lanes, or a scalar. With a `count`, read only that many, and make the rest 0."""
        pointer = self._pointer(lanes)
        if count is None or lanes is None:
            self.check(lanes or 1)
            raw = current.builder.load(pointer, align=1)
        else:
            self.check(smaller(count, lanes))
            zeros = splat(self._raw_type.type(0), lanes)
            operands = pointer, INT32(1), first_lanes(count, lanes), zeros
            raw = call_llvm(f"masked.load.{suffix(zeros)}.p0", zeros.llvm.type, *operands)
        value = Value(raw, self._raw_type)
        return NARROW[self.dtype].widen(value) if self.dtype in NARROW else value

    def store(self, value: Value, count: Value | None = None) -> None:
        """Write a scalar or lanes; with a `count`, only the first `count` lanes."""
        value = value.to(working_type(self.dtype))
        if self.dtype in NARROW:
            value = NARROW[self.dtype].narrow(value)
        pointer, lanes = self._pointer(value.lanes), value.lanes
        if count is None or lanes is None:
            self.check(lanes or 1)
            current.builder.store(value.llvm, pointer, align=1)
            return
        self.check(smaller(count, lanes))
        with either(count >= lanes, likely=True) as (whole, part):
            with whole:
                current.builder.store(value.llvm, pointer, align=1)
            with part:
                operands = value, pointer, INT32(1), first_lanes(count, lanes)
                call_llvm(f"masked.store.{suffix(value)}.p0", ir.VoidType(), *operands)

    def prefetch(self, count: int = WIDTH, level: int = 2) -> None:
        """Start fetching `count` elements from here, which need not exist, into this cache."""
        for line in range(0, count * self.dtype.itemsize, 64):
            address = (self.address + line).llvm
            pointer = current.builder.inttoptr(address, ir.IntType(8).as_pointer())
            flags = map(INT32, (0, 4 - level, 1))  # To read, as data.
            call_llvm("prefetch.p0", ir.VoidType(), pointer, *flags)

    # Atomic operations on an int64. All threads see them in one order.

    def read(self) -> Value:
        return Value(current.builder.load_atomic(self._pointer(None), "seq_cst", 8), np.int64)

    def exchange(self, new: int, how: str = "xchg") -> Value:
        """Store `new`, or with "add" add it. Return what was there."""
        old = current.builder.atomic_rmw(how, self._pointer(None), WORD(new), "seq_cst")
        return Value(old, np.int64)

    def replace(self, old: int, new: int) -> Value:
        """Store `new` if `old` is there, and return whether it was."""
        outcome = current.builder.cmpxchg(self._pointer(None), WORD(old), WORD(new), "seq_cst")
        return Value(current.builder.extract_value(outcome, 1), bool)

    @property
    def _raw_type(self) -> np.dtype[Any]:
        return np.dtype(np.uint16) if self.dtype in NARROW else working_type(self.dtype)

    def _pointer(self, lanes: int | None) -> Any:
        kind = llvm_type(self._raw_type, lanes).as_pointer()
        return current.builder.inttoptr(self.address.llvm, kind)


def first_lanes(count: Value, lanes: int = WIDTH) -> Value:
    """Return which lanes are among the first `count`."""
    return lane_numbers(range(lanes)) < count.to(np.int32)


def words_at(address: Value) -> Pointer:
    return Pointer(address, np.dtype(np.int64))
