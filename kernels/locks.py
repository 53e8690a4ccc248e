"""The library's shared lock, and helpers that stay safe if another thread forks."""

import _signal  # type: ignore[import-not-found]  # The enums of `signal` take ten times as long.
import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

lock = threading.RLock()
"""Held while compiling, adding to a `.grad` or stepping an optimizer.

`fg.jit` holds it from a write until that can no longer be undone. A fork waits for it, so the child
inherits no half-finished step.
"""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@contextlib.contextmanager
def atomic() -> Iterator[None]:
    """Hold the lock, and put off Python's handlers of Ctrl-C and SIGTERM until the block ends."""
    handlers: dict[int, Any] = {}
    arrived: list[tuple[int, Any]] = []
    with lock:
        try:
            if threading.current_thread() is threading.main_thread():  # Handlers run nowhere else.
                for number in (_signal.SIGINT, _signal.SIGTERM):
                    if callable(handler := _signal.getsignal(number)):
                        handlers[number] = handler
                        _signal.signal(number, lambda *received: arrived.append(received))
            yield
        finally:
            for number, handler in reversed(handlers.items()):
                _signal.signal(number, handler)
            for number, frame in arrived:
                handlers[number](number, frame)


@functools.cache
def imported(name: str) -> Any:
    """Import a module on first use, under the lock: a child forked in mid-import would hang."""
    with lock:
        return importlib.import_module(name)


class cached_property(Generic[T]):
    """`functools.cached_property` without Python 3.11's lock, which a fork could leave held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
