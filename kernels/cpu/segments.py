"""Runs any `Reduction` over segments.

The thread that claims a chunk reduces the whole of each group that starts in it. A very long group
is left out, and then goes to `dense.reduce_slices`, which shares it among threads.
"""

from typing import Any

import numpy as np

from .. import threads
from ..formulas.folds import MOST_FIELDS, Reduction, TracedReduction, traced
from ..interface import Array, Hidden, Partition, Segments, Slices
from . import convert
from .blocks import Across, Along, Block, Operand, Sources, most_reads
from .chunks import count_chunks, group_chunks
from .control import Local, either, repeat, span
from .dense import reduce_slices
from .jit import launch
from .memory import Pointer, working_type
from .states import Results, States
from .values import WIDTH, Value, smaller

_CHUNK = 1 << 18  # Values in a chunk.
_LONG = 2  # A group goes to the dense driver if it would fill more chunks than this.
_AHEAD = 512  # Prefetch distance, in values.


def reduce_segments(
    reduction: Reduction,
    segments: Segments,
    results: Results,
    out: Array | None = None,
    grads: Array | None = None,
) -> None:
    """Write a value per entry to `out` if it is given, else one per segment to `results.flat`."""
    values, mask, partition = segments
    inputs = [values, None if isinstance(mask, Hidden) else mask, grads]
    if (order := partition.order) is None:
        _reduce_sorted(reduction, partition, results, *inputs, out)
        return
    listed = None if out is None else np.empty_like(out)
    inputs = [None if array is None else convert.taken(array, order) for array in inputs]
    _reduce_sorted(reduction, partition, results, *inputs, listed)
    if listed is not None and out is not None:
        convert.put(listed, order, out)


def _reduce_sorted(
    reduction: Reduction, partition: Partition, results: Results, *arrays: Any
) -> None:
    offsets, width = partition.offsets, arrays[0].shape[1]
    size = max(_CHUNK // width, WIDTH)
    left_out = np.full(count_chunks(offsets, size), -1)
    workers = threads.threads_for((arrays[0].nbytes + 64 * len(offsets)) * reduction.cost)
    form = traced(reduction, working_type(arrays[0].dtype)), width > 1
    launch(_kernel, form, workers, offsets, width, size, left_out, *arrays, *results)
    for group in left_out[left_out >= 0].tolist():
        rows = slice(*offsets[group : group + 2])
        columns = slice(group * width, (group + 1) * width)
        parts: list[Any] = [None if array is None else array[rows].T for array in arrays]
        values, mask, grads, out = parts
        flat = None if results.flat is None else results.flat[columns]
        own = results._replace(flat=flat, counts=results.counts[columns])
        slices = Slices(values, Hidden.NOTHING if mask is None else mask, 1)
        reduce_slices(reduction, slices, own, out, grads)


def _kernel(
    reduction: TracedReduction,
    across: bool,
    ticket: Pointer,
    offsets: Pointer,
    width: Value,
    size: Value,
    left_out: Pointer,
    *args: Any,
) -> None:
    arrays, results = args[:4], Results(*args[4:])
    for chunk in group_chunks(ticket, offsets, size):
        for group in span(*chunk.groups):
            start = offsets[group]
            length = offsets[group + 1] - start
            with either(length <= size * _LONG, likely=True) as (short, long):
                with short:
                    for j in span(0, width, WIDTH) if across else [None]:
                        _reduce_segment(reduction, arrays, results, group, start, length, width, j)
                with long:
                    left_out[chunk.number] = group


def _reduce_segment(
    reduction: TracedReduction,
    arrays: Any,
    results: Results,
    group: Value,
    start: Value,
    length: Value,
    width: Value,
    column: Value | None,
) -> None:
    """Reduce up to 16 of a group's columns from `column` on, or its only one if that is None."""
    depth = most_reads(arrays[0].dtype) * (WIDTH if column is None else 1)
    index = group if column is None else group * width + column
    count = None if column is None else smaller(width - column, WIDTH)

    def block_at(i: Value) -> tuple[Block, Any]:
        at = start + i if column is None else (start + i) * width + column
        step = WIDTH if column is None else width
        values, mask, grads, out = (a and Operand(a + at, 1, step, _AHEAD) for a in arrays)
        extent = Sources(values, mask, grads), i, smaller(length - i, depth)
        return Along(*extent) if count is None else Across(*extent, count), out

    memory, reached = Pointer.on_stack(np.int64, MOST_FIELDS * WIDTH), Local(0)
    states = States(reduction, None if column is None else WIDTH, memory, WIDTH)
    # Run once even for an empty segment, so that its state is initialised.
    with repeat(lambda: (reached.get() == 0) | (reached.get() < length)):
        states.absorb(0, block_at(reached.get())[0], reached.get() == 0)
        reached.set(reached.get() + depth)
    if arrays[-1] is None:
        results.write_result(reduction, states.get(0), index, count)
    else:
        for i in span(0, length, depth):
            results.write_entries(reduction, states.get(0), *block_at(i), index, count)
