"""Device memory: host bytes whose bounds the runtime knows."""

import numpy as np

from .compiler import runtime

ALIGNMENT = 256  # as cudaMalloc gives


class Allocation:
    """`size` bytes at address `ptr`, which kernels can reach for as long as this object lives."""

    __slots__ = ("_unregister", "bytes", "ptr", "size")

    def __init__(self, size: int) -> None:
        self.ptr = 0
        self._unregister = runtime().emu_unregister  # module globals may be gone at exit
        # The margins keep a small overrun from landing in a neighbour, where it would look valid.
        padded = np.empty(size + 3 * ALIGNMENT, np.uint8)
        address = padded.__array_interface__["data"][0]
        start = ALIGNMENT + -address % ALIGNMENT
        self.bytes = padded[start : start + size]
        self.ptr = address + start
        self.size = size
        runtime().emu_register(self.ptr, size)

    def __del__(self) -> None:
        self._unregister(self.ptr)
