"""Products with a matrix of patches that is never formed."""

import numpy as np

from .. import threads
from ..interface import Array, Patches
from .control import Local, span
from .jit import launch
from .memory import Pointer, claims
from .values import WIDTH, Value, current, multiply_add, smaller, splat

_ROWS = 6  # Computed together. Their sums fit in registers, and hide each other's latency.
_ROWS_PER_CHUNK = 16 * _ROWS


def convolve(patches: Patches, dense: Array, bias: Array | None, length: int, out: Array) -> None:
    width = out.shape[2]
    form = patches.depthwise, width % WIDTH == 0, width % (2 * WIDTH) == 0
    workers = threads.threads_for(len(patches.rows) * dense.nbytes // 8)
    launch(_convolve, form, workers, *patches[:3], dense, bias, out, length, len(dense), *out.shape)


def _convolve(
    depthwise: bool,
    whole: bool,
    paired: bool,
    ticket: Pointer,
    values: Pointer,
    rows: Pointer,
    terms: Pointer,
    dense: Pointer,
    bias: Pointer | None,
    out: Pointer,
    *sizes: Value,
) -> None:
    length, total, pieces, height, width = sizes
    # Two vectors of sums for each row need the 32 registers of AVX-512.
    vectors = 2 if paired and out.dtype == np.float32 and current.has_avx512 else 1
    lanes, zeros = range(0, vectors * WIDTH, WIDTH), splat(out.dtype.type(0))

    def tile(piece: Value, first: Value, column: Value) -> None:
        count = None if whole else width - column
        numbers = [smaller(first + i, height - 1) for i in range(_ROWS)]  # The last may repeat.
        starts = [values + rows[number] for number in numbers]
        initial = [zeros if bias is None else (bias + column + j).load(WIDTH, count) for j in lanes]
        sums = [list(map(Local, initial)) for _ in numbers]
        for k in span(piece * length, smaller((piece + 1) * length, total)):
            factors = [(dense + k * width + column + j).load(WIDTH, count) for j in lanes]
            for start, own in zip(starts, sums, strict=True):
                place = start + terms[k]
                for j, factor, running in zip(lanes, factors, own, strict=True):
                    x = (place + column + j).load(WIDTH, count) if depthwise else place[0]
                    running.set(multiply_add(x, factor, running.get()))
        for number, own in zip(numbers, sums, strict=True):
            for j, running in zip(lanes, own, strict=True):
                (out + (piece * height + number) * width + column + j).store(running.get(), count)

    blocks = (height + (_ROWS_PER_CHUNK - 1)) // _ROWS_PER_CHUNK
    for chunk in claims(ticket, pieces * blocks):
        top = chunk % blocks * _ROWS_PER_CHUNK
        for column in span(0, width, vectors * WIDTH):
            for first in span(top, smaller(top + _ROWS_PER_CHUNK, height), _ROWS):
                tile(chunk // blocks, first, column)
