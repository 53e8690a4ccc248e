"""Passes that only drop or reorder steps."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

from fastgrad.jit.steps import CHECKS, Buffers, Call, Loop, Ref, Step
from fastgrad.jit.templates import mapped
from fastgrad.kernels.expression import Function, ancestors


def covers(ref: Ref, buffers: Buffers) -> bool:
    """Return whether a loop's output is all of its buffer."""
    return _fills(ref[1:], buffers[ref.buffer].whole[1:])


@functools.lru_cache(maxsize=1024)
def _fills(view: tuple[Any, ...], whole: tuple[Any, ...]) -> bool:
    """Return whether a view leaves out no byte of another's span. Both are `Ref`s less a buffer."""
    ref = Ref(0, *view)
    (low, high), count = ref.span(), math.prod(itertools.compress(ref.shape, ref.strides))
    return high - low == count * ref.dtype.itemsize and (low, high) == Ref(0, *whole).span()


def prune(steps: Sequence[Step], buffers: Buffers, results: Collection[int]) -> list[Step]:
    """Drop the loops, and their outputs, that nothing reads. A call stays, as it may raise."""
    live, kept = {*results, *buffers.inputs()}, []
    for step in reversed(steps):
        if isinstance(step, Loop):
            wanted = [i for i, out in enumerate(step.outs) if out.buffer in live]
            if not wanted:
                continue
            if len(wanted) < len(step.outs):
                step = _with_outputs(step, wanted)
            live.difference_update([out.buffer for out in step.outs if covers(out, buffers)])
        live.update(step.reads)
        kept.append(step)
    return kept[::-1]


def _with_outputs(loop: Loop, wanted: Sequence[int]) -> Loop:
    outputs = [loop.function.outputs[i] for i in wanted]
    used = set(ancestors(outputs))
    inputs = {x: ref for x, ref in zip(loop.function.inputs, loop.inputs, strict=True) if x in used}
    function = Function(tuple(inputs), tuple(outputs))
    return Loop(function, list(inputs.values()), [loop.outs[i] for i in wanted], loop.shape)


def skip_copies(steps: Sequence[Step], buffers: Buffers, results: Collection[int]) -> list[Step]:
    """Read the original in place of a copy, if neither is written afterwards.

    Backward copies each plain array that it needs, in case the caller changes that.
    """
    last_write = {buffer: i for i, step in enumerate(steps) for buffer in step.writes}
    originals: dict[int, Ref] = {}

    def renamed(leaf: object) -> object:
        if type(leaf) is not Ref or (original := originals.get(leaf.buffer)) is None:
            return leaf
        return leaf._replace(buffer=original.buffer, offset=original.offset + leaf.offset)

    kept: list[Step] = []
    for i, step in enumerate(steps):
        if not originals.keys().isdisjoint(step.reads):
            if isinstance(step, Call):
                reads = frozenset(originals[x].buffer if x in originals else x for x in step.reads)
                args, kwargs = mapped(renamed, (step.args, step.kwargs))
                step = step._replace(args=args, kwargs=kwargs, reads=reads)
            else:
                field = "inputs" if isinstance(step, Loop) else "ok"
                step = step._replace(**{field: mapped(renamed, getattr(step, field))})
        if isinstance(step, Loop) and step.function.outputs[0] is step.function.inputs[0]:
            source, out = step.inputs[0], step.outs[0]
            is_private = buffers[out.buffer].role == "temporary" and out.buffer not in results
            is_final = last_write[out.buffer] == i > last_write.get(source.buffer, -1)
            is_alike = source.strides == out.strides and 0 not in out.strides
            if is_private and is_final and is_alike and covers(out, buffers):
                originals[out.buffer] = source
        kept.append(step)
    return kept


def postpone_writes(steps: Sequence[Step], buffers: Buffers) -> list[Step]:
    """Move writes to the caller's memory, and all that depends on them, behind the other steps.

    A check that fails then seldom finds anything to undo.
    """
    inputs = set(buffers.inputs())
    early, late, read, written = list[Step](), list[Step](), set[int](), set[int]()
    for step in steps:
        writes = step.writes
        if late or not inputs.isdisjoint(writes):
            reads = step.reads
            changes = set(writes) - {CHECKS}  # A check may always come sooner.
            if not written.isdisjoint(reads) or any(changes & x for x in (inputs, read, written)):
                late.append(step)
                read.update(reads)
                written.update(writes)
                continue
        early.append(step)
    return early + late
