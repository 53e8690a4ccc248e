"""One function's recordings: which serves a call, and whether to make another."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fastgrad.autograd.mode import without_collecting
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.device.tracing import Unrecordable
from fastgrad.jit import explain
from fastgrad.jit.arguments import key_and_inputs
from fastgrad.jit.passes.plan import plan
from fastgrad.jit.reach import Reach
from fastgrad.jit.replay import Replay, Unfit
from fastgrad.jit.steps import Diverged
from fastgrad.jit.trust import name_of, trusted_trace

AS_IT_IS = object()
"""Stands for the result where the function must be run as it is. Nothing has been changed."""

MOST_KEYS, MOST_BRANCHES = 32, 4
"""How many kinds of call have their recordings kept, and how many each of those has."""

# A recording is a debt of 1, of which each replay repays a part. Each beyond the free ones doubles
# the number of calls that run as they are before the next.
_FREE, _REPAID = 12, 1 / 16


class _Recording(NamedTuple):
    reached: Reach
    replay: Replay
    lines: list[str]


class _Entry:
    """All that is known of the calls that have one key."""

    def __init__(self) -> None:
        self.recordings: list[_Recording] = []  # The last used first.
        self.obstacle: str | None = None  # Why a call last ran as it is.
        self.failures = self.wait = 0

    def fail(self, obstacle: str) -> None:
        """Note that a recording came to nothing, and wait longer for the next."""
        self.obstacle, self.wait = obstacle, 8**self.failures - 1
        self.failures += 1


class Recordings:
    """The recordings of `function`, for one thread at a time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.entries: dict[Hashable, _Entry] = {}
        self._why: str | None = None
        self._debt, self._misses = 0.0, 0

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the call's result, or `AS_IT_IS`."""
        try:
            key, inputs = key_and_inputs(args, kwargs)
        except Unrecordable:
            return AS_IT_IS
        entry, why = self.entries.get(key) or self._new_entry(key), None
        for candidate in entry.recordings:
            if not candidate.reached.holds():
                why = why or _change(candidate)
                continue
            try:
                result = candidate.replay(inputs)
            except Exception as error:
                why = _cause(error)
                if type(error) is Diverged:
                    continue
                entry.obstacle = why
                return AS_IT_IS
            if why:
                entry.recordings.sort(key=lambda other: other is not candidate)
            self._debt -= _REPAID
            return result
        if not self._may_record(entry, why) or not (new := self._record(entry, args, kwargs, why)):
            return AS_IT_IS
        try:
            return new.replay(inputs)
        except Exception as error:
            entry.fail(_cause(error))
            if not isinstance(error, Unfit):
                del entry.recordings[0]
            return AS_IT_IS

    def _new_entry(self, key: Hashable) -> _Entry:
        if len(self.entries) >= MOST_KEYS:
            del self.entries[min(self.entries, key=lambda old: bool(self.entries[old].recordings))]
        return self.entries.setdefault(key, _Entry())

    def _may_record(self, entry: _Entry, why: str | None) -> bool:
        self._misses += 1
        entry.wait -= 1
        if entry.wait >= 0:
            return False
        if self._misses >= 2 ** (self._debt - _FREE):
            return True
        entry.obstacle = f"it has had to record too often, last because {why or self._why}"
        entry.recordings.clear()  # Trying them would only add to the time.
        return False

    def _record(self, entry: _Entry, args: Any, kwargs: Any, why: str | None) -> _Recording | None:
        if why or any(other.recordings for other in self.entries.values()):
            self._why = why or "its arguments had other shapes, dtypes, strides or values"
        with without_collecting():
            try:
                made = _recording(self._function, args, kwargs)
            except Unrecordable as obstacle:
                entry.fail(str(obstacle))
                new = None
            else:
                entry.recordings[:] = [made, *entry.recordings][:MOST_BRANCHES]
                entry.obstacle, new = None, made
        self._misses, self._debt = 0, max(self._debt, 0) + 1
        return new

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Return what such a call does, in a few lines."""
        name = name_of(self._function)
        try:
            if get_backend() == "numpy":
                raise Unrecordable("the backend is numpy")
            key = key_and_inputs(args, kwargs)[0]
        except Unrecordable as obstacle:
            return f"{name} runs as it is, because {obstacle}."
        entry = self.entries.get(key) or self._new_entry(key)
        found = next((x for x in entry.recordings if x.reached.holds()), None)
        if not found and not entry.obstacle:
            found = self._record(entry, args, kwargs, next(map(_change, entry.recordings), None))
        lines = [f"{name} is replayed.", *found.lines] if found else []
        if entry.obstacle:
            when = "It once ran" if found else f"{name} runs"
            lines.append(f"{when} as it is, because {entry.obstacle}.")
        if self._why:
            lines.append(f"It last recorded again because {self._why}.")
        return "\n".join(lines)


def _recording(function: Callable[..., Any], args: Any, kwargs: Any) -> _Recording:
    """The trace dies here, before the cycle collector is back to walk over it."""
    reached, trace = trusted_trace(function, args, kwargs)
    steps, registers = plan(trace)
    return _Recording(reached, Replay(trace, steps, registers), explain.lines(steps))


def _change(recording: _Recording) -> str:
    change = recording.reached.change()
    return f"{change.path if change else 'something that it reaches'} has changed"


def _cause(error: Exception) -> str:
    if checks.LATE in getattr(error, "__notes__", ()):  # Running the function would not repeat it.
        raise error
    return str(error) if isinstance(error, Diverged) else f"it raises {type(error).__name__}"
