"""Passes that only drop or reorder steps."""

from collections.abc import Collection, Sequence

from fastgrad.backend.layout.memory import is_dense
from fastgrad.jit.steps import CHECKS, Buffers, Call, Loop, Ref, Step
from fastgrad.jit.templates import mapped
from fastgrad.kernels.expression import Function, ancestors


def covers(ref: Ref, buffers: Buffers) -> bool:
    """Return whether a loop's output is all of its buffer."""
    whole = buffers[ref.buffer].whole
    size = whole.dtype.itemsize * whole.size
    if ref.offset or 0 in ref.strides:
        return not ref.offset and ref.span() == (0, size) and _is_solid(ref)
    return ref.size * ref.dtype.itemsize == size and _is_solid(ref)


def _is_solid(ref: Ref) -> bool:
    axes = [(n, stride) for n, stride in zip(ref.shape, ref.strides, strict=True) if stride]
    if not axes:
        return True
    shape, strides = zip(*axes, strict=True)
    return min(strides) == ref.dtype.itemsize and is_dense(shape, strides)


def prune(steps: Sequence[Step], buffers: Buffers, results: Collection[int]) -> list[Step]:
    """Drop the loops, and those of their outputs, that nothing reads. A call stays: it may raise."""
    live, kept = {*results, *(i for i, x in enumerate(buffers) if x.role == "input")}, []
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
    inputs = {i for i, buffer in enumerate(buffers) if buffer.role == "input"}
    early, late, read, written = [], [], set[int](), set[int]()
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
