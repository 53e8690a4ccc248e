"""A recording is trusted if the function changed none of Python's state, and a second agrees."""

import re
from collections.abc import Callable
from typing import Any

from fastgrad.backend.device.tracing import Unrecordable
from fastgrad.jit.arguments import objects_among
from fastgrad.jit.reach import Reach, reach
from fastgrad.jit.record import ArgumentChanged, Trace, record

_MOST_RUNS = 4  # The first may fill caches.


def trusted_trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Reach, Trace]:
    """Return what the function reaches, and its trace. Raise `Unrecordable`, or refuse it."""
    reached = earlier = None
    for _ in range(_MOST_RUNS):
        reached = reached or reach(function, objects_among(args, kwargs))
        if reached.obstacle:
            raise Unrecordable(reached.obstacle)
        try:
            trace = record(function, (args, kwargs), reached.tensors, reached.optimizers)
        except ArgumentChanged:
            raise _refusal(function, "changes a list or a dict that it is given") from None
        finally:
            change = reached.effect()
            reached.restore()
            if change and change.kind in ("python", "draw"):
                verb = "draws from" if change.kind == "draw" else "changes"
                raise _refusal(function, f"{verb} {change.path}") from None
        if change and change.kind == "array":
            raise Unrecordable(f"it writes to {change.path}, a plain array that is no argument")
        if change:
            reached = earlier = None
        elif earlier is None:
            earlier = trace
        elif _agree(earlier, trace):
            return reached, trace
        else:
            raise Unrecordable("two runs on the same arguments did different things")
    raise Unrecordable("it keeps changing a cache")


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
