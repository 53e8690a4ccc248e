"""Checks on values that may live on a device.

Reading a device's verdict would make the host wait for it. So the verdict is sent off in the
background, and acted on by the first check after it has arrived, or before the next download:
no value reaches the host ahead of the error that concerns it.
"""

import atexit
import collections
import threading
from collections.abc import Callable
from typing import Any

from fastgrad.backend import Array
from fastgrad.backend.choice import on_device

_pending: collections.deque[tuple[Any, Array, Callable[[], None]]] = collections.deque()
_lock = threading.RLock()


def require(ok: Array, complain: Callable[[], None]) -> None:
    """Call `complain`, now or later, unless the one-element array `ok` holds True."""
    if not on_device(ok):
        if not ok:
            complain()
        return
    import cupy
    import cupyx

    settle(wait=False)
    verdict = cupyx.empty_pinned(ok.shape, bool)
    with ok.device:
        ok.get(out=verdict, blocking=False)
        arrival = cupy.cuda.Event(disable_timing=True)
        arrival.record()
    _pending.append((arrival, verdict, complain))


@atexit.register
def settle(wait: bool = True) -> None:
    """Act on the verdicts that have arrived, or wait for them all."""
    with _lock:
        while _pending and (wait or _pending[0][0].done):
            arrival, verdict, complain = _pending.popleft()
            if wait:
                arrival.synchronize()
            if not verdict:
                complain()


def in_range(indices: Array, low: int, high: int, what: str) -> Array:
    """Raise IndexError unless `low <= indices < high`, and return the verdict."""
    ok = indices.size == 0 or (indices.min() >= low) & (indices.max() < high)

    def complain() -> None:
        if on_device(indices):  # The array may have been reused since.
            culprit = "an index"
        else:
            culprit = f"index {indices.min() if indices.min() < low else indices.max()}"
        raise IndexError(f"{culprit} is out of bounds for {what}; use {low} to {high - 1}.")

    require(ok, complain)
    return ok
