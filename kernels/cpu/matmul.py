"""Matrix products on our own threads, after Goto and van de Geijn.

BLAS has no portable way to run one call on one thread, and its workers go on spinning against ours
for milliseconds after a product. A chunk here is a block of the result. For each stretch of terms,
its columns of `b` are packed to stay in the L2 cache, and a few rows of `a` at a time in the L1.
Each sum runs through its terms in order, so the shape of the chunks changes no bit.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..interface import Array
from .control import Local, either, span, subroutine, when
from .jit import launch
from .memory import Pointer, claims
from .packing import pack
from .values import WIDTH, Value, current, multiply_add, smaller, splat, where

_DEPTH = 256  # The most terms in a stretch.
_ROW_BYTES = 1024  # The most that a chunk spans of a row.
_ROWS = 12  # A multiple of the rows that are computed together.


class _Grid(NamedTuple):
    stack: Any
    height: Any
    width: Any
    terms: Any
    chunk_height: Any
    chunk_width: Any
    depth: Any


def matmul(a: Array, b: Array, bias: Array | None, out: Array) -> None:
    (stack, height, width), terms, size = out.shape, a.shape[2], out.itemsize
    workers = threads.threads_for(out.nbytes * terms // 16)
    grid = _grid(stack, height, width, terms, size, workers)
    steps = [stride // size for stride in a.strides + b.strides]
    launch(_matmul, (), workers, a, b, out[0, 0, :0] if bias is None else bias, out, *grid, *steps)


@functools.lru_cache(maxsize=256)
def _grid(stack: int, height: int, width: int, terms: int, itemsize: int, workers: int) -> _Grid:
    def part(total: int, parts: int, unit: int) -> int:
        return -(-total // (parts * unit)) * unit

    # Each chunk packs its own factors, so the fewer and squarer the better.
    across, down = -(-width * itemsize // _ROW_BYTES), -(-height // 1024)
    while stack * across * down < 8 * workers and stack * across * down % workers:
        if height // down > width // across or width <= across * 2 * WIDTH:
            down += 1
        else:
            across += 1
    chunk = part(height, down, _ROWS), part(width, across, 2 * WIDTH)
    return _Grid(stack, height, width, terms, *chunk, part(terms, -(-terms // _DEPTH), 8))


def _matmul(
    ticket: Pointer, a: Pointer, b: Pointer, bias: Pointer, out: Pointer, *sizes: Value
) -> None:
    grid, (a_next, a_down, a_along, b_next, b_down, b_along) = _Grid(*sizes[:7]), sizes[7:]
    dtype = out.dtype
    # The sums fill three quarters of the vector registers.
    vectors = (1536 if current.has_avx512 else 384) // (WIDTH * dtype.itemsize)
    panels = 2 if vectors >= 2 * _ROWS else 1
    rows = vectors // panels
    left = Pointer.on_stack(dtype, _DEPTH * WIDTH)
    right = Pointer.on_stack(dtype, _DEPTH * _ROW_BYTES // dtype.itemsize)

    def tile(row: Value, column: Value, first: Value, depth: Value, *places: Pointer) -> None:
        factors, others, target = places
        sums = [[Local(splat(dtype.type(0))) for _ in range(panels)] for _ in range(rows)]
        for i in range(rows):
            (target + i * grid.width).prefetch(panels * WIDTH)
        for k in span(0, depth * WIDTH, WIDTH):
            lanes = [(others + k + j * _DEPTH * WIDTH).load() for j in range(panels)]
            for i, own in enumerate(sums):
                factor = (factors + k)[i]
                for running, other in zip(own, lanes, strict=True):
                    running.set(multiply_add(factor, other, running.get()))
        for i, own in enumerate(sums):
            for j, running in enumerate(own):
                (totals + (i * panels + j) * WIDTH).store(running.get())
        # What the sums are added to: the earlier stretches, else the bias, else nothing.
        base = target.unless(first == 0, bias + column)
        step, has_base = where(first == 0, 0, grid.width), (first > 0) | bias.holds(1)
        for i in span(0, smaller(grid.height - row, rows)):
            for j in range(panels):
                count = grid.width - column - j * WIDTH
                old = (base + i * step + j * WIDTH).load(WIDTH, where(has_base, count, 0))
                new = old + (totals + (i * panels + j) * WIDTH).load()
                (target + i * grid.width + j * WIDTH).store(new, count)

    totals = Pointer.on_stack(dtype, vectors * WIDTH)
    across = (grid.width + grid.chunk_width - 1) // grid.chunk_width
    down = (grid.height + grid.chunk_height - 1) // grid.chunk_height
    for chunk in claims(ticket, grid.stack * down * across):
        matrix, top = chunk // (down * across), chunk // across % down * grid.chunk_height
        start = chunk % across * grid.chunk_width
        width = smaller(grid.chunk_width, grid.width - start)
        bottom = smaller(top + grid.chunk_height, grid.height)
        for first in span(0, grid.terms, grid.depth):
            depth = smaller(grid.depth, grid.terms - first)
            corner = b + matrix * b_next + first * b_down + start * b_along
            _pack_panels(right, corner, b_along, b_down, depth, width, panels)
            for row in span(top, bottom, _ROWS):
                corner = a + matrix * a_next + row * a_down + first * a_along
                _pack_panels(
                    left, corner, a_down, a_along, depth, smaller(grid.height - row, WIDTH), 1
                )
                for j in span(0, width, panels * WIDTH):
                    for i in span(0, smaller(bottom - row, _ROWS), rows):
                        target = out + (matrix * grid.height + row + i) * grid.width + start + j
                        tile(row + i, start + j, first, depth, left + i, right + j * _DEPTH, target)


def _pack_panels(
    buffer: Pointer,
    source: Pointer,
    stride: Value,
    step: Value,
    depth: Value,
    width: Value,
    multiple: int,
) -> None:
    """Copy `depth` terms, `step` apart, of `width` lanes, `stride` apart, into panels."""
    for corner in source, source + (depth - 1) * step + (width - 1) * stride:
        corner.check(1)
    padded = (width + (multiple * WIDTH - 1)) & -(multiple * WIDTH)
    _copy(source.dtype, buffer.address, source.address, stride, step, depth, width, padded)


@subroutine
def _copy(dtype: np.dtype[Any], to: Value, start: Value, *shape: Value) -> None:
    buffer, source = Pointer(to, dtype), Pointer(start, dtype)
    stride, step, depth, width, padded = shape
    with either(stride == 1) as (side_by_side, apart):
        with side_by_side:
            for k in span(0, depth):
                for j in span(0, padded, WIDTH):
                    (source + (k + 8) * step + j).prefetch()
                    lanes = (source + k * step + j).load(WIDTH, width - j)
                    (buffer + j * _DEPTH + k * WIDTH).store(lanes)
        with apart:
            for j in span(0, padded, WIDTH):
                panel, lanes = buffer + j * _DEPTH, smaller(width - j, WIDTH)
                with when(lanes < WIDTH):  # Stray bits could be subnormal, which is slow.
                    for k in span(0, depth):
                        (panel + k * WIDTH).store(splat(dtype.type(0)))
                first = (source + j * stride).address
                pack(dtype, panel.address, first, stride, step, depth, lanes, lanes)
