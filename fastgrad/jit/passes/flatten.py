"""Turns small loops into scalar steps on registers, which compile nothing however many they are.

The loops are run on symbols. So moving entries costs no step, what is constant or unused drops
out, and memory is touched only where a larger step, or the caller, has the same buffer.
"""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.jit.passes.loops import is_small, is_summed, unchanged
from fastgrad.jit.passes.schedule import Operation, Run, Schedule, operation_named
from fastgrad.jit.steps import Buffers, Check, Loop, Ref, Step, offsets
from fastgrad.kernels.expression import Function, ancestors
from fastgrad.kernels.reference.render import render

_CHECK = operation_named("check", np.dtype(bool))


def flatten(
    steps: Sequence[Step], buffers: Buffers, results: Collection[int]
) -> tuple[list[Step | Run], Array]:
    """Return the steps with runs in place of small loops and checks, and the runs' registers."""
    graph = Graph(buffers)
    for step in steps:
        if isinstance(step, Check):
            graph.check(step)
        elif isinstance(step, Loop) and is_small(step, buffers):
            graph.run(step)
        else:
            graph.leave_to(step)
    graph.store([*results, *buffers.inputs()])
    return Schedule(graph).finished()


class Graph:
    """Values, each known by its place in `nodes`: a tuple of an operation and its arguments.

    A load or a store ends in its buffer and offset. Any other step is left as `(None, step)`.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.nodes: list[tuple[Any, ...]] = []
        self.constants: dict[int, np.generic] = {}
        self._known: dict[Any, int] = {}
        self._cells: dict[int, dict[int, int]] = collections.defaultdict(dict)  # By offset.
        self._unstored: dict[int, set[int]] = collections.defaultdict(set)
        self._programs: dict[int, tuple[Function, list[Any], list[int]]] = {}

    def _new(self, *node: Any) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def constant(self, value: np.generic) -> int:
        key = value.dtype, value.tobytes()
        if key not in self._known:
            self._known[key] = number = self._new(None, None)
            self.constants[number] = value
        return self._known[key]

    def _apply(self, node: tuple[Any, ...]) -> int:
        found = self._known.get(node)
        if found is None:
            if self.constants.keys().isdisjoint(node) or (found := self._folded(*node)) is None:
                found = len(self.nodes)
                self.nodes.append(node)
            self._known[node] = found
        return found

    def _folded(self, operation: Operation, *args: int) -> int | None:
        known = list(map(self.constants.get, args))
        if (i := unchanged(operation.name, known)) is not None:
            return args[i]
        if all(value is not None for value in known):
            assert operation.function
            return self.constant(operation.dtype.type(render(operation.function, known)[0]))
        return None

    def _read(self, ref: Ref) -> list[int]:
        cells, start = self._cells[ref.buffer], ref.offset
        try:
            return [cells[start + offset] for offset in offsets(ref.shape, ref.strides)]
        except KeyError:
            whole: Any = self._buffers[ref.buffer].value
        for offset in offsets(ref.shape, ref.strides):
            if (at := start + offset) in cells:
                continue
            if whole is None:
                cells[at] = self._new(operation_named("load", ref.dtype), ref.buffer, at)
            else:
                cells[at] = self.constant(np.frombuffer(whole.base, ref.dtype, 1, at)[0])
        return self._read(ref)

    def _program(self, function: Function) -> tuple[Function, list[Any], list[int]]:
        """Return each node as its operation and its arguments' places, and the outputs' places."""
        nodes = ancestors(function.outputs, set(function.inputs))
        places = {node: i for i, node in enumerate([*function.inputs, *nodes])}
        program = [
            (self.constant(node.dtype.type(node.value)), None)
            if node.op == "constant"
            else (
                operation_named(node.op, node.dtype, *(arg.dtype for arg in node.args)),
                [places[arg] for arg in node.args],
            )
            for node in nodes
        ]
        return function, program, [places[node] for node in function.outputs]

    def run(self, loop: Loop) -> None:
        if (key := id(loop.function)) not in self._programs:
            self._programs[key] = self._program(loop.function)
        _, program, outputs = self._programs[key]
        columns, size = list(map(self._read, loop.inputs)), loop.outs[0].size
        for operation, args in program:
            if args is None:
                columns.append([operation] * size)
            else:
                nodes = zip([operation] * size, *[columns[i] for i in args], strict=True)
                columns.append(list(map(self._apply, nodes)))
        for out, column in zip(loop.outs, outputs, strict=True):
            places = [out.offset + offset for offset in offsets(out.shape, out.strides)]
            values: Iterable[tuple[int, int]] = zip(places, columns[column], strict=True)
            if is_summed(out):
                add, totals = (
                    operation_named("add", out.dtype, out.dtype, out.dtype),
                    dict[int, int](),
                )
                for at, term in values:
                    totals[at] = self._apply((add, term, totals[at])) if at in totals else term
                values = totals.items()
            self._cells[out.buffer].update(values)
            self._unstored[out.buffer].update(places)

    def check(self, check: Check) -> None:
        (ok,) = self._read(check.ok)
        if not self.constants.get(ok) and (_CHECK, ok) not in self._known:
            self._known[_CHECK, ok] = self._new(_CHECK, ok, check.cause)

    def store(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            for at in sorted(self._unstored.pop(buffer, ())):
                store = operation_named("store", self._buffers[buffer].whole.dtype)
                self._new(store, self._cells[buffer][at], buffer, at)

    def leave_to(self, step: Step) -> None:
        self.store(sorted({*step.reads, *step.writes}))
        for buffer in step.writes:
            self._cells.pop(buffer, None)
        self._new(None, step)
