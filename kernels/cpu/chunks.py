"""Chunks, the units of work that threads claim.

In a list sorted by group, each group counts as one extra entry, so that empty groups are work too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..interface import Array
from .control import Local, repeat, span
from .memory import Pointer, words_at
from .values import Number, Value, smaller, where

ENTRIES_PER_CHUNK = 1 << 14

SHARES, SHARE_WORDS = 8, 16
"""The most shares that a launch's chunks are cut into, and the room for each one's counter."""


class Chunk(NamedTuple):
    """A chunk's number, the groups that start in it, and its entries."""

    number: Value
    groups: tuple[Value, Value]
    entries: tuple[Value, Value]


def count_chunks(offsets: Array, size: int) -> int:
    return -(-(int(offsets[-1]) + len(offsets) - 1) // size)


def group_chunks(ticket: Pointer, offsets: Pointer, size: Number) -> Iterator[Chunk]:
    """Loop over the chunks of `size` that this thread claims."""
    count = offsets.size() - 1

    def boundary(number: Value) -> tuple[Value, Value]:
        low, high = Local(0), Local(count)
        with repeat(lambda: low.get() < high.get()):
            middle = (low.get() + high.get()) >> 1
            is_before = offsets[middle] + middle < number * size
            low.set(where(is_before, middle + 1, low.get()))
            high.set(where(is_before, high.get(), middle))
        return low.get(), smaller(offsets[low.get()], number * size - low.get() + 1)

    for number in claims(ticket, (offsets[count] + count + size - 1) // size):
        (first, begin), (last, end) = boundary(number), boundary(number + 1)
        yield Chunk(number, (first, last), (begin, end))


def flat_chunks(ticket: Pointer, total: Value, size: Number) -> Iterator[tuple[Value, ...]]:
    """Loop over the chunks of `range(total)` that this thread claims: number, start and end."""
    for number in claims(ticket, (total + size - 1) // size):
        yield number, number * size, smaller((number + 1) * size, total)


def claims(ticket: Pointer, chunks: Value) -> Iterator[Value]:
    """Loop over the chunk numbers that this thread claims.

    It starts on its own share, which its cache may hold from the last kernel, and then helps with
    the others. `ticket` holds the thread's number, that of the shares, and their counters' address.
    """
    shares, counters = ticket[1], words_at(ticket[2])
    chunk = Local(0)

    def quotient(a: Value, b: Value) -> Value:  # A 64-bit division would show in small calls.
        return (a.to(np.float64) / b.to(np.float64)).to(np.int64)

    length = quotient(chunks + shares - 1, shares)
    for turn in span(ticket[0], ticket[0] + shares):
        share = turn - quotient(turn, shares) * shares

        def claim(share: Value = share) -> Value:
            chunk.set(share * length + (counters + share * SHARE_WORDS).exchange(1, "add"))
            return chunk.get() < smaller((share + 1) * length, chunks)

        with repeat(claim):
            yield chunk.get()


def claimed(ticket: Pointer, count: Value, batch: Value) -> Iterator[Value]:
    """Loop over this thread's share of `count` things, which it takes `batch` at a time."""
    for _, start, end in flat_chunks(ticket, count, batch):
        yield from span(start, end)


def claimed_rows(ticket: Pointer, rows: Value, width: Value) -> Iterator[Value]:
    """Loop over this thread's share of a matrix."""
    return claimed(ticket, rows, (width + ENTRIES_PER_CHUNK) // width)
