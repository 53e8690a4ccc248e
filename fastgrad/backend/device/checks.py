"""Checks on values that may live on a GPU, where the error is raised late.

Reading a check's boolean result, its "verdict", would make the host wait. So it is copied in the
background, and acted on by the first check after it has arrived, or before the next download: no
value reaches the host ahead of the error that concerns it.
"""

import atexit
import collections
import sys
import traceback
from collections.abc import Callable
from typing import Any

from fastgrad.backend import Array, lock
from fastgrad.backend.device.choice import on_device

_pending: collections.deque[tuple[Any, Array, Callable[[], None]]] = collections.deque()


def require(ok: Any, complain: Callable[[], None]) -> None:
    """Call `complain`, now or later, unless `ok`, a boolean or an array of one, is True."""
    if not on_device(ok):
        if not ok:
            complain()
        return
    settle(wait=False)
    verdict = new_verdicts(ok.shape)
    with ok.device:
        ok.get(out=verdict, blocking=False)
        expect(verdict, complain)


def new_verdicts(shape: tuple[int, ...]) -> Array:
    """Return booleans, all True, in host memory that a device can write."""
    import cupyx

    verdicts = cupyx.empty_pinned(shape, bool)
    verdicts.fill(True)
    return verdicts


def expect(verdicts: Array, complain: Callable[[], None]) -> None:
    """Call `complain` later, if the work queued so far leaves one of `new_verdicts` False."""
    import cupy

    arrival = cupy.cuda.Event(disable_timing=True)
    arrival.record()
    _pending.append((arrival, verdicts, complain))


def settle(wait: bool = True) -> None:
    """Raise for any failed check: among all of them, or without `wait` those that have finished."""
    with lock:
        while _pending and (wait or _pending[0][0].done):
            arrival, verdicts, complain = _pending.popleft()
            if wait:
                arrival.synchronize()
            if not verdicts.all():
                complain()


@atexit.register
def _settle_at_exit() -> None:
    try:
        settle()
    except Exception:
        traceback.print_exc()
        sys.stderr = _FailingAtExit(sys.stderr)


class _FailingAtExit:
    """A stream whose last flush fails, which makes Python exit with status 120.

    An exit handler cannot set the status otherwise, short of `os._exit`, which would lose what the
    program's open files still buffer.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._is_finalizing = stream, sys.is_finalizing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if self._is_finalizing():
            raise OSError("The device reported a fault.")


def in_range(indices: Array, low: int, high: int, what: str) -> Array:
    """Raise IndexError unless `low <= indices < high`, and return the verdict."""
    ok: Any = indices.size == 0 or (indices.min() >= low) & (indices.max() < high)

    def complain() -> None:
        if on_device(indices):  # The array may have been reused since.
            culprit = "an index"
        else:
            culprit = f"index {indices.min() if indices.min() < low else indices.max()}"
        raise IndexError(f"{culprit} is out of bounds for {what}; use {low} to {high - 1}.")

    require(ok, complain)
    return ok
