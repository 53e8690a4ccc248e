"""Memory for results so large that the system's zeroing of fresh pages costs as much as the kernel.

A few such blocks are kept when their arrays die. They are marked `MADV_FREE`, so the system takes
them back whenever it needs to; until it does, the next result of that size reuses them.
"""

import collections
import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.memory import Shape, address

_LARGE = 1 << 25  # Below this, malloc reuses memory itself.
_LONG, _LINE = 1 << 16, 64

_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=8)


def empty(library: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return an uninitialised array. CuPy has a pool of its own."""
    size = math.prod(shape) * dtype.itemsize
    if library is not np or size < _LARGE or not hasattr(mmap, "MADV_FREE"):
        return library.empty(shape, dtype)
    block = _take(size)
    flat = np.frombuffer(block, dtype)  # Every view keeps this array alive.
    weakref.finalize(flat, _give_back, block).atexit = False  # It may still be in use then.
    return flat.reshape(shape)


def aligned(library: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return `empty`, starting on a cache line if it is long, so that no lanes straddle two."""
    size = math.prod(shape) * dtype.itemsize
    if library is not np or not _LONG <= size < _LARGE:
        return empty(library, shape, dtype)
    room = np.empty(size + _LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -address(room) % _LINE)


def _take(size: int) -> mmap.mmap:
    for block in tuple(_spare):
        if len(block) == size:
            with contextlib.suppress(ValueError):  # Another thread was quicker.
                _spare.remove(block)
                return block
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Unable to allocate {size:,} bytes; use a smaller batch.") from error
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # Then it is unmapped instead.
        block.madvise(mmap.MADV_FREE)
        _spare.append(block)
