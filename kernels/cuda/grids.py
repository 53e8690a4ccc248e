"""Chooses a launch's shape from the problem's. Needs no device."""

import math
from typing import NamedTuple

BLOCK = 256  # Threads in every block.
PACK_BYTES = 16

_WARP = 32
_PACKS_PER_LINE = 128 // PACK_BYTES
# Twice what can be resident, so that the last blocks to finish leave little of the device idle.
_BLOCKS_PER_MULTIPROCESSOR = 16
# With less work than this, a thread would spend more on merging its result than on reading.
_PACKS_PER_THREAD = 4
_TILES_PER_THREAD = 8


class Tile(NamedTuple):
    """What a thread of a reduction reads at once: `rows` packs of `width` neighbouring entries.

    A pack lies along one slice, or `across` as many slices as it has entries.
    """

    across: bool
    width: int
    rows: int


class Split(NamedTuple):
    """How a reduction is shared out. A group is the slices that one pack touches."""

    groups: int
    groups_per_run: int  # Of the innermost kept axis.
    tiles: int  # In one group.
    tiles_per_run: int  # Of the innermost reduced axis.
    side: int  # Neighbouring threads that take neighbouring groups.
    lanes: int  # Threads of one block that share a group.
    pieces: int  # Blocks that share a group.

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_divide(self.groups * self.lanes, BLOCK), self.pieces


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def flat_blocks(packs: int, multiprocessors: int) -> int:
    """Return the number of blocks for a grid-stride loop over `packs`."""
    enough = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    return min(ceil_divide(packs, BLOCK * _PACKS_PER_THREAD), enough)


def choose_tile(kept: tuple[int, int], reduced: tuple[int, int], itemsize: int) -> Tile:
    """Lay packs along the denser of the two innermost axes, each given as (length, stride)."""

    def gap(length: int, stride: int) -> float:
        return abs(stride) if length > 1 and stride else math.inf

    width = PACK_BYTES // itemsize
    if gap(*kept) < gap(*reduced):
        return Tile(True, min(width, 4), 4)  # Each slice's state takes up to a dozen registers.
    return Tile(False, width, 2 if width <= 4 else 1)


def split(
    kept: tuple[int, ...], reduced: tuple[int, ...], tile: Tile, lead: int, multiprocessors: int
) -> Split:
    """Give each group a thread, several, a block or several blocks, until the device is full.

    The packs of a run along a slice may start up to `lead` entries before it.
    """
    if tile.across:
        groups_per_run, packs = ceil_divide(kept[-1], tile.width), reduced[-1]
        side = min(_power_of_two_above(groups_per_run), _WARP)
    else:
        groups_per_run, packs = kept[-1], ceil_divide(reduced[-1] + lead, tile.width)
        side = 1
    tiles_per_run = ceil_divide(packs, tile.rows)
    groups, tiles = math.prod(kept[:-1]) * groups_per_run, math.prod(reduced[:-1]) * tiles_per_run

    to_fill_device = ceil_divide(multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * BLOCK, groups)
    to_fill_cache_lines = min(_PACKS_PER_LINE // side, tiles // 2)
    threads = max(min(to_fill_device, tiles // _TILES_PER_THREAD), to_fill_cache_lines, 1)
    lanes = min(_power_of_two_below(threads), BLOCK // side)
    return Split(groups, groups_per_run, tiles, tiles_per_run, side, lanes, threads // lanes)


def finishing_lanes(pieces: int) -> int:
    """Return how many threads merge the pieces of one slice."""
    return min(_power_of_two_above(ceil_divide(pieces, _PACKS_PER_THREAD)), BLOCK)


def _power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _power_of_two_below(n: int) -> int:
    return 1 << n.bit_length() - 1
