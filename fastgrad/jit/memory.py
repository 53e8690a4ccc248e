"""Where a replay's buffers lie: in the slots of a list, which each call starts from a copy of."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import untraced_library
from fastgrad.backend.layout.memory import dense_strides, window
from fastgrad.jit.record import Trace
from fastgrad.jit.steps import Call, Ref
from fastgrad.jit.templates import Builder, Slot, refs_in

_KEPT = 1 << 20  # Bytes. A larger block comes from the pool, so an idle recording holds little.
_BYTE = np.dtype(np.uint8)


class Memory:
    """Gives each buffer that the steps use a slot. Temporaries share blocks, one after another."""

    def __init__(self, trace: Trace, steps: Sequence[Any]) -> None:
        self._buffers, results = trace.buffers, trace.results
        self.slots = dict(trace.slots)
        self.start: list[Any] = [None] * (results.first + len(results.tensors))
        self.fresh: list[tuple[int, Callable[[], Array]]] = []  # Made anew for each call.
        self.expiring: dict[int, list[int]] = collections.defaultdict(list)  # Slots, by last step.
        self._layouts: dict[int, Ref] = {}  # Of the array in each slot that is not always the same.
        for buffer, slot in self.slots.items():
            self._layouts[slot] = self._buffers[buffer].whole
        for buffer, array in trace.fixed.items():
            self.slots[buffer] = self._add(array)

        refs = results.refs()
        returned = {ref.buffer for ref in refs if ref.kind == "array"}
        used = [sorted({*step.reads, *step.writes}) for step in steps] + [[x.buffer for x in refs]]
        last = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
        made = {x.buffer for step in steps if isinstance(step, Call) for x in refs_in(step.result)}
        spare: dict[Any, list[int]] = collections.defaultdict(list)
        blocks: dict[int, Any] = {}
        for i, buffers in enumerate(used):
            for buffer in (x for x in buffers if x >= 0 and x not in self.slots):
                whole, role, on_device, value = self._buffers[buffer]
                xp = untraced_library() if on_device else np
                if role == "constant":
                    self.slots[buffer] = self._add(to_library(value, xp))
                elif buffer in made:
                    self.slots[buffer] = self._add(None, whole)
                    if whole.size * whole.dtype.itemsize >= _KEPT:
                        self.expiring[last[buffer]].append(self.slots[buffer])
                elif buffer in returned:
                    self.slots[buffer] = self._add(None, whole, maker(xp, whole))
                else:
                    key = blocks[buffer] = xp, -(-max(whole.span()[1], 1) // 64) * 64
                    self.slots[buffer] = spare[key].pop() if spare[key] else self._block(*key)
            for buffer in buffers:
                if last[buffer] == i and buffer in blocks:
                    spare[blocks.pop(buffer)].append(self.slots[buffer])

    def _add(self, array: Any, layout: Ref | None = None, make: Any = None) -> int:
        self.start.append(array)
        slot = len(self.start) - 1
        if layout:
            self._layouts[slot] = layout
        if make:
            self.fresh.append((slot, make))
        return slot

    def _block(self, xp: Any, size: int) -> int:
        if xp is np and size < _KEPT:
            room = np.empty(size + 64, _BYTE)
            return self._add(room[-room.ctypes.data % 64 :][:size])
        layout = Ref(0, 0, (size,), (1,), _BYTE)
        return self._add(None, layout, maker(xp, layout))

    def builder(self, leaf: Ref | Slot) -> Builder:
        """Return the function that finds an object, or takes a view, in a replay's memory."""
        if isinstance(leaf, Slot):
            return operator.itemgetter(leaf.number)
        slot = self.slots[leaf.buffer]
        view: Builder
        if self.start[slot] is not None:
            view = functools.partial(_given, _view(self.start[slot], leaf))
        elif leaf[1:5] == self._layouts[slot][1:5]:
            view = operator.itemgetter(slot)
        else:
            view = lambda memory: _view(memory[slot], leaf)  # noqa: E731
        if leaf.kind == "array":
            return view
        if leaf.kind == "scalar":
            return lambda memory: view(memory)[()]
        return lambda memory: view(memory).item()

    def standins(self, refs: Sequence[Ref]) -> tuple[list[Array], dict[int, Array]]:
        """Return host views that lie as these will, and the array of each slot that moves."""
        slots = [self.slots[ref.buffer] for ref in refs]
        moving = {x: maker(np, self._layouts[x])() for x in set(slots) if self.start[x] is None}
        arrays = (moving[slot] if slot in moving else self.start[slot] for slot in slots)
        return list(itertools.starmap(_view, zip(arrays, refs, strict=True))), moving


def _given(value: Any, memory: list[Any]) -> Any:
    return value


def _view(array: Array, ref: Ref) -> Array:
    return window(array, ref.offset, ref.shape, ref.strides, ref.dtype)


def maker(xp: Any, layout: Ref) -> Callable[[], Array]:
    """Return the function that allocates an array with just this shape, strides and dtype."""
    _, _, shape, strides, dtype, _ = layout
    if strides == dense_strides(shape, dtype.itemsize) or not layout.size:
        if xp is np and layout.size * dtype.itemsize < 1 << 16:
            return functools.partial(np.empty, shape, dtype)
        return functools.partial(pool.empty, xp, shape, dtype)
    low, high = layout.span()
    return lambda: _view(pool.empty(xp, (high - low,), _BYTE), layout._replace(offset=-low))
