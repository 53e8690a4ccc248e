"""`fg.jit`: for each call, picks a recording, makes one, or runs the function as it is."""

import contextlib
import functools
import gc
import os
import pkgutil
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.device.tracing import Unrecordable, recording
from fastgrad.jit import explain
from fastgrad.jit.arguments import Same, described
from fastgrad.jit.reach import Reach, reach
from fastgrad.jit.record import ArgumentChanged, Trace, record
from fastgrad.jit.replay import Replay, Unfit, plan
from fastgrad.jit.steps import Diverged
from fastgrad.jit.templates import leaves

P = ParamSpec("P")
R = TypeVar("R")

MOST_KEYS, MOST_BRANCHES = 32, 4
"""How many kinds of call have their recordings kept, and how many each of those has."""

_FREE, _REPAID = 12, 1 / 16
_AS_IT_IS = object()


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


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A long recording makes millions of tuples, and looking for cycles would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Method(functools.partial[Any]):
    """A jitted function, bound to an instance."""

    def explain(self, *args: Any, **kwargs: Any) -> str:
        jitted: Any = self.func
        return str(jitted.explain(*self.args, *args, **kwargs))


class _Recording(NamedTuple):
    reached: Reach
    replay: Replay
    lines: list[str]


class _Entry:
    """All that is known of the calls that have one key."""

    def __init__(self) -> None:
        self.recordings: list[_Recording] = []  # The last used first.
        self.obstacle: str | None = None  # Why the last call ran as it is.
        self.failures = self.wait = 0


