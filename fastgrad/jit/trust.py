"""A recording is trusted if the function changed none of Python's state, and a second agrees."""

import re
from collections.abc import Callable
from typing import Any

from fastgrad.backend.device.tracing import Unrecordable
from fastgrad.jit.arguments import objects_among
from fastgrad.jit.reach import Reach, reach
from fastgrad.jit.record import ArgumentChanged, Trace, record


def trusted_trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Reach, Trace]:
    """Return what the function reaches, and its trace. Raise `Unrecordable`, or refuse it."""
    reached = reach(function, objects_among(args, kwargs))
    if reached.obstacle:
        raise Unrecordable(reached.obstacle)
    first, second = (_without_a_mark(function, (args, kwargs), reached) for _ in range(2))
    if not _agree(first, second):
        raise Unrecordable("two runs on the same arguments did different things")
    return reached, first


def _without_a_mark(function: Callable[..., Any], arguments: Any, reached: Reach) -> Trace:
    try:
        trace = record(function, arguments, reached)
    except ArgumentChanged:
        raise _refusal(function, "changes a list or a dict that it is given") from None
    finally:  # If it was cut short, it may have had no time to put something back.
        change = reached.effect()
        reached.restore()
    if change is None:
        return trace
    if change.kind in ("python", "draw"):
        verb = "draws from" if change.kind == "draw" else "changes"
        raise _refusal(function, f"{verb} {change.path}")
    # Running it as it is fills a cache with real values, for the next recording.
    raise Unrecordable(f"{change.path} changes while it runs")


def name_of(function: Callable[..., Any]) -> str:
    """Return what to call a function in a message."""
    return str(getattr(function, "__name__", type(function).__name__))


def _refusal(function: Callable[..., Any], what: str) -> RuntimeError:
    return RuntimeError(
        f"fg.jit cannot replay {name_of(function)}, which {what}. Do that outside the function, "
        "and pass the result as an argument; fastgrad's dropout may stay."
    )


def _agree(first: Trace, second: Trace) -> bool:
    ours, theirs = map(_contents, (first, second))
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(a == b or _text(a) == _text(b) for a, b in pairs)


def _contents(trace: Trace) -> list[Any]:
    constants = [x.value.base for x in trace.buffers if x.value is not None]
    return [*trace.steps, *constants, _text(trace.results.returned)]


def _text(value: Any) -> str:
    """A NaN is unequal to itself, and so is a closure that is made anew."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
