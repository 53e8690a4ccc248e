"""A memory pool for large results, where the system's zeroing of new pages rivals the kernel.

A few such blocks are kept when their arrays die, and the next result of that size reuses them. The
largest are marked `MADV_FREE`, so the system takes them back whenever it needs to.
"""

import collections
import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape, address

_LARGE = 1 << 25
# After each training step, malloc would hand blocks of this size back to the system.
_MEDIUM, _MOST_SPARE = 1 << 20, 1 << 26
_LONG, _LINE = 1 << 16, 64

_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=8)
_spare_medium: dict[int, Array] = {}  # By id, the oldest first.


def empty(library: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return an uninitialised array. CuPy has a pool of its own."""
    size = math.prod(shape) * dtype.itemsize
    if library is not np or size < _MEDIUM or (size >= _LARGE and not hasattr(mmap, "MADV_FREE")):
        return library.empty(shape, dtype)
    if size < _LARGE:
        block: Any = _take_medium(size)
        start, give_back = -address(block) % _LINE, _keep_medium
    else:
        block, start, give_back = _take(size), 0, _give_back
    # Every view keeps this array alive.
    flat = np.frombuffer(memoryview(block), dtype, math.prod(shape), start)
    weakref.finalize(flat, give_back, block).atexit = False  # It may still be in use then.
    return flat.reshape(shape)


def aligned(library: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return `empty`, starting on a cache line if it is long, so that no lanes straddle two."""
    size = math.prod(shape) * dtype.itemsize
    if library is not np or not _LONG <= size < _MEDIUM:
        return empty(library, shape, dtype)
    room = np.empty(size + _LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -address(room) % _LINE)


def release() -> None:
    """Let go of the blocks that are kept."""
    _spare.clear()
    _spare_medium.clear()


def _take_medium(size: int) -> Array:
    for key, block in reversed(_spare_medium.copy().items()):
        # Batches vary in size. Another thread may be quicker.
        if size + _LINE <= len(block) <= size * 1.25 and _spare_medium.pop(key, None) is not None:
            return block
    return np.empty(size + _LINE, np.uint8)


def _keep_medium(block: Any) -> None:
    _spare_medium[id(block)], kept = block, 0
    for key, other in reversed(_spare_medium.copy().items()):
        if (kept := kept + len(other)) > _MOST_SPARE:
            _spare_medium.pop(key, None)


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


def _give_back(block: Any) -> None:
    with contextlib.suppress(OSError):  # Then it is unmapped instead.
        block.madvise(mmap.MADV_FREE)
        _spare.append(block)
