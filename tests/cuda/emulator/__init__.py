"""Runs CUDA source text on the CPU, and checks each launch and each memory access as it runs.

g++ compiles the text against `include/`, one library for each kernel. `runtime/` runs the blocks
one after another, with a fiber for each thread. A launch raises `KernelFault` for an access outside
the arrays it was given, a misaligned one, a race, a read of unwritten shared memory, a divergent
barrier or shuffle, a crash or a hang. Dynamic shared memory and inline PTX are not supported.
"""

from .arguments import DevicePointer, LaunchError
from .compiler import CompileError
from .kernel import Kernel, KernelFault
from .memory import Allocation

__all__ = ["Allocation", "CompileError", "DevicePointer", "Kernel", "KernelFault", "LaunchError"]
