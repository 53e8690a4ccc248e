"""How a kernel that walks groups of entries is launched. stretches.cuh has the scheme."""

from ..interface import Partition, Segments, address
from . import grids
from .plans import LaunchPlan, Pieces, indices, struct


def plan_segments(segments: Segments) -> LaunchPlan:
    """Plan to walk each column of each group's rows."""
    values, _, partition = segments
    entries, columns = values.shape
    if columns == 1 and partition.is_sorted:
        width, rows = grids.along(values.itemsize)[1:]
        return plan("PackedWalk<{entry}>", partition, entries, 1, width * rows)
    return plan("GatheringWalk<{entry}>", partition, entries, columns, grids.GATHERED)


def plan(walk: str, partition: Partition, entries: int, columns: int, at_once: int) -> LaunchPlan:
    """Plan for threads that each take `at_once` entries of one column at a time."""
    chunk, teams, mergers = grids.split_groups(partition.count, entries, columns, at_once)
    grouping = address(partition.offsets), *indices(partition.order), partition.count, entries
    words = *grouping, columns, chunk.bit_length() - 1
    pieces = None
    if entries > chunk:
        layout, count = struct(*words, *mergers[:-1]), grids.ceil_divide(entries, chunk) * columns
        makers = (teams.long_blocks * teams.copies,)
        pieces = Pieces("SegmentPieces", mergers.grid, layout, count, makers)
    return LaunchPlan(walk, teams.grid, struct(*words, *teams[:-1]), pieces)
