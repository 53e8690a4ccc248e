"""What a driver is asked to do with each slice, whether dense or sparse."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .blocks import Block, Entries, Operand
from .flow import either, when
from .memory import Pointer
from .reducers import Reducer, State
from .values import Number, Value, as_value, where

Formula: TypeAlias = Callable[[Entries], Value]

NO_COUNTS = np.empty(0, np.int64)


class Slice(NamedTuple):
    """What is known of a slice, or of 16, once it has been read."""

    state: State
    grad: Value  # Its gradient, if the kernel takes one for each slice.
    ddof: Value


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """Reduce each slice, and `finish` with its statistic or with a `Formula` for its entries."""

    name: str
    reducer: Reducer | None
    finish: Callable[[Slice], Any]
    effort: int = 1  # Its time, as a multiple of a sum's.

    def __repr__(self) -> str:
        return self.name


class Ends(NamedTuple):
    """The arguments with which a job finishes: arrays and numbers, or their stand-ins."""

    flat: Any  # One for each slice: statistics to write, gradients to read, or None.
    counts: Any
    fill: Any
    ddof: Any

    def put(self, job: Job, state: State, index: Value, count: Value | None = None) -> None:
        """Write the statistic of slice `index`, or of `count` slices from there."""
        result = job.finish(Slice(state, as_value(0.0), self.ddof)).to(self.fill.dtype)
        (self.flat + index).store(where(state[0] > self.ddof, result, self.fill), count)
        with when(self.counts.holds(1)):
            (self.counts + index).store(state[0], count)

    def write(
        self, job: Job, state: State, block: Block, out: Operand, index: Value, count: Value | None
    ) -> None:
        """Write the entries of a block of slice `index`, or of `count` slices from there."""
        grad = self.flat and (self.flat + index).load(state[0].lanes, count)
        block.write(out, job.finish(Slice(state, grad, self.ddof)), self.fill)


class States(NamedTuple):
    """Room for states, field by field. Each field has `size` places of 8 bytes."""

    memory: Pointer
    size: Value | int

    def get(self, index: Number, like: State) -> State:
        return tuple(self._at(i, f, index).load(f.lanes) for i, f in enumerate(like))

    def set(self, index: Number, state: State) -> None:
        for i, field in enumerate(state):
            self._at(i, field, index).store(field)

    def absorb(self, index: Number, reducer: Reducer, block: Block, is_first: Value) -> State:
        """Start a state with `block`, or add it to the one there. Return the block's own."""
        state = reducer.summarise(block)
        with either(is_first) as (first, later):
            with first:
                self.set(index, state)
            with later:
                self.set(index, reducer.merge(self.get(index, state), state))
        return state

    def _at(self, number: int, field: Value, index: Number) -> Pointer:
        return (self.memory + self.size * number).view(field.dtype) + index
