"""The kernel that runs a whole function in one loop, and the canonical form of its axes."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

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


class Sum(enum.Enum):
    """What an out is the sum of. A row is one pass along the last axis."""

    TOTAL = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()


class Nest(NamedTuple):
    """A loop's axes, merged where every array allows it, and at least two."""

    shape: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]  # Each input's and then each out's strides, in entries.
    sums: tuple[Sum | None, ...]  # For each out.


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
    outs = range(len(function.inputs), len(sizes))
    sums = tuple(_sum_along([axis[k] == 0 for axis in axes]) for k in outs)
    while len(axes) < 2:
        lengths.insert(0, 1)
        axes.insert(0, [0] * len(sizes))
    return Nest(tuple(lengths), tuple(zip(*axes, strict=True)), sums)


def _sum_along(is_summed: list[bool]) -> Sum | None:
    if not any(is_summed):
        return None
    if all(is_summed):
        return Sum.TOTAL
    if not any(is_summed[:-1]):
        return Sum.ROW
    if all(is_summed[:-1]):
        return Sum.COLUMN
    raise NotImplementedError("A loop sums along all axes, the last, or all but the last.")
