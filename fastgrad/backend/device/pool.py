"""A memory pool for results, where the system's zeroing of new pages rivals the kernel.

After each training step malloc would hand its activations back to the system. So blocks are kept
when their arrays die, and the next result of about that size reuses them. The largest are marked
`MADV_FREE`, so the system takes them back whenever it needs to.
"""

import collections
import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape, address

_LEAST = 1 << 16  # Malloc keeps smaller blocks by itself.
_LARGE, _MOST_SPARE, _LINE = 1 << 25, 1 << 27, 64

_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=8)
_spare_medium: dict[int, list[memoryview]] = {}  # By size, of which the last was used last.
_spare_bytes = 0
_release_at_miss = False
_lent: dict[int, tuple[Any, Any]] = {}  # By its id, a weak reference to an array, and the block.


def empty(library: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return an uninitialised array, on a cache line if it is long. CuPy has a pool of its own."""
    size = (count := math.prod(shape)) * dtype.itemsize
    if size < _LEAST or library is not np or (size >= _LARGE and not hasattr(mmap, "MADV_FREE")):
        return library.empty(shape, dtype)
    block: Any = _take_medium(size) if size < _LARGE else _take(size)
    flat = np.frombuffer(block, dtype, count)  # Every view keeps this array alive.
    reference = weakref.ref(flat, _returned)
    _lent[id(reference)] = reference, block
    return flat.reshape(shape)


def release() -> None:
    """Let go of the blocks that are kept."""
    global _spare_bytes, _release_at_miss
    _spare.clear()
    _spare_medium.clear()
    _spare_bytes, _release_at_miss = 0, False


def release_at_next_miss() -> None:
    """Keep the blocks only until a result fits none, for work that repeats but may change size."""
    global _release_at_miss
    _release_at_miss = True


# Any thread may run these at any time, so each change to the lists is a single call.


def _take_medium(size: int) -> memoryview:
    global _spare_bytes
    step = 1 << size.bit_length() - 4  # Batches vary in size.
    size += -size % step
    for fitting in range(size, size + size // 4 + 1, step):
        try:
            block = _spare_medium[fitting].pop()
        except LookupError:
            continue
        _spare_bytes -= fitting
        return block
    if _release_at_miss:
        release()
    room = np.empty(size + _LINE, np.uint8)
    return room[-address(room) % _LINE :][:size].data


def _returned(reference: Any) -> None:
    global _spare_bytes
    block = _lent.pop(id(reference))[1]
    if type(block) is not memoryview:
        _give_back(block)
        return
    size = len(block)
    _spare_medium.setdefault(size, _spare_medium.pop(size, [])).append(block)
    _spare_bytes += size
    if _spare_bytes > _MOST_SPARE:
        _spare_bytes = 0
        for size, blocks in reversed(_spare_medium.copy().items()):
            del blocks[: max(len(blocks) - (_MOST_SPARE - _spare_bytes) // size, 0)]
            _spare_bytes += size * len(blocks)


def _take(size: int) -> mmap.mmap:
    for block in tuple(_spare):
        if len(block) == size:
            with contextlib.suppress(ValueError):  # Another thread was quicker.
                _spare.remove(block)
                return block
    if _release_at_miss:
        release()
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
