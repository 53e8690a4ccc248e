"""Copies between strided memory and a buffer of whole lanes, so that loops need only one form.

`pack` fills the buffer and `unpack` writes it back. Their `shape` is (stride, step, reads, lanes,
last): `reads` rows, `step` apart, each of `lanes` entries that are `stride` apart, except that the
final row has `last` entries. Distances count elements, and only the size of the dtype matters.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .control import Local, span, subroutine, when
from .memory import Pointer
from .values import WIDTH, Value, shuffle, splat, transposed, where

SQUARE = WIDTH // 2
"""Where rows are neighbours in memory, this many are transposed at once."""


@subroutine
def pack(dtype: np.dtype[Any], to: Value, start: Value, *shape: Value) -> None:
    buffer, source = Pointer(to, dtype), Pointer(start, dtype)
    stride, step, reads, lanes, _ = shape
    done = Local(0)
    with when((step == 1) & (lanes == WIDTH)):
        for i in span(0, reads - (SQUARE - 1), SQUARE):
            runs = [(source + i + stride * lane).load(SQUARE) for lane in range(WIDTH)]
            pairs = [shuffle(runs[k], runs[k + SQUARE], range(WIDTH)) for k in range(SQUARE)]
            for k, row in enumerate(transposed(pairs)):
                (buffer + (i + k) * WIDTH).store(row)
            done.set(i + SQUARE)
    with when(stride == 0):
        for i in span(0, reads):
            (buffer + i * WIDTH).store(splat(source[i * step]))
        done.set(reads)
    for packed, strided in _one_by_one(done.get(), *shape):
        buffer[packed] = source[strided]


@subroutine
def unpack(dtype: np.dtype[Any], to: Value, start: Value, *shape: Value) -> None:
    buffer, target = Pointer(to, dtype), Pointer(start, dtype)
    stride, step, reads, lanes, _ = shape
    done = Local(0)
    with when((step == 1) & (lanes == WIDTH)):
        for i in span(0, reads - (SQUARE - 1), SQUARE):
            pairs = transposed([(buffer + (i + k) * WIDTH).load() for k in range(SQUARE)])
            for lane in range(WIDTH):
                pair, first = pairs[lane % SQUARE], lane // SQUARE * SQUARE
                run = shuffle(pair, pair, range(first, first + SQUARE))
                (target + i + stride * lane).store(run)
            done.set(i + SQUARE)
    for packed, strided in _one_by_one(done.get(), *shape):
        target[strided] = buffer[packed]


def _one_by_one(first: Value, *shape: Value) -> Iterator[tuple[Value, Value]]:
    stride, step, reads, lanes, last = shape
    for i in span(first, reads):
        for lane in span(0, where(i == reads - 1, last, lanes)):
            yield i * WIDTH + lane, i * step + lane * stride
