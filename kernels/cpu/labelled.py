"""Runs any `Reduction` over rows with few labels, which it neither sorts nor copies.

The rows are cut into *parts*, and the columns into *tiles*. A chunk is one part of one tile, and
has its own state for each group and column, so threads never race. Neighbouring rows with one label
make a block. A second launch merges the parts in order.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..expression import Expr
from ..formulas.folds import Reduction, TracedReduction, run_passes, traced
from ..interface import Hidden, Labelled
from .blocks import Across, Entries, Operand, Sources, most_reads
from .chunks import claimed, claims
from .columns import Layout
from .control import Local, either, repeat, span
from .jit import launch
from .memory import Pointer, working_type
from .render import emit
from .states import Results, State, States
from .values import WIDTH, Value, as_value, opaque, smaller, splat, where

_LEAST_ACROSS = 4  # Fewer columns are taken one at a time.
_TILE = 512  # The most columns in a tile.
_DEPTH = 8  # Rows of a wide tile that are streamed at once.
_ENOUGH_CHUNKS = 32
_ROWS_FOR_A_STATE = 128  # With fewer, clearing and merging a further part's states would show.
_BATCH = 4
_AHEAD = 256  # Prefetch distance down a column, in rows.


class _Grid(NamedTuple):
    count: Any  # Of the groups. One more takes what is skipped.
    tile: Any
    tiles: Any
    part: Any
    parts: Any
    depth: Any


def reduce_labelled(reduction: Reduction, source: Labelled, results: Results) -> None:
    columns, labels, count = source
    layout, dtype = Layout.of(columns), columns.values.dtype
    across = layout.inner >= _LEAST_ACROSS
    tile, depth = WIDTH if across else 1, most_reads(dtype)
    if across and layout.lies_by_rows():
        tile = -(-layout.inner // (-(-layout.inner // _TILE) * WIDTH)) * WIDTH
        depth = _DEPTH if tile > 4 * WIDTH else depth
    tiles = layout.outer * -(-layout.inner // tile)
    parts = max(min(layout.rows // (_ROWS_FOR_A_STATE * count), _ENOUGH_CHUNKS // tiles), 1)
    grid = _Grid(count, tile, tiles, -(-layout.rows // parts), parts, depth)

    functions = traced(reduction, working_type(dtype))
    memory = np.empty(tiles * parts * (count + 1) * tile * len(functions.summarize.outputs))
    form = functions, across, columns.mask is Hidden.NAN and dtype.kind == "f"
    for merges, work in enumerate((4 * columns.values.nbytes, memory.nbytes)):
        workers = threads.threads_for(work * reduction.cost)
        launch(_kernel, form, workers, merges, labels, memory, *results, *grid, *layout)


def _kernel(
    reduction: TracedReduction,
    across: bool,
    hides_nan: bool,
    ticket: Pointer,
    merges: Value,
    labels: Pointer,
    memory: Pointer,
    *args: Any,
) -> None:
    results, grid, layout = Results(*args[:4]), _Grid(*args[4:10]), Layout(*args[10:])
    lanes, fields = WIDTH if across else 1, len(reduction.summarize.outputs)
    size = grid.tile if across else 1

    def states(chunk: Value, group: Value, j: Value | int) -> States:
        place = memory + chunk * (grid.count + 1) * size * fields + (group * size + j) * fields
        return States(reduction, WIDTH if across else None, place, lanes)

    def locate(tile: Value) -> tuple[Value, Value, Value]:
        """Return the indices of a tile's first column, and how many it has."""
        in_a_row = grid.tiles // layout.outer
        first = tile % in_a_row * size
        return tile // in_a_row, first, smaller(layout.inner - first, size)

    def group_of(label: Value) -> Value:
        return smaller(label.to(np.int64).view(np.uint64), grid.count.view(np.uint64)).to(np.int64)

    def scatter(chunk: Value, start: Value, batch: int, *column: Value) -> None:
        """A hidden entry goes to the spare group. LLVM would make any choice a branch."""
        entries = []
        for row in (start + k for k in range(batch)):
            x, valid = _entry(layout.sources(hides_nan, False, row, *column))
            hidden = valid.to(np.int64) - opaque(1, np.int64)  # All ones, or 0.
            entries.append((group_of(labels[row].to(np.int64) | hidden), x, row))
        # Addresses come first, as a load may wait until those of all earlier stores are known.
        for group, x, row in entries:
            states(chunk, group, 0).merge(0, _state_of(reduction, x, as_value(True), row))

    def run_end(row: Value, limit: Value) -> Value:
        """Return the first row whose label is not that of `row`, or else `limit`."""
        at, last, own = Local(row + 1), limit - 1, labels[row]
        with repeat(lambda: (at.get() < limit) & (labels[smaller(at.get(), last)] == own)):
            at.set(at.get() + 1)
        return at.get()

    def summarize(chunk: Value) -> None:
        (outer, first, width), begin = locate(chunk // grid.parts), chunk % grid.parts * grid.part
        end, zero = smaller(begin + grid.part, layout.rows), as_value(0)
        dtype = working_type(layout.values.dtype)
        empty = _state_of(reduction, as_value(0, dtype), as_value(False), zero)
        for group in span(0, grid.count + 1):
            for j in span(0, width, lanes):
                states(chunk, group, j).set(0, list(map(splat, empty)) if across else empty)
        if not across:
            whole = end - (end - begin) % _BATCH
            for row in span(begin, whole, _BATCH):
                (labels + row + _AHEAD).prefetch(1)
                ahead = layout.sources(hides_nan, False, row + _AHEAD, outer, first)
                ahead.values.start.prefetch(1)
                scatter(chunk, row, _BATCH, outer, first)
            for row in span(whole, end):
                scatter(chunk, row, 1, outer, first)
            return
        reached = Local(begin)
        with repeat(lambda: reached.get() < end):
            row = reached.get()
            group = group_of(labels[row])
            reached.set(run_end(row, smaller(row + grid.depth, end)))
            for j in span(0, where(group < grid.count, width, 0), WIDTH):
                sources = layout.sources(hides_nan, True, row, outer, first + j)
                block = Across(sources, row, reached.get() - row, smaller(width - j, WIDTH))
                states(chunk, group, j).merge(0, block.summarize(reduction.summarize))

    def finish(tile: Value, group: Value) -> None:
        outer, first, width = locate(tile)
        for j in span(0, width, lanes):
            total = states(tile * grid.parts, group, j)
            for part in span(1, grid.parts):
                total.merge(0, states(tile * grid.parts + part, group, j).get(0))
            index = (group * layout.outer + outer) * layout.inner + first + j
            count = smaller(width - j, WIDTH) if across else None
            results.write_result(reduction, total.get(0), index, count)

    with either(merges == 0) as (first_launch, second_launch):
        with first_launch:
            for chunk in claims(ticket, grid.tiles * grid.parts):
                summarize(chunk)
        with second_launch:
            for task in claimed(ticket, grid.tiles * grid.count, as_value(_TILE) // size):
                finish(task // grid.count, task % grid.count)


def _entry(sources: Sources) -> tuple[Value, Value]:
    """Return the first entry, and whether it is valid."""
    start, mask = sources.values.start, sources.mask
    x = smaller(start[0], 1) if start.dtype == bool else start[0]  # Any byte but 0 means True.
    if isinstance(mask, Operand):
        return x, mask.start[0] != 0
    return x, as_value(True) if mask is None else x == x


def _state_of(reduction: TracedReduction, x: Value, valid: Value, row: Value) -> State:
    """Return the state of a block of one entry, in which each fold is its only term."""

    def emit_here(node: Expr, *args: Value) -> Value:
        return row if node.op == "position" else emit(node, *args)

    entry = Entries(x, None, valid, as_value(0, np.int32))
    return run_passes(reduction.summarize, emit_here, lambda _, terms: terms(entry))
