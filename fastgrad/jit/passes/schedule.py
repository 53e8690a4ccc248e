"""Puts scalar steps into *runs* of one operation each, and gives their values registers.

A run is one call of a tiny kernel, so the longer they are, the less the calls cost.
"""

import bisect
import collections
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array
from fastgrad.jit.steps import Step
from fastgrad.kernels.expression import Expr, Function, fence, variable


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
def operation_named(name: str, dtype: np.dtype[Any], *taken: np.dtype[Any]) -> Operation:
    """Return the one operation that gives `dtype` from arguments of the `taken` dtypes."""
    if not taken:
        return Operation(name, dtype)
    inputs = tuple(map(variable, taken))
    out = fence(inputs[0] * inputs[1]) + inputs[2] if name == "fma" else Expr(name, dtype, *inputs)
    return Operation(name, dtype, Function(inputs, (out,)))


def _arguments(node: tuple[Any, ...]) -> tuple[int, ...]:
    operation = node[0]
    if operation is None or operation.name == "load":
        return ()
    return node[1:] if operation.function else node[1:2]


class Schedule:
    """The nodes that are needed, as runs. `graph` is the `Graph` of `flatten.py`."""

    def __init__(self, graph: Any) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._numbers = {
            dtype: [graph.constant(dtype.type(x)) for x in (1, -1, -0.0)]
            for dtype in map(np.dtype, "fd")
        }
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
        one, minus_one, zero = self._numbers[dtype]
        x, y = self._nodes[i][1], self._nodes[i][-1]
        match name:
            case "multiply":
                args = x, y, zero
            case "negative":
                args = x, minus_one, zero
            case "subtract":
                args = y, minus_one, x
            case "add":
                args = (
                    self._product(x, y, minus_one) or self._product(y, x, minus_one) or (x, one, y)
                )
            case _:
                return
        self._nodes[i] = operation_named("fma", dtype, dtype, dtype, dtype), *args

    def _product(self, term: int, other: int, minus_one: int) -> tuple[int, int, int] | None:
        """Return the arguments of `term + other`, if `term` is a product that has no other use."""
        operation, *factors = self._nodes[term]
        if self._uses[term] > 1 or not operation or operation.name not in ("multiply", "negative"):
            return None
        self._uses[term] = 0
        return factors[0], factors[1] if operation.name == "multiply" else minus_one, other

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
                for argument in node[1:] if operation.function else _arguments(node):
                    if place[argument] > earliest:
                        earliest = place[argument]
                if not own or own[-1] < earliest:
                    own.append(len(runs))
                    runs.append((operation, []))
                place[i] = own[bisect.bisect_left(own, earliest)]
                runs[place[i]][1].append(i)
        close()
        return runs

    def finished(self) -> tuple[list[Step | Run], Array]:
        """Return the steps and the registers. Going back, a register is free where it is set."""
        constants = self._graph.constants
        registers = {node: register for register, node in enumerate(constants)}
        free, count = list[int](), len(constants)
        steps: list[Step | Run] = []
        for operation, members in reversed(self._runs()):
            if operation is None:
                steps.append(self._nodes[members[0]][1])
                continue
            rows, has_result = [], operation.name not in ("store", "check")
            taken = range(1, 1 + len(_arguments(self._nodes[members[0]])))
            for i in reversed(members):
                row = list(self._nodes[i])
                if has_result:
                    row[0] = registers.pop(i)
                    free.append(row[0])
                for k in taken:
                    if (register := registers.get(row[k])) is None:
                        if not free:
                            free.append(count)
                            count += 1
                        register = registers[row[k]] = free.pop()
                    row[k] = register
                rows.append(row if has_result else row[1:])
            steps.append(Run(operation, list(itertools.chain.from_iterable(reversed(rows)))))
        content = b"".join(x.tobytes().ljust(8, b"\0") for x in constants.values())
        return steps[::-1], np.frombuffer(bytearray(content.ljust(8 * count + 8, b"\0")), np.int64)
