"""Moving entries between layouts."""

import numpy as np

from .. import threads
from ..interface import Array
from .chunks import claimed, flat_chunks, group_chunks
from .control import Local, repeat, span
from .jit import launch
from .memory import Pointer
from .runs import run
from .values import WIDTH, Value, as_value, larger, smaller, splat, where

_CHUNK = 1 << 15  # Elements in a chunk.
_AHEAD = 32  # Prefetch distance, in rows.
_MOST_DIGIT_BITS = 11  # Then a radix sort's tallies fit the first cache.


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
    arrays = scattered.view(bits), indices, listed.view(bits)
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
    ends = tallies.T.cumsum().reshape(count, parts)
    offsets[0], offsets[1:] = 0, ends[:, -1]
    cursors = np.subtract(ends.T, tallies, order="C")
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


def sum_rows(values: Array, labels: Array, count: int) -> tuple[Array, Array]:
    (size, width), bits = values.shape, count.bit_length()
    passes = -(-bits // _MOST_DIGIT_BITS)
    room, sums = np.empty(4 * size + 1, np.int64), np.empty((size, width), values.dtype)
    sorting = labels, passes, -(-bits // passes), room
    launch(_sum_rows, (width > 1,), 1, values, width, *sorting, np.empty(width + WIDTH), sums)
    found = room.item(-1)
    # A slice would keep all of the memory.
    return room[:found].copy(), sums[:found] if 2 * found > size else sums[:found].copy()


def _sum_rows(
    is_wide: bool,
    ticket: Pointer,
    values: Pointer,
    width: Value,
    labels: Pointer,
    passes: Value,
    bits: Value,
    room: Pointer,
    running: Pointer,
    sums: Pointer,
) -> None:
    """Write the distinct labels at the start of `room`, and their number at its end.

    Every running sum is written, and the last one stays. That needs no branch on the labels.
    """
    size, last, found = labels.size(), Local(-1), Local(-1)
    lanes, width = (WIDTH, width) if is_wide else (None, as_value(1))
    pairs = _sorted_pairs(labels, passes, bits, room)
    for i in span(0, size):
        label, row = pairs[2 * i], values + pairs[2 * i + 1] * width
        (values + pairs[2 * smaller(i + _AHEAD, size - 1) + 1] * width).prefetch(is_wide)
        is_new = label != last.get()
        found.set(found.get() + is_new)
        last.set(label)
        room[found.get()] = label
        for j, count in run(as_value(0), width):
            total = where(is_new, 0.0, (running + j).load(lanes)) + (row + j).load(lanes, count)
            (running + j).store(total)
            (sums + found.get() * width + j).store(total, count)
    room[4 * size] = found.get() + 1


def _sorted_pairs(labels: Pointer, passes: Value, bits: Value, room: Pointer) -> Pointer:
    """A stable radix sort of (label, place) pairs, which go between the two halves of `room`."""
    size, digits = labels.size(), as_value(1) << bits
    cursors = Pointer.on_stack(np.int64, 1 << _MOST_DIGIT_BITS)
    for i in span(0, size):
        room[2 * i], room[2 * i + 1] = labels[i], i
    for turn in span(0, passes):
        source, target = (room + ((turn + k) & 1) * 2 * size for k in (0, 1))
        for digit in span(0, digits):
            cursors[digit] = 0
        for i in span(0, size):
            cursors[source[2 * i] >> turn * bits & digits - 1] += 1
        before = Local(0)
        for digit in span(0, digits):
            tally, cursors[digit] = cursors[digit], before.get()
            before.set(before.get() + tally)
        for i in span(0, size):
            cursor = cursors + (source[2 * i] >> turn * bits & digits - 1)
            place = cursor[0]
            (target + 2 * place).store((source + 2 * i).load(2))
            cursor[0] = place + 1
    return room + (passes & 1) * 2 * size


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
