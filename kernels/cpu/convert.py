"""Moving entries between layouts."""

import numpy as np

from .. import threads
from ..interface import Array
from .chunks import flat_chunks, group_chunks
from .control import Local, repeat, span
from .jit import launch
from .memory import Pointer
from .runs import claimed
from .values import WIDTH, Value, as_value, larger, smaller, splat

_CHUNK = 1 << 15  # Elements in a chunk.
_AHEAD = 32  # Prefetch distance, in rows.


def take(values: Array, indices: Array, out: Array) -> None:
    _move_rows(True, values, indices, out)


def put(values: Array, indices: Array, out: Array) -> None:
    _move_rows(False, out, indices, values)


def taken(values: Array, indices: Array) -> Array:
    out = np.empty((len(indices), values.shape[1]), values.dtype)
    take(values, indices, out)
    return out


def _move_rows(gathers: bool, scattered: Array, indices: Array, listed: Array) -> None:
    bits, width = f"u{listed.itemsize}", listed.shape[1]
    arrays = scattered.view(bits), np.ascontiguousarray(indices), listed.view(bits)
    workers = threads.threads_for(listed.nbytes + 16 * len(listed))
    launch(_move, (gathers, width > 1), workers, *arrays, width)


def _move(
    gathers: bool,
    is_wide: bool,
    ticket: Pointer,
    scattered: Pointer,
    indices: Pointer,
    listed: Pointer,
    width: Value,
) -> None:
    width = width if is_wide else as_value(1)
    for _, start, end in flat_chunks(ticket, indices.size(), larger(as_value(_CHUNK) // width, 1)):
        for i in span(start, end):
            (scattered + indices[smaller(i + _AHEAD, end - 1)] * width).prefetch(1)
            rows = scattered + indices[i] * width, listed + i * width
            source, target = rows if gathers else rows[::-1]
            for j in span(0, width - (WIDTH - 1), WIDTH):
                (target + j).store((source + j).load())
            for j in span(width & -WIDTH, width):
                target[j] = source[j]


def expand(offsets: Array, labels: Array) -> None:
    launch(_expand, (), threads.threads_for(labels.nbytes + offsets.nbytes), offsets, labels)


def _expand(ticket: Pointer, offsets: Pointer, labels: Pointer) -> None:
    for _, (first, stop), (begin, end) in group_chunks(ticket, offsets, _CHUNK):
        for group in span(larger(first - 1, 0), stop):
            # Lanes that run past the group are overwritten by the next, up to the chunk's end.
            for i in span(larger(offsets[group], begin), smaller(offsets[group + 1], end), WIDTH):
                (labels + i).store(splat(group.to(labels.dtype)), smaller(end - i, WIDTH))


def sort_labels(labels: Array, offsets: Array, order: Array) -> None:
    """A counting sort. It is stable, so its result does not depend on the number of parts."""
    count = len(offsets) - 1
    parts = max(min(threads.threads_for(4 * labels.nbytes), len(labels) // (4 * count)), 1)
    tallies, size = np.zeros((parts, count), np.int64), -(-len(labels) // parts)
    launch(_count_or_place, (), parts, labels, tallies, count, size, None)
    offsets[0] = 0
    np.cumsum(tallies.sum(0), out=offsets[1:])
    cursors = offsets[:-1] + (tallies.cumsum(0) - tallies)
    launch(_count_or_place, (), parts, labels, cursors, count, size, order)


def _count_or_place(
    ticket: Pointer,
    labels: Pointer,
    cursors: Pointer,
    count: Value,
    size: Value,
    order: Pointer | None,
) -> None:
    for part, start, end in flat_chunks(ticket, labels.size(), size):
        own = cursors + part * count
        for i in span(start, end):
            cursor = own + labels[i]
            if order is not None:
                (order + own[labels[smaller(i + _AHEAD, end - 1)]]).prefetch(1)
                order[cursor[0]] = i
            cursor[0] += 1


def compress(mask: Array, offsets: Array, columns: Array) -> None:
    launch(_compress, (), threads.threads_for(4 * mask.size), mask, mask.shape[1], offsets, columns)


def _compress(
    ticket: Pointer, mask: Pointer, width: Value, offsets: Pointer, columns: Pointer
) -> None:
    rows = larger(as_value(_CHUNK) // width, 1)
    for row in claimed(ticket, offsets.size() - 1, rows):
        _compress_row(mask + row * width, offsets[row], offsets[row + 1], columns)


def _compress_row(flags: Pointer, start: Value, end: Value, columns: Pointer) -> None:
    """Write every column's number, but advance only after a True. That needs no branch."""
    column, place = Local(0), Local(start)
    with repeat(lambda: place.get() < end):
        columns[place.get()] = column.get()
        place.set(place.get() + (flags[column.get()] != 0))
        column.set(column.get() + 1)
