"""Turns small loops into scalar steps on registers, which compile nothing however many they are.

The loops are run on symbols. So moving entries costs no step, what is constant or unused drops
out, and memory is touched only where a larger step, or the caller, has the same buffer.
"""

import bisect
import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array
from fastgrad.jit.passes.loops import is_small, is_summed
from fastgrad.jit.passes.lower import offsets
from fastgrad.jit.steps import Buffers, Check, Loop, Ref, Step
from fastgrad.kernels.expression import Expr, Function, ancestors, fence, variable
from fastgrad.kernels.reference.render import render


class Operation:
    """What scalar steps do: "load", "store", "check", or the `function` of a node's arguments."""

    def __init__(self, name: str, dtype: np.dtype[Any], function: Function | None = None) -> None:
        self.name, self.dtype, self.function = name, dtype, function


class Run(NamedTuple):
    """Scalar steps of one operation, as the flat rows that a `Program` takes.

    In place of a slot they have a buffer, and in place of a check's number its cause.
    """

    operation: Operation
    rows: list[Any]

    @property
    def reads(self) -> set[int]:
        return set(self.rows[1::3]) if self.operation.name in ("load", "store") else set()

    @property
    def writes(self) -> set[int]:
        return set(self.rows[1::3]) if self.operation.name == "store" else set()


@functools.cache
def _operation(name: str, dtype: np.dtype[Any], *taken: np.dtype[Any]) -> Operation:
    if not taken:
        return Operation(name, dtype)
    inputs = tuple(map(variable, taken))
    out = fence(inputs[0] * inputs[1]) + inputs[2] if name == "fma" else Expr(name, dtype, *inputs)
    return Operation(name, dtype, Function(inputs, (out,)))


_CHECK = _operation("check", np.dtype(bool))


def flatten(
    steps: Sequence[Step], buffers: Buffers, results: Collection[int]
) -> tuple[list[Step | Run], Array]:
    """Return the steps with runs in place of small loops and checks, and the runs' registers."""
    graph = _Graph(buffers)
    for step in steps:
        if isinstance(step, Check):
            graph.check(step)
        elif isinstance(step, Loop) and is_small(step, buffers):
            graph.run(step)
        else:
            graph.leave_to(step)
    graph.store([*results, *(i for i, buffer in enumerate(buffers) if buffer.role == "input")])
    return _Schedule(graph).finished()