class Jitted(Generic[P, R]):
    """What `jit` returns."""

    is_jitted = True

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._lock = function, threading.RLock()
        self._entries: dict[Hashable, _Entry] = {}  # The last made last.
        self._why: str | None = None
        self._debt, self._misses = 0.0, 0
        _all.add(self)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """Pickle by name if it has taken its function's place, as a decorator does."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return jit, (self.__wrapped__,)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if recording() is None and get_backend() != "numpy" and not mode.private:
            try:
                key, inputs = _key(args, kwargs)
            except Unrecordable:
                pass
            else:
                with self._lock:
                    result: R = self._replayed(key, inputs, args, kwargs)
                if result is not _AS_IT_IS:
                    return result
        return self.__wrapped__(*args, **kwargs)

    def _replayed(self, key: Hashable, inputs: list[Any], args: Any, kwargs: Any) -> Any:
        entry, why = self._entries.get(key), None
        if entry is None:
            entry = self._entry(key)
        recordings = entry.recordings
        for candidate in recordings:
            if not candidate.reached.holds():
                change = candidate.reached.change()
                why = why or f"{change.path if change else 'something that it reaches'} has changed"
                continue
            try:
                result = candidate.replay(inputs)
            except Exception as error:
                why = _cause(error)
                if not isinstance(error, Diverged) or isinstance(error, Unfit):
                    entry.obstacle = why
                    return _AS_IT_IS
                continue
            if why:
                recordings.remove(candidate)
                recordings.insert(0, candidate)
            if self._debt > 0:
                self._debt -= _REPAID
            return result
        if not self._may_record(entry, why) or not (new := self._record(entry, args, kwargs, why)):
            return _AS_IT_IS
        try:
            return new.replay(inputs)
        except Exception as error:
            self._fail(entry, _cause(error))
            if not isinstance(error, Unfit):
                entry.recordings.remove(new)
            return _AS_IT_IS

    def _entry(self, key: Hashable) -> _Entry:
        if key not in self._entries:
            if len(self._entries) >= MOST_KEYS:
                idle = (old for old, entry in self._entries.items() if not entry.recordings)
                del self._entries[next(idle, next(iter(self._entries)))]
            self._entries[key] = _Entry()
        return self._entries[key]

    def _may_record(self, entry: _Entry, why: str | None) -> bool:
        """Recordings that replays have not repaid double the wait for the next."""
        self._misses += 1
        entry.wait -= 1
        if entry.wait >= 0:
            return False
        if self._misses >= 2 ** (self._debt - _FREE):
            return True
        entry.obstacle = f"it has had to record too often, last because {why or self._why}"
        entry.recordings.clear()  # Trying them would only add to the time.
        return False

    def _fail(self, entry: _Entry, obstacle: str) -> None:
        entry.obstacle, entry.failures = obstacle, entry.failures + 1
        entry.wait = 8 ** (entry.failures - 1) - 1

    @_without_collecting()
    def _record(self, entry: _Entry, args: Any, kwargs: Any, why: str | None) -> _Recording | None:
        if why or any(other.recordings for other in self._entries.values()):
            self._why = why or "its arguments had other shapes, dtypes, strides or values"
        self._misses, self._debt = 0, max(self._debt, 0) + 1
        try:
            reached, trace = self._traced(args, kwargs)
            if trace.differs_from(self._traced(args, kwargs, reached)[1]):
                raise _refusal(self, "does not do the same twice, as if it drew random numbers")
        except Unrecordable as obstacle:
            self._fail(entry, str(obstacle))
            return None
        steps, registers = plan(trace)
        new = _Recording(reached, Replay(trace, steps, registers), explain.described(steps))
        entry.recordings[:] = [new, *entry.recordings][:MOST_BRANCHES]
        entry.obstacle, entry.failures = None, 0
        return new

    def _traced(self, args: Any, kwargs: Any, reached: Reach | None = None) -> tuple[Reach, Trace]:
        function = self.__wrapped__
        for _ in range(3):  # The first runs may fill caches.
            reached = reached or reach(function, _objects(args, kwargs))
            if reached.obstacle:
                raise Unrecordable(reached.obstacle)
            try:
                trace = record(function, (args, kwargs), reached.tensors, reached.optimizers)
            except ArgumentChanged:
                raise _refusal(self, "changes a list or a dict that it is given") from None
            finally:
                change = reached.effect()
                reached.restore()
                if change and change.kind in ("python", "draw"):
                    verb = "draws from" if change.kind == "draw" else "changes"
                    raise _refusal(self, f"{verb} {change.path}") from None
            if change is None:
                return reached, trace
            if change.kind == "array":
                break
            reached = None
        raise Unrecordable(f"it changes {change.path}")

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Return what a call with these arguments does. It may record, but it changes nothing."""
        name = getattr(self, "__name__", "The function")
        if get_backend() == "numpy":
            return f"{name} runs as it is, because the backend is numpy."
        try:
            key = _key(args, kwargs)[0]
        except Unrecordable as obstacle:
            return f"{name} runs as it is, because {obstacle}."
        with self._lock:
            entry = self._entry(key)
            found = next((x for x in entry.recordings if x.reached.holds()), None)
            if not found and not entry.obstacle:
                change = entry.recordings and entry.recordings[0].reached.change()
                found = self._record(entry, args, kwargs, change and f"{change.path} has changed")
            lines = [f"{name} is replayed.", *found.lines] if found else []
            if entry.obstacle:
                when = "It last ran" if found else f"{name} runs"
                lines.append(f"{when} as it is, because {entry.obstacle}.")
            if self._why:
                lines.append(f"It last recorded again because {self._why}.")
        return "\n".join(lines)


def _key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    key: list[Hashable] = [mode.recording, mode.differentiating, mode.drops_out]
    key += np.geterr().values()
    inputs: list[Any] = []
    described(args, key, inputs)
    if kwargs:
        described([kwargs], key, inputs)
    return tuple(key), inputs


def _objects(args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments that are neither inputs nor plain values, by some name."""
    found = {}
    for name, argument in (*enumerate(args), *kwargs.items()):
        for i, leaf in enumerate(leaves(argument)):
            described([leaf], key := [], inputs := [])
            if not inputs and isinstance(key[0], Same):
                found[f"args[{name!r}]" + ("" if leaf is argument else f"[{i}]")] = leaf
    return found


def _cause(error: Exception) -> str:
    if isinstance(error, Diverged):
        return str(error)
    if get_backend() == "cuda":  # It may be an earlier call's, which a device reports late.
        raise error
    return f"it raises {type(error).__name__}"


def _refusal(jitted: Any, what: str) -> RuntimeError:
    return RuntimeError(
        f"fg.jit cannot replay {getattr(jitted, '__name__', 'this function')}, which {what}. Do that "
        "outside the function, and pass the result as an argument; dropout needs no such change."
    )


_all: weakref.WeakSet[Jitted[Any, Any]] = weakref.WeakSet()


def _renew_locks() -> None:
    for jitted in _all:
        jitted._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
