"""Loops over contiguous entries, 16 at a time."""

from collections.abc import Iterator
from typing import TypeAlias

from .chunks import ENTRIES_PER_CHUNK, flat_chunks
from .control import span, when
from .memory import Pointer
from .values import WIDTH, Value

Lanes: TypeAlias = tuple[Value, Value | None]
"""The index of a vector's first entry, and its number of entries, or None if it is full."""


def run(start: Value, stop: Value, lanes: int = WIDTH) -> Iterator[Lanes]:
    """Loop over a range. The body is traced twice: for full vectors, and for the remainder."""
    rest = (stop - start) % lanes
    for at in span(start, stop - rest, lanes):
        yield at, None
    with when(rest > 0):
        yield stop - rest, rest


def claimed_entries(ticket: Pointer, size: Value) -> Iterator[Lanes]:
    """Loop over this thread's share of a flat array."""
    for _, start, end in flat_chunks(ticket, size, ENTRIES_PER_CHUNK):
        yield from run(start, end)
