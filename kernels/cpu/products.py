"""Products in which one of the three matrices is sparse."""

import operator

import numpy as np

from .. import threads
from ..interface import Array, Partition
from .chunks import count_chunks, flat_chunks, group_chunks
from .control import Local, span
from .jit import launch
from .memory import Pointer
from .values import WIDTH, Value, fold_lanes, larger, smaller, splat

_CHUNK = 1 << 14  # Entries in a chunk.
_AHEAD = 16  # Prefetch distance, in entries.
_MOST_BYTES = 256  # Of a dense row, that the registers hold at once.


def sampled_product(
    left: Array, rows: Partition, right: Array, columns: Partition, out: Array
) -> None:
    width = left.shape[1]
    workers = threads.threads_for(out.nbytes * (width + 4))
    launch(_sample, _form(left), workers, left, rows.labels, right, columns.labels, width, out)


def sparse_product(
    values: Array, rows: Partition, dense: Array, columns: Partition, out: Array
) -> None:
    offsets, width = rows.offsets, dense.shape[1]
    # A chunk may start inside a row. Its sum for that row, and the row's number, go here.
    carries = np.zeros((count_chunks(offsets, _CHUNK), width), out.dtype)
    carried = np.zeros(len(carries), np.int64)
    workers = threads.threads_for(values.nbytes * (width + 4) + out.nbytes)
    sparse = values, offsets, rows.order, columns.labels
    launch(_multiply, _form(dense), workers, *sparse, dense, width, out, carries, carried)
    with np.errstate(all="ignore"):
        np.add.at(out, carried[1:], carries[1:])


def _form(dense: Array) -> tuple[int, int, bool]:
    """Return the lanes per vector, the vectors per step, and whether whole steps fill a row."""
    width = dense.shape[1]
    lanes = 1 if width == 1 else WIDTH // 2 if width <= WIDTH // 2 else WIDTH
    reads = min(-(-width // lanes), _MOST_BYTES // (lanes * dense.itemsize))
    return lanes, reads, width % (lanes * reads) == 0


def _load(start: Pointer, lanes: int, reads: int, left: Value | None) -> list[Value]:
    """Return `reads` vectors of a row. If it may end among them, `left` elements remain."""
    counts = (None if left is None else larger(left - k * lanes, 0) for k in range(reads))
    return [(start + k * lanes).load(lanes, count) for k, count in enumerate(counts)]


def _sample(
    lanes: int,
    reads: int,
    even: bool,
    ticket: Pointer,
    left: Pointer,
    rows: Pointer,
    right: Pointer,
    columns: Pointer,
    width: Value,
    out: Pointer,
) -> None:
    for _, start, end in flat_chunks(ticket, out.size(), _CHUNK):
        for i in span(start, end):
            total, soon = Local(splat(out.dtype.type(0), lanes)), smaller(i + _AHEAD, end - 1)
            for j in span(0, width, lanes * reads):
                (right + columns[soon] * width + j).prefetch(lanes * reads)
                starts = left + rows[i] * width + j, right + columns[i] * width + j
                pair = [_load(at, lanes, reads, None if even else width - j) for at in starts]
                for a, b in zip(*pair, strict=True):
                    total.set(total.get() + a * b)
            out[i] = fold_lanes(operator.add, total.get())


def _multiply(
    lanes: int,
    reads: int,
    even: bool,
    ticket: Pointer,
    values: Pointer,
    offsets: Pointer,
    order: Pointer | None,
    columns: Pointer,
    dense: Pointer,
    width: Value,
    out: Pointer,
    carries: Pointer,
    carried: Pointer,
) -> None:
    def entry(rank: Value) -> Value:
        return rank if order is None else order[rank]

    def add_up(start: Value, end: Value, j: Value) -> list[Value]:
        totals = [Local(splat(out.dtype.type(0), lanes)) for _ in range(reads)]
        left = None if even else width - j
        for rank in span(start, end):
            if order is not None:
                for array in values, columns:
                    (array + entry(smaller(rank + 2 * _AHEAD, last))).prefetch(1)
            if lanes > 1:
                soon = columns[entry(smaller(rank + _AHEAD, last))]
                (dense + soon * width + j).prefetch(lanes * reads)
            terms = _load(dense + columns[entry(rank)] * width + j, lanes, reads, left)
            for total, term in zip(totals, terms, strict=True):
                total.set(total.get() + values[entry(rank)] * term)
        return [total.get() for total in totals]

    last = values.size() - 1
    for number, (first, stop), (begin, end) in group_chunks(ticket, offsets, _CHUNK):
        carried[number] = first - 1
        for row in span(larger(first - 1, 0), stop):
            target = (out + row * width).unless(row < first, carries + number * width)
            for j in span(0, width, lanes * reads):
                totals = add_up(larger(offsets[row], begin), smaller(offsets[row + 1], end), j)
                for k, total in enumerate(totals):
                    left = None if even else larger(width - j - k * lanes, 0)
                    (target + j + k * lanes).store(total, left)
