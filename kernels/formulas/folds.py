"""The terms in which reductions are written: blocks of entries, their states, and what follows.

A driver cuts each slice into *blocks* that fit in registers or in the L1 cache. It summarises each
block as a `State`, and merges the states in a fixed order that need not be that of the entries.
From the whole slice's state comes one result, or a new value for each entry.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform

import numpy as np

from ..expression import (
    Expr,
    Function,
    T,
    ancestors,
    hoisted,
    interpret,
    invariants,
    variable,
    where,
)

MOST_FIELDS = 6  # Of a state, each of up to 8 bytes.

Terms: TypeAlias = Callable[[Iterable[T]], list[T]]


class Block(NamedTuple):
    """One entry, standing for each of a block's. `fold` combines a term over all of them."""

    x: Expr
    grad: Expr  # The entry's own gradient, in a kernel that has one.
    valid: Expr
    rank: Expr  # An int32 that rises through the block.

    def fold(self, combine: str, term: Expr, identity: float) -> Expr:
        """Combine by "add", "multiply", "max" or "min". A hidden entry's term must be `identity`.

        Folds that do not depend on each other share one pass over the block.
        """
        return Expr("fold", term.dtype, term, value=(combine, identity))

    def tally(self, condition: Expr) -> Expr:
        """Return how many entries, hidden ones too, meet the condition, as a float64."""
        return self.fold("add", condition.astype(np.int32), 0).astype(np.float64)

    def size(self) -> Expr:
        """Return the number of valid entries, as a float64."""
        return self.tally(self.valid)

    def sum(self, term: Expr) -> Expr:
        """Return the float64 sum of the valid entries' terms."""
        return self.fold("add", where(self.valid, term, 0).astype(np.float64), 0)

    def position(self, rank: Expr) -> Expr:
        """Return where in its slice the entry of that rank lies, as an int64."""
        return Expr("position", np.int64, rank)


@dataclass_transform()
@dataclasses.dataclass(eq=False, repr=False)
class State:
    """What is known of some entries of a slice. A subclass adds fields, and says how they merge."""

    count: Expr  # Of the valid entries, as a float64.

    degrees: ClassVar[tuple[int, ...]]  # For `in_range`: each field's power of the entries' unit.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False, repr=False)

    def merge(self, other: Self) -> Self:
        """Return the state of both sets of entries. Either may be empty, and either come first."""
        raise NotImplementedError(f"{type(self).__name__} must define merge.")

    def fields(self) -> list[Expr]:
        """Return the numbers that make up the state."""
        return list(vars(self).values())

    def with_fields(self, fields: Iterator[Expr]) -> Self:
        """Return a state of the same kind that is made of these numbers."""
        return type(self)(*(next(fields) for _ in vars(self)))


@dataclasses.dataclass(frozen=True, eq=False)
class TracedReduction:
    """A reduction as the functions that a driver calls."""

    summarize: Function  # A block's (x, grad, valid, rank) -> state
    merge: Function  # (*state, *state) -> state
    finish: Function  # (*state, ddof, the slice's grad) -> the result, or `apply`'s coefficients
    apply: Function | None  # (*coefficients, x, grad) -> the entry's new value


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    """How to summarise a block, and what to make of a slice's state. That is one of:

    - `result(state, ddof)`, a number for the slice;
    - `entries(state, ddof, grad, x)`, a number for each valid entry `x`. `grad` is the slice's,
      as a float64, or with `entry_grads` the entry's own.
    """

    name: str
    summarize: Callable[[Block], State] | None
    result: Callable[..., Expr] | None = None
    entries: Callable[..., Expr] | None = None
    entry_grads: bool = False
    degree: int | None = None  # If it squares entries: the power of their unit in it, up to 2.
    cost: int = 1  # Its time as a multiple of a sum's, which decides how many threads it gets.


@functools.cache
def traced(reduction: Reduction, dtype: np.dtype[Any]) -> TracedReduction:
    """Return the functions of a reduction whose entries have `dtype`."""
    block = Block(*map(variable, (dtype, dtype, bool, np.int32)))
    ddof, grad = variable(np.float64), variable(np.float64)
    summary = reduction.summarize(block) if reduction.summarize else None
    fields = summary.fields() if summary else []
    if len(fields) > MOST_FIELDS or any(field.dtype == bool for field in fields):
        raise TypeError(f"The state of {reduction.name} must be up to {MOST_FIELDS} numbers.")
    if reduction.degree is not None and (reduction.degree > 2 or not hasattr(summary, "degrees")):
        raise TypeError(f"{reduction.name} may have a degree only up to 2, and with `degrees`.")
    first, second = (tuple(variable(field.dtype) for field in fields) for _ in range(2))
    state = summary and summary.with_fields(iter(first))
    merged = state.merge(state.with_fields(iter(second))).fields() if state else []
    merged = [new.astype(old.dtype) for new, old in zip(merged, fields, strict=True)]
    parts = Function(block, tuple(fields)), Function(first + second, tuple(merged))
    if reduction.result:
        finish = Function((*first, ddof, grad), (reduction.result(state, ddof),))
        return TracedReduction(*parts, finish, None)
    assert reduction.entries
    value = reduction.entries(state, ddof, block.grad if reduction.entry_grads else grad, block.x)
    whole = Function((*first, ddof, grad, block.x, block.grad), (value.astype(dtype),))
    return TracedReduction(*parts, *hoisted(whole, 2))


def run_passes(
    summarize: Function, emit: Callable[..., T], run: Callable[[list[Expr], Terms[T]], list[T]]
) -> list[T]:
    """Return a block's state, for a renderer whose `emit` gives the value of any node but a fold.

    `run(folds, terms)` makes one pass over the block and returns the totals of those folds. Given
    the fields of a `Block` for one entry, `terms` returns what each of them takes in.
    """
    known: dict[Expr, T] = {}
    while pending := [node for node in ancestors(summarize.outputs, known) if node.op == "fold"]:
        folds = [f for f in pending if set(pending).isdisjoint(ancestors(f.args, known))]
        terms = [fold.args[0] for fold in folds]
        steady = invariants(terms, summarize.inputs, known)
        known.update(zip(steady, interpret(steady, known, emit), strict=True))

        def of_entry(entry: Iterable[T], terms: list[Expr] = terms) -> list[T]:
            return interpret(terms, known | dict(zip(summarize.inputs, entry, strict=True)), emit)

        known.update(zip(folds, run(folds, of_entry), strict=True))
    return interpret(summarize.outputs, known, emit)
