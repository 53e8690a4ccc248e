"""Turns planned steps into *actions*: functions of a replay's memory.

Kernels and scalar steps that follow each other make one native `Program`. Python runs only for the
calls in between, which have no compiled form.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array, imported
from fastgrad.backend.device.choice import get_backend, kernels_for, library_of
from fastgrad.backend.layout.memory import dense_strides
from fastgrad.jit.memory import Memory, maker
from fastgrad.jit.passes.schedule import Run
from fastgrad.jit.steps import Call, Diverged, Kernel, Loop, Ref, expect
from fastgrad.jit.templates import Builder, builder, leaves, mapped, refs_in
from fastgrad.kernels.expression import interned
from fastgrad.kernels.interface import Segments


class Actions:
    """Collects the actions for steps that are added in order."""

    def __init__(self, memory: Memory, registers: Array) -> None:
        self.actions: list[Builder] = []
        self._memory, self._registers = memory, registers
        self._program: Any = None
        self._causes: dict[str, int] = {}

    def add(self, step: Call | Loop | Run, expiring: Sequence[int]) -> None:
        """Add a step, after which some slots are no longer needed."""
        if isinstance(step, Run):
            self._add_run(step)
        elif isinstance(step, Loop):
            self._add_kernel("fused_loop", (interned(step.function), step.inputs, step.outs))
        elif not is_native(step):
            self.add_python(_calling(step, self._memory))
        elif isinstance(step.function, Kernel):
            self._add_kernel(step.function.name, step.args)
        else:
            self._add_guard(*step.args)
        if expiring:
            self.add_python(functools.partial(_release, expiring))

    def add_python(self, action: Builder) -> None:
        """Add an action that ends the current program."""
        self.actions.append(action)
        self._program = None

    def _native(self) -> Any:
        if self._program is None:
            self._program = _programs().Program(self._registers)
            self.actions.append(functools.partial(_run, self._program.run, self._causes))
        return self._program

    def _add_kernel(self, name: str, args: tuple[Any, ...]) -> None:
        if get_backend() == "cuda":
            inputs, outs = (builder(refs, self._memory.builder) for refs in args[1:])
            self.add_python(lambda memory: _fused_loop(args[0], inputs(memory), outs(memory)))
            return
        views, moving = self._memory.standins(refs := refs_in(args))
        found = dict(zip(refs, views, strict=True))
        given = mapped(lambda leaf: found[leaf] if type(leaf) is Ref else leaf, args)
        self._native().launch(lambda: getattr(kernels_for(views[0]), name)(*given), moving)

    def _add_guard(self, values: Ref, expected: Ref, cause: str) -> None:
        (copy,), _ = self._memory.standins([expected])
        self._native().same(
            self._memory.slots[values.buffer], values.offset, copy, self._number(cause)
        )

    def _number(self, cause: str) -> int:
        return self._causes.setdefault(cause, len(self._causes))

    def _add_run(self, run: Run) -> None:
        (operation, rows), program = run, self._native()
        if operation.function:
            program.steps(operation.function, rows)
            return
        rows = rows.copy()
        if operation.name == "check":
            rows[1::2] = map(self._number, rows[1::2])
            program.checks(rows)
        else:
            rows[1::3] = map(self._memory.slots.__getitem__, rows[1::3])
            (program.loads if operation.name == "load" else program.stores)(operation.dtype, rows)


def is_native(call: Call) -> bool:
    """Return whether a program can make this call without Python."""
    if get_backend() != "cpu":
        return False
    if call.function is expect:
        values = call.args[0]
        return bool(values.strides == dense_strides(values.shape, values.dtype.itemsize))
    if not isinstance(call.function, Kernel):
        return False
    takes_arrays = all(ref.kind == "array" for ref in refs_in(call.args))
    is_dense = Segments not in map(type, call.args)
    return takes_arrays and is_dense and call.function.name in _programs().CAPTURABLE


def _programs() -> Any:
    return imported("fastgrad.kernels.cpu.program")


def _run(run: Any, causes: dict[str, int], memory: list[Any]) -> None:
    if (number := run(memory)) >= 0:
        raise Diverged(list(causes)[number])


def _fused_loop(function: Any, inputs: Any, outs: Any) -> None:
    kernels_for(outs[0]).fused_loop(function, inputs, outs)


def _release(slots: Sequence[int], memory: list[Any]) -> None:
    for slot in slots:
        memory[slot] = None


def _calling(call: Call, memory: Memory) -> Builder:
    """Return the action that makes a call again, and takes over the arrays that it returns."""
    function = call.function
    args, kwargs = builder(call.args, memory.builder), builder(call.kwargs, memory.builder)
    if call.result is None:
        return lambda slots: function(*args(slots), **kwargs(slots))
    expected = leaves(call.result)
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
        value = np.array(value)
    if getattr(value, "shape", None) != ref.shape or value.dtype != ref.dtype:
        raise Diverged(cause)
    if value.strides == ref.strides or not ref.size:
        return value
    moved = maker(library_of(value), ref)()
    moved[...] = value
    return moved
