"""`fg.jit`, and the function that it returns."""

import contextlib
import functools
import os
import pkgutil
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from fastgrad.autograd.mode import mode
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.device.tracing import recording
from fastgrad.jit.recordings import AS_IT_IS, Recordings

P = ParamSpec("P")
R = TypeVar("R")


def jit(function: Callable[P, R]) -> "Jitted[P, R]":
    """Return a function that records what `function` does to arrays, and replays that compiled.

    It gives what `function` would have given, to rounding, and leaves the same parameters,
    gradients, versions and optimizer state. Arrays and floats among the arguments are inputs;
    their layouts, and all other values, pick the recording. What cannot be replayed runs as it is,
    and `explain` says why. A function that changes Python's state, or draws from NumPy's
    generators, is refused with RuntimeError.
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not {type(function).__name__}.")
    return Jitted(function)


class Jitted(Generic[P, R]):
    """What `jit` returns."""

    is_jitted = True

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._recordings, self._lock = Recordings(function), threading.RLock()
        _all.add(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if recording() is None and get_backend() != "numpy" and not mode.private:
            with self._lock:
                result: R = self._recordings.replay(args, kwargs)
            if result is not AS_IT_IS:
                return result
        return self.__wrapped__(*args, **kwargs)

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Return what a call with these arguments does. It may record, but it changes nothing."""
        with self._lock:
            return self._recordings.explain(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """Pickle by name if it has taken its function's place, as a decorator does."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return jit, (self.__wrapped__,)


class _Method(functools.partial[Any]):
    """A jitted function, bound to an instance."""

    def explain(self, *args: Any, **kwargs: Any) -> str:
        jitted: Any = self.func
        return str(jitted.explain(*self.args, *args, **kwargs))


_all: weakref.WeakSet[Jitted[Any, Any]] = weakref.WeakSet()


def _renew_locks() -> None:
    for jitted in _all:
        jitted._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
