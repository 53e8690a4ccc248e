"""Where the drivers of reductions keep their states, and what they finally do with them."""

from typing import Any, NamedTuple, TypeAlias

from ..formulas.folds import TracedReduction
from .blocks import Block, Operand
from .control import either, when
from .memory import Pointer
from .render import render
from .values import Number, Value, where

State: TypeAlias = list[Value]


class Results(NamedTuple):
    """The arguments with which a reduction finishes: arrays and numbers, or their stand-ins."""

    flat: Any  # One for each slice: statistics to write, gradients to read, or None.
    counts: Any  # To write too, unless it is empty.
    fill: Any
    ddof: Any

    def write_result(
        self, reduction: TracedReduction, state: State, index: Value, count: Value | None
    ) -> None:
        """Write the statistic of slice `index`, or of `count` slices from there."""
        (result,) = render(reduction.finish, [*state, self.ddof, None])
        result = where(state[0] > self.ddof, result.to(self.fill.dtype), self.fill)
        (self.flat + index).store(result, count)
        with when(self.counts.holds(1)):
            (self.counts + index).store(state[0], count)

    def write_entries(
        self,
        reduction: TracedReduction,
        state: State,
        block: Block,
        out: Operand,
        index: Value,
        count: Value | None,
    ) -> None:
        """Write the entries of a block of slice `index`, or of `count` slices from there."""
        grad, apply = self.flat and (self.flat + index).load(state[0].lanes, count), reduction.apply
        assert apply
        coefficients = render(reduction.finish, [*state, self.ddof, grad])
        block.write(out, lambda e: render(apply, [*coefficients, e.x, e.grad])[0], self.fill)


class States(NamedTuple):
    """Room for states, field by field. Each field has `size` places of 8 bytes."""

    reduction: TracedReduction
    lanes: int | None
    memory: Pointer
    size: Value | int

    def get(self, index: Number) -> State:
        return [place.load(self.lanes) for place in self._places(index)]

    def set(self, index: Number, state: State) -> None:
        for place, field in zip(self._places(index), state, strict=True):
            place.store(field)

    def merge(self, index: Number, state: State) -> None:
        self.set(index, render(self.reduction.merge, self.get(index) + state))

    def absorb(self, index: Number, block: Block, is_first: Value) -> None:
        """Start a state with `block`, or add it to the one there."""
        state = block.summarize(self.reduction.summarize)
        with either(is_first) as (first, later):
            with first:
                self.set(index, state)
            with later:
                self.merge(index, state)

    def _places(self, index: Number) -> list[Pointer]:
        fields = enumerate(self.reduction.summarize.outputs)
        return [(self.memory + self.size * i).view(field.dtype) + index for i, field in fields]
