"""Sums of groups that are not sorted, such as a CSR matrix's columns, without copying them.

Single entries are cut into a few parts. Each part is added into its own totals, so threads never
race. Rows are read where they lie, one group after another.
"""

import numpy as np

from .. import threads
from ..formulas.reducers import add_exactly
from ..interface import Array, Hidden, Segments
from .chunks import flat_chunks, group_chunks
from .control import Local, span
from .jit import launch
from .memory import Pointer
from .runs import run
from .values import WIDTH, Value, as_value, smaller, splat, where

_BATCH = 8
_AHEAD = 1024  # Prefetch distance, in entries.
_ROWS_AHEAD = 24
_CHUNK = 1 << 14  # Entries.
_MOST_PARTS = 8
_ENTRIES_FOR_A_TOTAL = 16  # With fewer, clearing and combining the totals would dominate.


def suits(statistic: str, segments: Segments) -> bool:
    values, mask, partition = segments
    is_plain = values.dtype.kind == "f" and mask is Hidden.NOTHING and not partition.is_sorted
    return is_plain and (statistic == "sum" or (statistic == "mean" and values.shape[1] == 1))


@np.errstate(all="ignore")
def reduce(
    statistic: str, segments: Segments, out: Array, counts: Array | None, fill: np.generic
) -> None:
    values, _, partition = segments
    if (width := values.shape[1]) > 1:
        workers, size = threads.threads_for(values.nbytes + out.nbytes), -(-_CHUNK // width)
        groups = partition.offsets, partition.order
        launch(_add_rows, (), workers, values, *groups, width, size, fill, out)
        if counts is not None:
            counts.reshape(-1, width)[:] = np.diff(partition.offsets)[:, None]
        return
    parts = min(max(len(values) // (_ENTRIES_FOR_A_TOTAL * partition.count), 1), _MOST_PARTS)
    # Float64 has no wider type to absorb rounding, so its totals keep their errors beside them.
    totals = np.empty((parts, partition.count, 2 if values.itemsize == 8 else 1))
    workers = min(threads.threads_for(4 * values.nbytes), parts)
    size = -(-len(values) // parts)
    launch(_add, (), workers, values, partition.labels, totals, partition.count, size)
    total, *errors = totals.sum(0).T
    for error in errors:
        total += np.nan_to_num(error)  # It is NaN if the total is infinite.
    sizes = partition.sizes
    out[:] = np.where(sizes, total / sizes if statistic == "mean" else total, fill)
    if counts is not None:
        counts[:] = sizes


def _add(
    ticket: Pointer, values: Pointer, labels: Pointer, totals: Pointer, count: Value, size: Value
) -> None:
    fields = 2 if values.dtype.itemsize == 8 else 1

    def add(own: Pointer, first: Value, batch: int) -> None:
        # Addresses come first, as a load may wait until those of all earlier stores are known.
        places = [own + labels[first + k].to(np.int64) * fields for k in range(batch)]
        for k, total in enumerate(places):
            total[0], error = add_exactly(total[0], values[first + k])
            if fields == 2:
                total[1] += error

    for part, start, end in flat_chunks(ticket, values.size(), size):
        own, whole = totals + part * count * fields, end - (end - start) % _BATCH
        for at, lanes in run(as_value(0), count * fields):  # This brings them into its cache too.
            (own + at).store(splat(0.0), lanes)
        for i in span(start, whole, _BATCH):
            for array in values, labels:
                (array + i + _AHEAD).prefetch(_BATCH)
            add(own, i, _BATCH)
        for i in span(whole, end):
            add(own, i, 1)


def _add_rows(
    ticket: Pointer,
    values: Pointer,
    offsets: Pointer,
    order: Pointer,
    width: Value,
    size: Value,
    fill: Value,
    out: Pointer,
) -> None:
    last = order.size() - 1
    for chunk in group_chunks(ticket, offsets, size):
        for group in span(*chunk.groups):
            start, end = offsets[group], offsets[group + 1]
            for j, count in run(as_value(0), width):
                total, error = Local(splat(0.0)), Local(splat(0.0))
                for rank in span(start, end):
                    soon = order[smaller(rank + _ROWS_AHEAD, last)]
                    (values + soon * width + j).prefetch(WIDTH)
                    row = (values + order[rank] * width + j).load(WIDTH, count).to(np.float64)
                    rounded, lost = add_exactly(total.get(), row)
                    total.set(rounded)
                    if values.dtype.itemsize == 8:
                        error.set(error.get() + lost)
                result = total.get() + where(abs(error.get()) < np.inf, error.get(), 0.0)
                result = where(start < end, result, fill.to(np.float64))
                (out + group * width + j).store(result.to(out.dtype), count)
