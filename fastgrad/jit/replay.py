"""Replays a planned recording: all of it, or nothing."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array, lock
from fastgrad.backend.device.arrays import is_writable
from fastgrad.backend.layout.memory import Ranges, may_overlap, span_of
from fastgrad.jit.actions import Actions, is_native
from fastgrad.jit.arguments import describe_tensor
from fastgrad.jit.memory import Memory
from fastgrad.jit.passes.schedule import Run
from fastgrad.jit.record import Trace
from fastgrad.jit.steps import EFFECTS, Call, Diverged, Kernel, Undo
from fastgrad.jit.tape import saving
from fastgrad.jit.templates import Builder
from fastgrad.tensor.core import Tensor

_PARTS = {"_array": "memory", "_grad": "gradient", "_valid": "mask"}
_SHARED = "it writes to memory that two of its arrays share"


class Unfit(Diverged):
    """No recording could serve this call."""


class Replay:
    """Call it with a call's inputs, from one thread at a time. If it raises, it changes nothing."""

    def __init__(self, trace: Trace, steps: Sequence[Any], registers: Array) -> None:
        memory = Memory(trace, steps)
        self._guards, self._gradients = trace.guards, trace.gradients
        self._start, self._fresh = memory.start, memory.fresh
        self._finish = trace.results.builder(memory.builder)

        given = [*trace.slots, *trace.fixed]
        written = {x for step in steps for x in step.writes}.intersection(given)
        self._written = [memory.slots[x] for x in written]
        # Reached tensors are known to be apart, and stay where they are.
        reached = Ranges(map(span_of, trace.fixed.values()))
        changed = Ranges(span_of(trace.fixed[x]) for x in written.intersection(trace.fixed))
        self._apart = [(i, reached if x in written else changed) for x, i in trace.slots.items()]
        self._pairs = {
            frozenset((trace.slots[a], trace.slots[b]))
            for a in written.intersection(trace.slots)
            for b in trace.slots
            if a != b
        }
        self._plain = Ranges(map(span_of, trace.plain)) if trace.plain else None

        actions, self._undos, self._may_undo = Actions(memory, registers), list[Undo](), False
        last_risk = max((i for i, step in enumerate(steps) if _may_fail(step)), default=-1)
        for i, step in enumerate(steps):
            # An optimizer's step is all or nothing by itself.
            if i < last_risk or (i == last_risk and EFFECTS not in step.writes):
                for save in _savers(step, written, trace, memory):
                    actions.add_python(functools.partial(_keep, self._undos, save))
                    self._may_undo = True
            actions.add(step, memory.expiring.get(i, ()))
        self._actions = actions.actions
        self._calls_numpy = any(type(x) is Call and not (x.save or is_native(x)) for x in steps)

    def __call__(self, inputs: list[Any]) -> Any:
        for tensor, name, value in self._guards:
            if getattr(tensor, name) is not value:
                raise Diverged(f"a tensor's {_PARTS.get(name, 'tracking')} has changed")
        if self._gradients:
            inputs = self._with_gradients(inputs)
        memory = self._start.copy()
        memory[: len(inputs)] = inputs
        if self._written:
            self._check_writes(memory)
        for slot, make in self._fresh:
            memory[slot] = make()
        if self._may_undo or self._calls_numpy:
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
                raise Diverged("a tensor's gradient has changed")
        return inputs

    def _check_writes(self, memory: list[Any]) -> None:
        for slot in self._written:
            if not is_writable(memory[slot]):
                raise Unfit("it writes to an array that is read-only")
            if self._plain and self._plain.may_overlap(memory[slot]):
                raise Unfit("it writes to memory that it also reaches as a plain array")
        for slot, ranges in self._apart:
            if ranges.may_overlap(memory[slot]):
                raise Unfit(_SHARED)
        for a, b in self._pairs:
            if may_overlap(memory[a], memory[b]):
                raise Unfit(_SHARED)

    def _run_with_care(self, memory: list[Any]) -> None:
        # No other thread's step may come between a write and its undoing.
        with lock if self._may_undo else contextlib.nullcontext(), np.errstate(all="ignore"):
            try:
                for action in self._actions:
                    action(memory)
            except BaseException:
                while self._undos:
                    self._undos.pop()()
                raise
            self._undos.clear()


def _may_fail(step: Any) -> bool:
    if isinstance(step, Run):
        return step.operation.name == "check"
    return type(step) is Call and not (type(step.function) is Kernel and step.result is None)


def _savers(step: Any, unsaved: set[int], trace: Trace, memory: Memory) -> list[Builder]:
    """Return the functions that give an `Undo` for what a step is about to overwrite."""
    if isinstance(step, Call) and (save := step.save):
        return [lambda _: save()]
    views = [memory.builder(trace.buffers[x].whole) for x in unsaved.intersection(step.writes)]
    unsaved.difference_update(step.writes)
    return [functools.partial(_saving_view, view) for view in views]


def _saving_view(view: Builder, memory: list[Any]) -> Undo:
    return saving(view(memory))


def _keep(undos: list[Undo], save: Builder, memory: list[Any]) -> None:
    undos.append(save(memory))
