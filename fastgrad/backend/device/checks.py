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

import numpy as np

from fastgrad.backend import Array, lock
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.tracing import recording

LATE = "The device reported this after the call that caused it."

_pending: collections.deque[tuple[Any, Array, Callable[[], None]]] = collections.deque()


def require(ok: Any, complain: Callable[[], None]) -> None:
    """Call `complain`, now or later, unless `ok`, a boolean or an array of one, is True."""
    if not on_device(ok):
        if not ok:
            if tape := recording():  # A replay could not give a warning.
                tape.give_up("a check on its values has failed")
            complain()
        return
    if tape := recording():
        tape.check(require, ok, complain)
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
    if not (wait or _pending):
        return
    with lock:
        while _pending and (wait or _pending[0][0].done):
            arrival, verdicts, complain = _pending.popleft()
            if wait:
                arrival.synchronize()
            try:
                if not verdicts.all():
                    complain()
            except Exception as error:
                error.add_note(LATE)
                raise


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


def in_range(indices: Array, low: int, high: int, what: str) -> Any:
    """Raise IndexError unless `low <= indices < high`, and return the verdict."""
    if type(indices) is np.ndarray and indices.size:
        # These start several times sooner than `min` and `max`.
        least, most = indices.item(indices.argmin()), indices.item(indices.argmax())
        if least < low or most >= high:
            _refuse(f"index {least if least < low else most}", low, high, what)
        return np.True_
    ok: Any = indices.size == 0 or ((indices >= low) & (indices < high)).all()
    require(ok, lambda: _refuse("an index", low, high, what))  # The array may be reused by then.
    return ok


def _refuse(culprit: str, low: int, high: int, what: str) -> None:
    raise IndexError(f"{culprit} is out of bounds for {what}; use {low} to {high - 1}.")
