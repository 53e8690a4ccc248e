"""RawModule and RawKernel, on the emulator."""

import functools

from ..emulator import DevicePointer, Kernel, LaunchError
from . import stream
from .array import MemoryPointer, ndarray


def _check_options(options) -> tuple[str, ...]:
    if not isinstance(options, tuple):
        raise TypeError(f"Argument 'options' must be a tuple, not {type(options).__name__}")
    return options


def _for_emulator(argument):
    if isinstance(argument, MemoryPointer):
        memory = argument.mem
        return DevicePointer(argument.ptr, range(memory.ptr, memory.ptr + memory.size), None)
    if not isinstance(argument, ndarray):
        return argument
    if not argument.flags.c_contiguous:
        raise LaunchError(
            f"a launch ignores strides, and this array has shape {argument.shape} and strides "
            f"{argument.strides}: make it contiguous, or pass its `.data` and its strides"
        )
    address = argument.data.ptr
    return DevicePointer(address, range(address, address + argument.nbytes), argument.dtype)


class RawKernel:
    def __init__(self, code: str, name: str, options=()) -> None:
        self.code, self.name, self.options = code, name, _check_options(options)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.code, self.name, self.options)

    def __call__(self, grid, block, args) -> None:
        stream.note("launch", self.name)
        self._kernel.launch(grid, block, [_for_emulator(argument) for argument in args])


class RawModule:
    """Compiles each kernel at its first launch, where CuPy compiles them all at once."""

    def __init__(self, code: str, *, options=(), name_expressions=None) -> None:
        self.code, self.options = code, _check_options(options)
        self.name_expressions = name_expressions
        self._kernels: dict[str, RawKernel] = {}

    def get_function(self, name: str) -> RawKernel:
        has_plain_symbol = name.isidentifier() and 'extern "C"' in self.code
        if name not in (self.name_expressions or ()) and not has_plain_symbol:
            raise LaunchError(f'{name} is neither in name_expressions nor declared extern "C"')
        return self._kernels.setdefault(name, RawKernel(self.code, name, self.options))