class _Graph:
    """Values, each known by its place in `nodes`: a tuple of an operation and its arguments.

    A load or a store has its buffer and offset last. A step that is left as it was is `(None, step)`.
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
        name, known = operation.name, list(map(self.constants.get, args))
        if name == "where" and known[0] is not None:
            return args[1 if known[0] else 2]
        if all(value is not None for value in known):
            assert operation.function
            return self.constant(operation.dtype.type(render(operation.function, known)[0]))
        if name in ("multiply", "divide") and known[1] == 1:
            return args[0]
        return args[1] if name == "multiply" and known[0] == 1 else None

    def _read(self, ref: Ref) -> list[int]:
        cells, start = self._cells[ref.buffer], ref.offset
        try:
            return [cells[start + offset] for offset in offsets(ref.shape, ref.strides)]
        except KeyError:
            whole = self._buffers[ref.buffer].value
        for offset in offsets(ref.shape, ref.strides):
            if (at := start + offset) in cells:
                continue
            if whole is None:
                cells[at] = self._new(_operation("load", ref.dtype), ref.buffer, at)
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
                _operation(node.op, node.dtype, *(arg.dtype for arg in node.args)),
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
                add, totals = _operation("add", out.dtype, out.dtype, out.dtype), dict[int, int]()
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
                store = _operation("store", self._buffers[buffer].whole.dtype)
                self._new(store, self._cells[buffer][at], buffer, at)

    def leave_to(self, step: Step) -> None:
        self.store(sorted({*step.reads, *step.writes}))
        for buffer in step.writes:
            self._cells.pop(buffer, None)
        self._new(None, step)


def _arguments(node: tuple[Any, ...]) -> tuple[int, ...]:
    operation = node[0]
    if operation is None or operation.name == "load":
        return ()
    return node[1:] if operation.function else node[1:2]


class _Schedule:
    """Puts the steps that are needed into runs, and gives their values registers."""

    def __init__(self, graph: _Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._uses = uses = [0] * len(graph.nodes)
        for i in reversed(range(len(uses))):
            operation = (node := graph.nodes[i])[0]
            if operation is None or operation.name in ("store", "check"):
                uses[i] += i not in graph.constants
            if uses[i]:
                for argument in _arguments(node):
                    uses[argument] += 1
        for i in reversed(range(len(uses))):
            if uses[i] and (operation := graph.nodes[i][0]) and operation.dtype.kind == "f":
                self._as_multiply_add(i, operation.name, operation.dtype)

    def _as_multiply_add(self, i: int, name: str, dtype: np.dtype[Any]) -> None:
        """Most steps are exactly `a * b + c`, and with one operation for all, runs grow long."""
        if name not in ("add", "subtract", "multiply", "negative"):
            return
        one, minus_one, zero = self._numbers(dtype)
        x, y = self._nodes[i][1], self._nodes[i][-1]
        args = {"add": (x, one, y), "subtract": (y, minus_one, x), "multiply": (x, y, zero)}.get(
            name, (x, minus_one, zero)
        )
        for term, other in ((x, y), (y, x)) if name == "add" else ():
            inner = self._nodes[term]
            if self._uses[term] == 1 and inner[0] and inner[0].name in ("multiply", "negative"):
                args, self._uses[term] = (*(*inner[1:], minus_one)[:2], other), 0
                break
        self._nodes[i] = _operation("fma", dtype, dtype, dtype, dtype), *args

    @functools.cache  # noqa: B019
    def _numbers(self, dtype: np.dtype[Any]) -> list[int]:
        return [self._graph.constant(dtype.type(x)) for x in (1, -1, -0.0)]

    def _runs(self) -> list[tuple[Operation | None, list[int]]]:
        """Put each step into the first run of its operation that is not before its arguments."""
        runs: list[tuple[Operation | None, list[int]]] = []
        open_runs: dict[Operation, list[int]] = collections.defaultdict(list)
        stores: list[int] = []  # They wait for the last check, and the last load, before them.
        place = [0] * len(self._nodes)

        def close() -> None:
            for i in stores:
                if not runs or runs[-1][0] is not self._nodes[i][0]:
                    runs.append((self._nodes[i][0], []))
                runs[-1][1].append(i)
            stores.clear()
            open_runs.clear()

        for i, count in enumerate(self._uses):
            if not count or i in self._graph.constants:
                continue
            operation = (node := self._nodes[i])[0]
            if operation is None:
                close()
                runs.append((None, [i]))
            elif operation.name == "store":
                stores.append(i)
            else:
                own, earliest = open_runs[operation], 0
                for argument in _arguments(node):
                    earliest = max(earliest, place[argument])
                if not own or own[-1] < earliest:
                    own.append(len(runs))
                    runs.append((operation, []))
                place[i] = own[bisect.bisect_left(own, earliest)]
                runs[place[i]][1].append(i)
        close()
        return runs

    def finished(self) -> tuple[list[Step | Run], Array]:
        """Return the steps and the registers. Going backwards, a register is free where it is set."""
        constants = self._graph.constants
        registers, free, count = (
            {i: n for n, i in enumerate(constants)},
            list[int](),
            len(constants),
        )
        steps: list[Step | Run] = []
        for operation, members in reversed(self._runs()):
            if operation is None:
                steps.append(self._nodes[members[0]][1])
                continue
            rows = []
            for i in reversed(members):
                node, row = self._nodes[i], []
                if operation.name not in ("store", "check"):
                    row.append(registers.pop(i))
                    free.append(row[0])
                for argument in (arguments := _arguments(node)):
                    if argument not in registers:
                        registers[argument] = free.pop() if free else count
                        count = max(count, registers[argument] + 1)
                    row.append(registers[argument])
                rows += reversed((*row, *node[1 + len(arguments) :]))
            steps.append(Run(operation, rows[::-1]))
        content = b"".join(x.tobytes().ljust(8, b"\0") for x in constants.values())
        return steps[::-1], np.frombuffer(bytearray(content.ljust(8 * count + 8, b"\0")), np.int64)
