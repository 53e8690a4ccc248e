"""Cuts a list of entries into chunks, the units of work that threads claim.

In a list sorted by group, each group counts as one extra entry, so that empty groups are work too.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..interface import Array
from .control import Local, repeat
from .memory import Pointer, claims
from .values import Number, Value, smaller, where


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
