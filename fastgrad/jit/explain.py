"""A replay's steps, in words."""

import collections
from collections.abc import Sequence
from typing import Any

from fastgrad.jit.passes.loops import is_summed
from fastgrad.jit.passes.schedule import Run
from fastgrad.jit.steps import EFFECTS, Call, Kernel, Loop
from fastgrad.kernels.expression import ancestors

_UNNAMED = "input", "constant", "fence", "cast"
_MOST_LINES = 12


def lines(steps: Sequence[Any]) -> list[str]:
    """Return lines on the fused loops, the scalar steps, the kernels and the calls."""
    loops, calls, kernels = (collections.Counter[str]() for _ in range(3))
    scalars = 0
    for step in steps:
        if isinstance(step, Loop):
            loops[_loop(step)] += 1
        elif isinstance(step, Run):
            function = step.operation.function
            scalars += len(step.rows) // (1 + len(function.inputs)) if function else 0
        elif isinstance(step.function, Kernel):
            kernels[step.function.name] += 1
        else:
            calls[_call(step)] += 1
    sections = ("fused loops", loops), ("kernels", kernels), ("left as calls", calls)
    found = [f"scalar steps: {scalars:,}"] if scalars else []
    for title, counts in sections:
        found += [f"{title}: {counts.total():,}"] if counts else []
        for text, n in counts.most_common(_MOST_LINES):
            found.append(f"  {text}" + (f" ({n:,} times)" if n > 1 else ""))
        found += ["  ..."] if len(counts) > _MOST_LINES else []
    return found


def _loop(loop: Loop) -> str:
    names = [node.op for node in ancestors(loop.function.outputs) if node.op not in _UNNAMED]
    sums = sum(map(is_summed, loop.outs))
    results = [
        f"{n} {what}" for n, what in ((len(loop.outs) - sums, "stored"), (sums, "summed")) if n
    ]
    shape = " x ".join(map(str, loop.shape)) or "1"
    return f"{shape}: {' '.join(dict.fromkeys(names)) or 'copy'}; {', '.join(results)}"


def _call(call: Call) -> str:
    name = call.name or getattr(call.function, "name", None) or call.function.__name__
    if name == "expect":
        return f"a guard: it ends the replay if {call.args[-1]}"
    if EFFECTS in call.writes:
        return f"{name}: it has state of its own, which is read afresh"
    return f"{name}: {call.reason or 'it has no compiled form for these arguments'}"
