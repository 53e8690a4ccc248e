"""All the passes, in their order."""

import operator

from fastgrad.backend import Array
from fastgrad.jit.passes.flatten import flatten
from fastgrad.jit.passes.fuse import fuse
from fastgrad.jit.passes.lower import lower
from fastgrad.jit.passes.schedule import Run
from fastgrad.jit.passes.simplify import postpone_writes, prune, skip_copies
from fastgrad.jit.passes.unroll import unrolled
from fastgrad.jit.record import Trace
from fastgrad.jit.steps import Step


def plan(trace: Trace) -> tuple[list[Step | Run], Array]:
    """Return the steps that a replay takes, and the registers of its scalar ones."""
    buffers, results = trace.buffers, {ref.buffer for ref in trace.results.refs()}
    steps = lower(trace.steps, buffers)
    steps = prune(skip_copies(steps, buffers, results), buffers, results)
    steps = postpone_writes(steps, buffers)
    steps = prune(fuse(steps, buffers), buffers, results)
    narrow = [unrolled(step, buffers) for step in steps]
    if any(map(operator.is_not, narrow, steps)):
        steps = prune(fuse(narrow, buffers), buffers, results)
    return flatten(steps, buffers, results)
