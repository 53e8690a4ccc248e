"""How many threads a CPU kernel may use. `cpu/team.py` has the threads themselves.

Threads claim chunks of work until none are left. Chunks depend on the problem alone, and partial
results are combined in chunk order, so the number of threads never changes a bit of the result.
"""

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Iterator

# Each further thread needs this much to stream. It starts in a microsecond, or ten if asleep.
SERIAL_BYTES = 3 << 16

_limit: int | None = None


class _Planned(threading.local):
    limit = 0


_planned = _Planned()


def get_num_threads() -> int:
    """Return the most threads that a CPU kernel may use."""
    return _limit or _default_limit()


def set_num_threads(n: int) -> None:
    """Limit CPU kernels to `n` threads."""
    global _limit
    if operator.index(n) < 1:
        raise ValueError(f"The number of threads must be at least 1, got {n}.")
    _limit = int(n)


def threads_for(nbytes: int) -> int:
    """Return how many threads are worth waking to stream `nbytes`."""
    return min(_planned.limit or get_num_threads(), 1 + nbytes // SERIAL_BYTES)


@contextlib.contextmanager
def planning_ahead() -> Iterator[None]:
    """Have this thread's `threads_for` allow for a limit that is later lifted to the default."""
    before, _planned.limit = _planned.limit, max(get_num_threads(), _default_limit())
    try:
        yield
    finally:
        _planned.limit = before


@functools.cache
def _default_limit() -> int:
    if text := os.environ.get("FASTGRAD_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"FASTGRAD_NUM_THREADS must be a positive integer, got {text!r}.")
        return int(text)
    # OpenMP's variable lists a count for each level of nesting, and is not ours to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
