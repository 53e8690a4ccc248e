"""The threads that CPU kernels share.

Numba's own parallel loops are avoided: its OpenMP layer spins against OpenBLAS and does not
survive a fork, and its workqueue layer aborts when two Python threads call it. Here a kernel
releases the GIL and claims chunks from an atomic counter until none are left. Chunks depend on
the problem alone, and partial results are combined in chunk order, so the number of threads
never changes a bit of the result.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

# Waking a thread costs 30 to 100 µs, which streaming repays from about this many bytes.
SERIAL_BYTES = 3 << 20

_limit: int | None = None


def get_num_threads() -> int:
    """Return the most threads that a CPU kernel may use."""
    return _limit or _default_limit()


def set_num_threads(n: int) -> None:
    """Limit CPU kernels to `n` threads. Matrix products follow the BLAS library's own setting."""
    global _limit
    if operator.index(n) < 1:
        raise ValueError(f"The number of threads must be at least 1, got {n}.")
    _limit = int(n)


def threads_for(nbytes: int) -> int:
    """Return how many threads are worth waking to stream `nbytes`."""
    return min(get_num_threads(), 1 + nbytes // SERIAL_BYTES)


def run(kernel: Callable[..., None], threads: int, *args: object) -> None:
    """Call `kernel(ticket, *args)` on up to `threads` threads, this one included."""
    ticket = np.zeros(1, np.int64)  # The shared counter: the number of the next unclaimed chunk.
    if threads == 1:
        kernel(ticket, *args)
        return
    workers: list[Future[None]] = []
    held = list(args)  # A cancelled call stays queued for a while, and must not keep them alive.
    try:
        pool = _pool(get_num_threads())
        with contextlib.suppress(RuntimeError):  # No thread can start at interpreter shutdown.
            workers.extend(pool.submit(lambda: kernel(ticket, *held)) for _ in range(threads - 1))
        kernel(ticket, *args)
    finally:
        for worker in workers:
            if not worker.cancel():
                worker.result()
        held.clear()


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


@functools.lru_cache(maxsize=1)
def _pool(limit: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(limit - 1, 1), thread_name_prefix="fastgrad")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
