"""The kernel that runs a whole function in one loop, and the canonical form of its axes."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..expression import Function
from .arrays import Array


class LoopKernels(Protocol):
    def fused_loop(
        self, function: Function, inputs: Sequence[Array], outs: Sequence[Array]
    ) -> None:
        """`outs[i] = function(*inputs[i])`, in one pass whose innermost axis is the last.

        All arrays have one shape and any strides, and the dtypes of the function's inputs and
        outputs. An out is written by its address, so it may be a read-only view. An input may be
        the very same view as an out that is not summed.

        An out is overwritten with the sum along the axes where its stride is 0. Those are all of
        them, the last, or all but the last. Sums are taken in float64 or int64, in a fixed order.
        """


class Kind(enum.Enum):
    """How an array lies in a loop. A *row* is one pass along the last axis."""

    SCALAR = enum.auto()  # An input that is the same everywhere.
    BROADCAST = enum.auto()  # An input that is the same along each row.
    CONTIGUOUS = enum.auto()
    STRIDED = enum.auto()
    TOTAL = enum.auto()
    ROW_SUM = enum.auto()
    COLUMN_SUM = enum.auto()

    def pieces(self, rows: Any, columns: Any, down: Any, across: Any) -> tuple[Any, Any]:
        """Return how many partial sums `down` by `across` tiles leave, and the length of each."""
        if self is Kind.TOTAL:
            return down * across, 1
        return {Kind.ROW_SUM: (across, rows), Kind.COLUMN_SUM: (down, columns)}.get(self, (0, 0))


class Nest(NamedTuple):
    """A loop's axes, merged where every array allows it, and at least two."""

    shape: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]  # Each input's and then each out's strides, in entries.
    kinds: tuple[Kind, ...]

    def axes_of(self, array: int) -> tuple[tuple[int, ...], ...]:
        """Return the lengths and the steps of the axes, at least one, that an array moves along."""
        axes = [axis for axis in zip(self.shape, self.steps[array], strict=True) if axis[1]]
        return tuple(zip(*axes or [(1, 0)], strict=True))


def nest_of(function: Function, shape: Sequence[int], strides: Sequence[Sequence[int]]) -> Nest:
    """Return the axes of a loop, given the strides of its inputs and then of its outs."""
    sizes = [node.dtype.itemsize for node in (*function.inputs, *function.outputs)]
    lengths: list[int] = []
    axes: list[list[int]] = []
    for length, *along in zip(shape, *strides, strict=True):
        if length > 1:
            steps = [stride // size for stride, size in zip(along, sizes, strict=True)]
            if axes and axes[-1] == [step * length for step in steps]:
                length *= lengths.pop()
                axes.pop()
            lengths.append(length)
            axes.append(steps)
    count = len(function.inputs)
    kinds = [_kind([axis[k] for axis in axes], k >= count) for k in range(len(sizes))]
    while len(axes) < 2:
        lengths.insert(0, 1)
        axes.insert(0, [0] * len(sizes))
    return Nest(tuple(lengths), tuple(zip(*axes, strict=True)), tuple(kinds))


def _kind(steps: list[int], is_out: bool) -> Kind:
    if not steps:  # One entry. Every thread would read a scalar, while one writes it in place.
        return Kind.CONTIGUOUS if is_out else Kind.BROADCAST
    if not any(steps):
        return Kind.TOTAL if is_out else Kind.SCALAR
    if not is_out or all(steps):
        return {0: Kind.BROADCAST, 1: Kind.CONTIGUOUS}.get(steps[-1], Kind.STRIDED)
    if all(steps[:-1]):
        return Kind.ROW_SUM
    if not any(steps[:-1]):
        return Kind.COLUMN_SUM
    raise NotImplementedError("A loop sums along all axes, the last, or all but the last.")
