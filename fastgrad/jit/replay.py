"""A planned recording, and the runner that replays it.

Kernels and scalar steps that follow each other make one native `Program`. Python runs only for the
calls in between, which have no compiled form.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastgrad.backend import imported, lock
from fastgrad.backend.device.arrays import is_writable
from fastgrad.backend.device.choice import get_backend, kernels_for, library_of
from fastgrad.backend.layout.memory import may_overlap
from fastgrad.jit.arguments import describe_tensor
from fastgrad.jit.memory import Memory, maker
from fastgrad.jit.passes.flatten import Run, flatten
from fastgrad.jit.passes.fuse import fuse
from fastgrad.jit.passes.lower import lower
from fastgrad.jit.passes.simplify import postpone_writes, prune, skip_copies
from fastgrad.jit.record import Trace
from fastgrad.jit.recorder import Kernel
from fastgrad.jit.steps import EFFECTS, Call, Diverged, Loop, Ref, Undo
from fastgrad.jit.tape import saving
from fastgrad.jit.templates import Shell, builder, leaves, mapped, refs_in
from fastgrad.kernels.expression import interned
from fastgrad.kernels.interface import Segments
from fastgrad.tensor.core import Tensor

Action = Callable[[list[Any]], Any]


def plan(trace: Trace) -> tuple[list[Any], Any]:
    """Return the steps that a replay takes, and the registers of its scalar ones."""
    buffers, results = trace.buffers, {ref.buffer for ref in trace.results.refs()}
    steps = skip_copies(lower(trace.steps, buffers), buffers, results)
    steps = postpone_writes(prune(steps, buffers, results), buffers)
    return flatten(prune(fuse(steps, buffers), buffers, results), buffers, results)


class Replay:
    """Call it with a call's inputs. It raises `Diverged`, having changed nothing, if it cannot go on.

    Only one thread at a time may call it.
    """

    def __init__(self, trace: Trace, steps: Sequence[Any], registers: Any) -> None:
        self._memory = memory = Memory(trace, steps)
        self._guards, self._gradients = trace.guards, trace.gradients
        self._finish = trace.results.builder(memory.builder)
        self._registers, self._program = registers, None
        self._causes: dict[str, int] = {}
        self._actions: list[Action] = []
        self._undos: list[Undo] = []
        self._start, self._fresh = memory.start, memory.fresh
        self._context: Any = None

        written = {x for step in steps for x in step.writes if x in trace.slots or x in trace.fixed}
        self._written = [memory.slots[x] for x in written]
        self._pairs = [
            (memory.slots[a], memory.slots[b])
            for a in written
            for b in (*trace.slots, *(trace.fixed if a in trace.slots else ()))
            if a != b and not (b in written and b < a)
        ]
        last_risk = max((i for i, step in enumerate(steps) if _may_fail(step)), default=-1)
        self._undoes = False
        for i, step in enumerate(steps):
            # An optimizer's step is all or nothing by itself.
            if i < last_risk or (i == last_risk and EFFECTS not in step.writes):
                self._save(step, written, trace)
            self._add(step)
            if slots := memory.expiring.get(i):
                if any(trace.buffers[x].whole.size > 1 << 13 for x in step.reads if x >= 0):
                    self._python(functools.partial(_release, slots))
        self._is_quiet = any(isinstance(x, Call) and not (x.save or _is_native(x)) for x in steps)

    def _save(self, step: Any, unsaved: set[int], trace: Trace) -> None:
        """Keep what a step overwrites, since a later one may fail."""
        undos = self._undos
        if isinstance(step, Call) and (save := step.save):
            self._python(lambda memory: undos.append(save()))
            self._undoes = True
            return
        for buffer in unsaved.intersection(step.writes):
            unsaved.remove(buffer)
            view = self._memory.builder(trace.buffers[buffer].whole)
            self._python(lambda memory, view=view: undos.append(saving(view(memory))))
            self._undoes = True

    def _python(self, action: Action) -> None:
        self._actions.append(action)
        self._program = None

    def _native(self) -> Any:
        """Return the program that the last steps went to, or start one."""
        if self._program is None:
            self._program = program = _cpu().Program(self._registers)
            run, causes = program.run, self._causes

            def action(memory: list[Any]) -> None:
                if (number := run(memory)) >= 0:
                    raise Diverged(list(causes)[number])

            self._actions.append(action)
        return self._program

    def _add(self, step: Any) -> None:
        if isinstance(step, Run):
            self._add_run(step)
            return
        if isinstance(step, Loop):
            name, args = "fused_loop", (interned(step.function), step.inputs, step.outs)
        elif _is_native(step):
            name, args = step.function.name, step.args
        else:
            self._python(_calling(step, self._memory))
            return
        if get_backend() == "cpu":
            views, moving = self._memory.standins(refs := refs_in(args))
            found = dict(zip(refs, views, strict=True))
            given = mapped(lambda leaf: found[leaf] if type(leaf) is Ref else leaf, args)
            self._native().launch(lambda: getattr(kernels_for(views[0]), name)(*given), moving)
        else:
            inputs, outs = (builder(refs, self._memory.builder) for refs in args[1:])
            self._python(lambda memory: _fused_loop(args[0], inputs(memory), outs(memory)))

    def _add_run(self, run: Run) -> None:
        (operation, rows), program = run, self._native()
        if operation.function:
            program.steps(operation.function, rows)
            return
        rows = rows.copy()
        if operation.name == "check":
            rows[1::2] = [self._causes.setdefault(x, len(self._causes)) for x in rows[1::2]]
            program.checks(rows)
        else:
            rows[1::3] = map(self._memory.slots.__getitem__, rows[1::3])
            (program.loads if operation.name == "load" else program.stores)(operation.dtype, rows)

    def __call__(self, inputs: list[Any]) -> Any:
        for tensor, name, value in self._guards:
            if getattr(tensor, name) is not value:
                raise Diverged(f"a tensor's {_NAMES.get(name, 'tracking')} has changed")
        if self._gradients:
            inputs = self._with_gradients(inputs)
        memory = self._start.copy()
        memory[: len(inputs)] = inputs
        if self._written:
            self._check_writes(memory)
        for slot, make in self._fresh:
            memory[slot] = make()
        if self._undoes or self._is_quiet:
            self._run_with_care(memory)
        else:
            for action in self._actions:
                action(memory)
        return self._finish(memory)

    def _with_gradients(self, inputs: list[Any]) -> list[Any]:
        inputs = inputs.copy()
        for holder, expected in self._gradients:
            key: list[Any] = []
            if isinstance(grad := holder._grad, Tensor) and not grad._is_tracked():
                describe_tensor(grad, key, inputs)
            if key != expected:
                raise Diverged(f"a tensor's {_NAMES['_grad']} has changed")
        return inputs

    def _check_writes(self, memory: list[Any]) -> None:
        if not all(is_writable(memory[slot]) for slot in self._written):
            raise Unfit("it writes to an array that is read-only")
        for a, b in self._pairs:
            if may_overlap(memory[a], memory[b]):
                raise Unfit("it writes to memory that two of its arrays share")

    def _run_with_care(self, memory: list[Any]) -> None:
        # No other thread's step may come between a write and its undoing.
        with lock if self._undoes else contextlib.nullcontext(), np.errstate(all="ignore"):
            try:
                for action in self._actions:
                    action(memory)
            except BaseException:
                while self._undos:
                    self._undos.pop()()
                raise
            self._undos.clear()


class Unfit(Diverged):
    """No recording could serve this call."""


_NAMES = {"_array": "memory", "_grad": "gradient, from before the call,", "_valid": "mask"}


def _cpu() -> Any:
    return imported("fastgrad.kernels.cpu.program")


def _is_native(step: Any) -> bool:
    if not isinstance(step.function, Kernel) or get_backend() != "cpu":
        return False
    is_plain = not any(type(x) in (Segments, Shell) for x in step.args)
    is_plain = is_plain and all(ref.kind == "array" for ref in refs_in(step.args))
    return is_plain and step.function.name in _cpu().CAPTURABLE


def _may_fail(step: Any) -> bool:
    if isinstance(step, Run):
        return step.operation.name == "check"
    return isinstance(step, Call) and not (
        isinstance(step.function, Kernel) and step.result is None
    )


def _fused_loop(function: Any, inputs: Any, outs: Any) -> None:
    kernels_for(outs[0]).fused_loop(function, inputs, outs)


def _release(slots: list[int], memory: list[Any]) -> None:
    for slot in slots:
        memory[slot] = None


def _calling(call: Call, memory: Memory) -> Action:
    """Return the action that makes a call again, and takes over the arrays that it returns."""
    function = np.errstate(**call.errors)(call.function) if call.errors else call.function
    args, kwargs = builder(call.args, memory.builder), builder(call.kwargs, memory.builder)
    expected = leaves(call.result)
    if all(leaf is None for leaf in expected) and call.name != "custom_vjp":
        return lambda slots: function(*args(slots), **kwargs(slots))
    places = [memory.slots[x.buffer] if type(x) is Ref else None for x in expected]
    cause = f"{call.name or 'a call'} gives another shape or value"

    def action(slots: list[Any]) -> None:
        found = leaves(function(*args(slots), **kwargs(slots)))
        if len(found) != len(expected):
            raise Diverged(cause)
        for value, ref, slot in zip(found, expected, places, strict=True):
            if slot is not None:
                slots[slot] = _as_recorded(value, ref, cause)
            elif ref is not None and value != ref:
                raise Diverged(cause)

    return action


def _as_recorded(value: Any, ref: Ref, cause: str) -> Any:
    if ref.kind != "array":
        is_alike = np.isscalar(value) and np.asarray(value).dtype == ref.dtype
        value = np.array(value) if is_alike else None
    if value is None or value.shape != ref.shape or value.dtype != ref.dtype:
        raise Diverged(cause)
    if value.strides == ref.strides or not ref.size:
        return value
    moved = maker(library_of(value), ref)()
    moved[...] = value
    return moved
