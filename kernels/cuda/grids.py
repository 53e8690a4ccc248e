"""Chooses a launch's shape from the problem's. Needs no device.

A *pack* is up to 16 bytes of neighbouring entries, which one instruction moves. A *run* is one pass
along an innermost axis. A *team* is the threads of one block that share a result, and each is a
*lane* of it. If several teams share a result, each reduces a *piece*, and a later launch merges.
"""

import functools
import math
from typing import NamedTuple

BLOCK = 256  # Threads in every block.
WARP = 32
PACK_BYTES = 16
GATHERED = 8  # Entries in a tile whose rows are looked up, as in segments.cuh.

_PACKS_PER_LINE = 128 // PACK_BYTES
# Twice what can be resident, so that the last blocks to finish leave little of the device idle.
_BLOCKS_PER_MULTIPROCESSOR = 16
# With less work than this, a thread would spend more on merging its result than on reading.
_PACKS_PER_THREAD = 4
_TILES_PER_THREAD = 8
# With more than this, what the resident threads have read would not stay in the L2 cache.
_TILES_TO_REREAD = 4
_MOST_PACKS_SUMMED = 32  # One after another, as their rounding errors add up.
_FEW_PIECES = 32  # As in stretches.cuh.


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


class Teams(NamedTuple):
    """A grid with teams of two sizes. All but `blocks` mirrors `Teams` in stretches.cuh."""

    side: int
    copies: int
    lanes: int
    long_lanes: int
    long_blocks: int
    blocks: int

    @property
    def grid(self) -> tuple[int]:
        return ((self.long_blocks + self.blocks) * self.copies,)


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def packs_in(nbytes: int) -> int:
    return ceil_divide(nbytes, PACK_BYTES)


def flat_blocks(packs: int, multiprocessors: int) -> int:
    """Return the number of blocks for a grid-stride loop over `packs`."""
    enough = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    return min(ceil_divide(packs, BLOCK * _PACKS_PER_THREAD), enough)


def choose_tile(kept: tuple[int, int], reduced: tuple[int, int], itemsize: int, reads: int) -> Tile:
    """Lay packs along the denser of the two innermost axes, each given as (length, stride).

    A kernel `reads` one or two arrays besides the mask.
    """

    def gap(length: int, stride: int) -> float:
        return abs(stride) if length > 1 and stride else math.inf

    if gap(*kept) < gap(*reduced):
        # Each slice's state takes up to a dozen registers.
        return Tile(True, min(PACK_BYTES // itemsize, 4), 4 // reads)
    return along(itemsize)


def along(itemsize: int) -> Tile:
    """Return the tile whose packs lie along a slice. `PackedWalk` has the same."""
    width = PACK_BYTES // itemsize
    return Tile(False, width, 2 if width <= 4 else 1)


def split(
    kept: tuple[int, ...],
    reduced: tuple[int, ...],
    tile: Tile,
    lead: int,
    multiprocessors: int,
    rereads: bool,
) -> Split:
    """Give each group a thread, several, a block or several blocks, until the device is full.

    The packs of a run along a slice may start up to `lead` entries before it. A kernel that
    `rereads` its slices holds fewer of them at a time.
    """
    if tile.across:
        groups_per_run, packs = ceil_divide(kept[-1], tile.width), reduced[-1]
        side = min(_power_of_two_above(groups_per_run), WARP)
    else:
        groups_per_run, packs = kept[-1], ceil_divide(reduced[-1] + lead, tile.width)
        side = 1
    tiles_per_run = ceil_divide(packs, tile.rows)
    groups, tiles = math.prod(kept[:-1]) * groups_per_run, math.prod(reduced[:-1]) * tiles_per_run

    to_fill_device = ceil_divide(multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * BLOCK, groups)
    to_fill_cache_lines = min(_PACKS_PER_LINE // side, tiles // 2)
    to_stay_cached = min(tiles // _TILES_TO_REREAD, BLOCK // side) if rereads else 0
    worth_having = min(to_fill_device, tiles // _TILES_PER_THREAD)
    threads = max(worth_having, to_fill_cache_lines, to_stay_cached, 1)
    lanes = min(_power_of_two_below(threads), BLOCK // side)
    return Split(groups, groups_per_run, tiles, tiles_per_run, side, lanes, threads // lanes)


def tiles(rows: int, packs: int, keeps_columns: bool, multiprocessors: int) -> tuple[int, ...]:
    """Return a fused loop's side, passes and turns, and how many tiles lie down and across."""
    side = min(_power_of_two_above(packs), max(BLOCK // _power_of_two_above(rows), WARP))
    to_fill_device = rows * packs // (multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * BLOCK)
    each = min(max(to_fill_device, _PACKS_PER_THREAD), _MOST_PACKS_SUMMED)
    passes = 1 if keeps_columns else min(each, ceil_divide(packs, side))
    turns = min(each // passes, ceil_divide(rows * side, BLOCK))
    down, across = ceil_divide(rows * side, turns * BLOCK), ceil_divide(packs, passes * side)
    return side, passes, turns, down, across


def finishing_lanes(pieces: int) -> int:
    """Return how many threads merge the pieces of one slice."""
    return min(_power_of_two_above(ceil_divide(pieces, _PACKS_PER_THREAD)), BLOCK)


@functools.lru_cache(maxsize=256)
def split_groups(groups: int, entries: int, columns: int, at_once: int) -> tuple[int, Teams, Teams]:
    """Return the length of a chunk, the teams that read, and those that merge their pieces.

    A team is sized for a group of mean length, of which each thread gets one or two tiles.
    """
    side = min(_power_of_two_above(columns), WARP)
    most = BLOCK // side

    def teams(tasks: int, lanes: int, long_tasks: int, long_lanes: int) -> Teams:
        blocks = ceil_divide(long_tasks * long_lanes, most), ceil_divide(tasks * lanes, most)
        return Teams(side, ceil_divide(columns, side), lanes, long_lanes, *blocks)

    lanes = min(_power_of_two_above(ceil_divide(entries, 2 * groups * at_once)), WARP, most)
    long_lanes = max(lanes, _PACKS_PER_LINE)
    chunk = long_lanes * _TILES_PER_THREAD * at_once
    chunks = ceil_divide(entries, chunk) if entries > chunk else 0
    mergers = teams(chunks, 4, ceil_divide(chunks, _FEW_PIECES), most)
    return chunk, teams(groups, lanes, chunks, long_lanes), mergers


def dot_lanes(teams: int, packs: int, multiprocessors: int) -> int:
    """Return how many threads share dot products of this many packs."""
    to_fill_cache_lines = min(_power_of_two_above(ceil_divide(packs, 2)), _PACKS_PER_LINE)
    to_fill_device = ceil_divide(multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * BLOCK, teams)
    worth_having = min(to_fill_device, packs // _PACKS_PER_THREAD, BLOCK)
    return _power_of_two_below(max(to_fill_cache_lines, worth_having))


def _power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _power_of_two_below(n: int) -> int:
    return 1 << n.bit_length() - 1
