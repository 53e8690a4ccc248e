"""Scratch memory of which each thread has its own part."""

import numpy as np

from ..interface import Array
from .jit import scratch
from .memory import Pointer
from .values import Value

_MOST_KEPT = 1 << 22  # Bytes of scratch memory that outlive a call.


def room_for(workers: int, words: int) -> Array:
    """Return scratch memory with this many words for each thread."""
    nbytes = 8 * workers * words + 64
    return scratch(nbytes) if nbytes <= _MOST_KEPT else np.empty(nbytes, np.uint8)


def own_room(ticket: Pointer, room: Pointer, words: Value) -> Pointer:
    """Return this thread's part of `room_for`, which starts on a cache line."""
    return (room + (-room.address & 63)).view(np.int64) + ticket[0] * words
