"""One compiled kernel, and its launch."""

import ctypes
import math
import re
from collections.abc import Sequence

from . import compiler
from .arguments import (
    MAX_BLOCK,
    MAX_GRID,
    MAX_THREADS,
    DevicePointer,
    LaunchError,
    Parameter,
    dimensions,
    encode,
)
from .memory import Allocation

TIME_LIMIT_MS = 60_000  # of CPU time, for one launch


class KernelFault(AssertionError):
    """A kernel did something that is an error, or undefined, on a device."""


class _Span(ctypes.Structure):
    _fields_ = (
        ("begin", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("argument", ctypes.c_int),
        ("writable", ctypes.c_bool),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("shared_anchor", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_size_t)),
        ("spans", ctypes.POINTER(_Span)),
        ("span_count", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("time_limit_ms", ctypes.c_int),
        ("carries_addresses", ctypes.c_bool),
        ("flush_subnormals", ctypes.c_bool),
        ("fault_offset", ctypes.c_size_t),
        ("fault", ctypes.c_char * 512),
    )


class Kernel:
    """The kernel of `source` that a name expression such as "total<float>" selects."""

    def __init__(self, source: str, name_expression: str, options: Sequence[str] = ()) -> None:
        self.name = name_expression
        self._library = library = compiler.load_kernel(source, name_expression, options)
        count = ctypes.c_int.in_dll(library, "emu_parameter_count").value
        self._parameters = ctypes.POINTER(Parameter).in_dll(library, "emu_parameters")[:count]
        self._max_threads = _launch_bound(ctypes.c_size_t.in_dll(library, "emu_kernel").value)
        self._carries_addresses = any(p.may_carry_addresses for p in self._parameters)
        # A device flushes float32 subnormals only, and a CPU flushes both widths or neither.
        self._works_on_float32 = re.search(r"\bfloat\b", name_expression) is not None or any(
            (p.kind, p.size, p.is_pointer) == ("f", 4, True) for p in self._parameters
        )

    def launch(self, grid: tuple[int, ...], block: tuple[int, ...], arguments: Sequence) -> None:
        try:
            grid, block = self._check_shape(grid, block)
            values = self._encode(arguments)
        except LaunchError as error:
            raise LaunchError(f"{self.name}: {error}") from None
        _storage, addresses = _lay_out(values)
        spans = [
            _Span(argument.span.start, len(argument.span), i, not self._parameters[i].is_const)
            for i, argument in enumerate(arguments)
            if isinstance(argument, DevicePointer)
        ]
        launch = _Launch(
            run_thread=ctypes.cast(self._library.emu_run_thread, ctypes.c_void_p),
            shared_anchor=ctypes.cast(self._library.emu_shared_anchor, ctypes.c_void_p),
            arguments=(ctypes.c_size_t * len(addresses))(*addresses),
            spans=(_Span * len(spans))(*spans),
            span_count=len(spans),
            grid=grid,
            block=block,
            time_limit_ms=TIME_LIMIT_MS,
            carries_addresses=self._carries_addresses,
            flush_subnormals=self._works_on_float32,
        )
        compiler.runtime().emu_launch(ctypes.byref(launch))
        if launch.fault:
            offset = launch.fault_offset
            lines = compiler.source_lines(self._library, offset) if offset else []
            raise KernelFault("\n  ".join([f"{self.name}, {launch.fault.decode()}", *lines]))

    def _check_shape(self, grid, block):
        grid, block = dimensions("grid", grid, MAX_GRID), dimensions("block", block, MAX_BLOCK)
        if math.prod(block) > self._max_threads:
            raise LaunchError(f"the block {block} has more than {self._max_threads} threads")
        return grid, block

    def _encode(self, arguments: Sequence) -> list[bytes]:
        if len(arguments) != len(self._parameters):
            raise LaunchError(f"takes {len(self._parameters)} arguments, not {len(arguments)}")
        return [encode(i, self._parameters[i], argument) for i, argument in enumerate(arguments)]


def _launch_bound(kernel_address: int) -> int:
    """Counts the x86 no-ops that `__launch_bounds__` leaves; other CPUs see no bound."""
    before = ctypes.string_at(kernel_address - MAX_THREADS, MAX_THREADS)
    no_ops = len(before) - len(before.rstrip(b"\x90"))
    return no_ops if no_ops >= 32 else MAX_THREADS  # a few may be the end of other code


def _lay_out(values: list[bytes]) -> tuple[Allocation, list[int]]:
    """Copies the values to addresses that are aligned for any type."""
    stride = -(-max(map(len, values), default=0) // 64) * 64
    storage = Allocation(stride * len(values))
    storage.bytes.data[:] = b"".join(value.ljust(stride, b"\0") for value in values)
    return storage, [storage.ptr + i * stride for i in range(len(values))]
