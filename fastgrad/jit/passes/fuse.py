"""Merges loops over the same places into one, so that what passes between them is never stored."""

import collections
import math
from collections.abc import Sequence
from typing import Any

from fastgrad.backend import Shape
from fastgrad.jit.passes.loops import is_small, is_summed, kernel_sums, unchanged
from fastgrad.jit.steps import Buffers, Loop, Ref, Step
from fastgrad.kernels.expression import Expr, Function, ancestors, as_expr, fence, variable

_LOOKAHEAD = 48  # How many other steps may lie between two loops of a group.
_MOST_LOOPS, _MOST_INPUTS = 64, 24  # Beyond these, compiling takes long and registers run out.
_PRODUCTS = "multiply", "square", "deg2rad", "rad2deg"
# Dividing by a power of two compiles to a product. Other constants are arguments, to share kernels.
_COMPILED_IN = 0, 1, -1, 0.5, 2, 4, 8


def fuse(steps: Sequence[Step], buffers: Buffers) -> list[Step]:
    """Return the steps with their large loops merged. Steps in between move before or behind."""
    done: list[Step] = []
    queue = collections.deque(
        (step, isinstance(step, Loop) and not is_small(step, buffers)) for step in steps
    )
    while queue:
        first, is_open = queue.popleft()
        if not is_open:
            done.append(first)
            continue
        assert isinstance(first, Loop)
        group, behind, before, after, passed = _Group(first, buffers), _Footprint(), [], [], 0
        while queue and passed < _LOOKAHEAD and not group.is_full():
            step, is_open = entry = queue.popleft()
            passed += 1
            is_blocked = behind.conflicts(step) or (
                behind.may_fail and any(x >= 0 and buffers[x].role == "input" for x in step.writes)
            )
            if is_open and not is_blocked and group.takes(step):
                passed = 0
            elif is_blocked or group.conflicts(step):
                after.append(entry)
                behind.note(step)
            else:
                before.append(entry)
        queue.extendleft(reversed([*before, (group.loop(), False), *after]))
    return done


class _Footprint:
    """The buffers that some steps read and write."""

    def __init__(self) -> None:
        self.reads, self.writes = set[int](), set[int]()
        self.may_fail = False

    def note(self, step: Step) -> None:
        self.may_fail |= not isinstance(step, Loop)
        self.reads.update(step.reads)
        self.writes.update(step.writes)

    def conflicts(self, step: Step) -> bool:
        """Return whether the order of this step and those matters."""
        writes = step.writes
        is_apart = self.writes.isdisjoint(writes) and self.reads.isdisjoint(writes)
        return not (is_apart and self.writes.isdisjoint(step.reads))


class _Group(_Footprint):
    """Loops that are being merged, as an expression for each view that they have met."""

    def __init__(self, first: Loop, buffers: Buffers) -> None:
        super().__init__()
        self._shape, self._buffers, self._count = first.shape, buffers, 0
        self._loaded: dict[Ref, Expr] = {}
        self._stored: dict[Ref, Expr] = {}
        self._views: dict[int, set[Ref]] = collections.defaultdict(set)
        self._nodes: dict[Any, Expr] = {}  # So that equal ones are computed once.
        self._add(first)

    def is_full(self) -> bool:
        return self._count >= _MOST_LOOPS or len(self._loaded) >= _MOST_INPUTS

    def takes(self, loop: Any) -> bool:
        """Add a loop if each of its places depends on the same place of the group alone."""
        if loop.shape != self._shape and (loop := _reshaped(loop, self._shape)) is None:
            return False
        for ref in loop.inputs:
            if ref.buffer in self.writes:
                written = (other for other in self._views[ref.buffer] if other in self._stored)
                if any(x.meets(ref) and (x != ref or is_summed(x)) for x in written):
                    return False
        for ref in loop.outs:
            others = self._views.get(ref.buffer, ())
            if any(x.meets(ref) and (x != ref or is_summed(x)) for x in others):
                return False
        self._add(loop)
        return True

    def _add(self, loop: Loop) -> None:
        values = loop.function.interpret(list(map(self._value, loop.inputs)), self._node)
        for out, value in zip(loop.outs, values, strict=True):
            self._stored[out] = value
            self._views[out.buffer].add(out)
        self._count += 1
        self.note(loop)

    def _value(self, ref: Ref) -> Expr:
        if ref in self._stored:
            return self._stored[ref]
        constant = self._buffers[ref.buffer].value
        if constant is not None and constant.size == 1 and constant.item() in _COMPILED_IN:
            return self._node(as_expr(constant.item(), ref.dtype))
        self._views[ref.buffer].add(ref)
        return self._loaded.setdefault(ref, variable(ref.dtype))

    def _node(self, node: Expr, *args: Expr) -> Expr:
        known = [arg.value if arg.op == "constant" else None for arg in args]
        if (i := unchanged(node.op, known)) is not None:
            return args[i]
        key = node.op, node.dtype, repr(node.value), *(arg.serial for arg in args)
        if key not in self._nodes:
            made = Expr(node.op, node.dtype, *args, value=node.value)
            # NumPy rounds a product before it adds, so `x * x - x * x` is exactly 0.
            is_rounded = node.op in _PRODUCTS and node.dtype.kind == "f"
            self._nodes[key] = fence(made) if is_rounded else made
        return self._nodes[key]

    def loop(self) -> Loop:
        used = set(ancestors(self._stored.values()))
        loaded = {ref: x for ref, x in self._loaded.items() if x in used}
        function = Function(tuple(loaded.values()), tuple(self._stored.values()))
        return Loop(function, list(loaded), list(self._stored), self._shape)


def _reshaped(loop: Loop, shape: Shape) -> Loop | None:
    """Return the same loop over `shape`, if that only splits some of its axes."""
    if math.prod(shape) != math.prod(loop.shape):
        return None
    sources, axis, rest = [], -1, 1  # For each new axis, the old one and how many of it a step is.
    for n in shape:
        if rest == 1:
            axis += 1
            rest = loop.shape[axis]
        rest, remainder = divmod(rest, n)
        if remainder:
            return None
        sources.append((axis, rest))
    inputs, outs = (
        [x.laid_out(shape, tuple(x.strides[axis] * n for axis, n in sources)) for x in refs]
        for refs in (loop.inputs, loop.outs)
    )
    return Loop(loop.function, inputs, outs, shape) if all(map(kernel_sums, outs)) else None
