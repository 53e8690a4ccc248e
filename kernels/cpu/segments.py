"""The driver of every job on segments.

A chunk does the whole of each group that starts in it. A group too long for that is a dense
matrix, and goes to the dense driver, which cuts it into pieces.
"""

from typing import Any

import numpy as np

from .. import threads
from ..interface import Array, Hidden, Partition, Segments, Slices, Statistic
from . import convert, scatter
from .blocks import Across, Along, Block, Operand, Sources, most_reads
from .chunks import count_chunks, group_chunks
from .dense import sweep
from .flow import Local, either, repeat, span
from .jobs import NO_COUNTS, Ends, Job, States
from .memory import Pointer
from .reduce import statistic_job
from .reduce_gradient import GRADIENTS
from .reducers import MOST_FIELDS
from .softmax import SOFTMAX, SOFTMAX_GRADIENT
from .tracing import launch
from .values import WIDTH, Value, smaller

_CHUNK = 1 << 18  # Values in a chunk.
_LONG = 2  # A group goes to the dense driver if it would fill more chunks than this.
_AHEAD = 512  # How many values early memory is asked for.


def segment_reduce(
    statistic: Statistic,
    segments: Segments,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    if scatter.suits(statistic, segments):
        scatter.reduce(statistic, segments, out, counts, fill)
        return
    values, _, partition = segments
    job, positions = statistic_job(statistic, out), statistic in ("argmax", "argmin")
    if not positions:
        _do(job, segments, Ends(out, NO_COUNTS if counts is None else counts, fill, float(ddof)))
        return
    _do(
        job, segments, Ends(out, NO_COUNTS if counts is None else counts, np.int64(-1), float(ddof))
    )
    ranks = np.minimum(out + partition.offsets[:-1].repeat(values.shape[1]), len(values) - 1)
    out[:] = np.where(out < 0, fill, ranks if partition.order is None else partition.order[ranks])


def segment_reduce_gradient(
    statistic: Statistic, segments: Segments, grad: Array, out: Array, ddof: float
) -> None:
    _do(GRADIENTS[statistic], segments, Ends(grad, NO_COUNTS, 0.0, float(ddof)), out)


def segment_softmax(segments: Segments, out: Array, log: bool, fill: float) -> None:
    _do(SOFTMAX[log], segments, Ends(None, NO_COUNTS, float(fill), 0.0), out)


def segment_softmax_gradient(segments: Segments, grad: Array, out: Array, log: bool) -> None:
    _do(SOFTMAX_GRADIENT[log], segments, Ends(None, NO_COUNTS, 0.0, 0.0), out, grad)


def _do(job: Job, segments: Segments, ends: Ends, out: Array = None, grads: Array = None) -> None:
    values, mask, partition = segments
    inputs = [values, None if isinstance(mask, Hidden) else mask, grads]
    if (order := partition.order) is None:
        _do_sorted(job, partition, ends, *inputs, out)
        return
    listed = None if out is None else np.empty_like(out)
    inputs = [None if array is None else convert.taken(array, order) for array in inputs]
    _do_sorted(job, partition, ends, *inputs, listed)
    if listed is not None:
        convert.put(listed, order, out)


def _do_sorted(job: Job, partition: Partition, ends: Ends, *arrays: Array) -> None:
    offsets, width = partition.offsets, arrays[0].shape[1]
    size = max(_CHUNK // width, WIDTH)
    left_out = np.full(count_chunks(offsets, size), -1)
    workers = threads.threads_for((arrays[0].nbytes + 64 * len(offsets)) * job.effort)
    launch(_sweep, (job, width > 1), workers, offsets, width, size, left_out, *arrays, *ends)
    for group in left_out[left_out >= 0].tolist():
        rows, results = (
            slice(*offsets[group : group + 2]),
            slice(group * width, (group + 1) * width),
        )
        values, mask, grads, out = (None if array is None else array[rows].T for array in arrays)
        flat = None if ends.flat is None else ends.flat[results]
        own = ends._replace(flat=flat, counts=ends.counts[results])
        sweep(job, Slices(values, Hidden.NOTHING if mask is None else mask, 1), own, out, grads)


def _sweep(
    job: Job,
    across: bool,
    ticket: Pointer,
    offsets: Pointer,
    width: Value,
    size: Value,
    left_out: Pointer,
    *args: Any,
) -> None:
    arrays, ends = args[:4], Ends(*args[4:])
    for share in group_chunks(ticket, offsets, size):
        for group in span(*share.groups):
            start = offsets[group]
            length = offsets[group + 1] - start
            with either(length <= size * _LONG, likely=True) as (short, long):
                with short:
                    for j in span(0, width, WIDTH) if across else [None]:
                        _do_segment(job, arrays, ends, group, start, length, width, j)
                with long:
                    left_out[share.number] = group


def _do_segment(
    job: Job,
    arrays: Any,
    ends: Ends,
    group: Value,
    start: Value,
    length: Value,
    width: Value,
    column: Value | None,
) -> None:
    """Do a group's only segment, or those of up to 16 columns from `column`."""
    depth = most_reads(arrays[0].dtype) * (WIDTH if column is None else 1)
    index = group if column is None else group * width + column
    count = None if column is None else smaller(width - column, WIDTH)

    def block_at(i: Value) -> tuple[Block, Any]:
        at = start + i if column is None else (start + i) * width + column
        step = WIDTH if column is None else width
        values, mask, grads, out = (a and Operand(a + at, 1, step, _AHEAD) for a in arrays)
        extent = Sources(values, mask, grads), i, smaller(length - i, depth)
        return Along(*extent) if count is None else Across(*extent, count), out

    assert job.reducer
    states, reached = States(Pointer.on_stack(np.int64, MOST_FIELDS * WIDTH), WIDTH), Local(0)
    # Even an empty segment has a block, which gives it a state.
    with repeat(lambda: (reached.get() == 0) | (reached.get() < length)):
        like = states.absorb(0, job.reducer, block_at(reached.get())[0], reached.get() == 0)
        reached.set(reached.get() + depth)
    if arrays[-1] is None:
        ends.put(job, states.get(0, like), index, count)
    else:
        for i in span(0, length, depth):
            ends.write(job, states.get(0, like), *block_at(i), index, count)
