"""How much memory a call takes."""

import tracemalloc
from collections.abc import Callable

from fastgrad.backend.device import pool


def peak_bytes(call: Callable[[], object]) -> int:
    """Return the most that Python and NumPy held for `call`. The kernels allocate nothing."""
    pool.release()  # Or it would reuse memory unseen.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def allocated(workload: str, step: Callable[[], object], param_bytes: int) -> str:
    """Return `workload` with the most that a step allocates. Raise if that nears `param_bytes`."""
    peak = peak_bytes(step)
    if peak > param_bytes / 2:
        raise AssertionError(f"{workload} allocates {peak:,} bytes to update {param_bytes:,}.")
    return f"{workload} (allocates {peak / 1024:.0f} KiB)"
