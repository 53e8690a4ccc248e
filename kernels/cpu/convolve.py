"""Products with a matrix of patches that is never formed."""

import math

import numpy as np
from llvmlite import ir

from .. import threads
from ..interface import Array, Patches
from .chunks import claims
from .control import Local, span
from .jit import launch
from .memory import Pointer
from .values import WIDTH, WORD, Value, current, multiply_add, smaller, splat

_ROWS_PER_CHUNK = 96


def convolve(patches: Patches, dense: Array, bias: Array | None, length: int, out: Array) -> None:
    width, runs = out.shape[2], (math.gcd(patches.runs[0], 8), math.gcd(patches.runs[1], length, 4))
    form = patches.depthwise, width % WIDTH == 0, width % (2 * WIDTH) == 0, runs
    workers = threads.threads_for(len(patches.rows) * dense.nbytes // 8)
    launch(_convolve, form, workers, *patches[:3], dense, bias, out, length, len(dense), *out.shape)


def _in_register(place: Pointer) -> Pointer:
    """Keep LLVM from folding the sum behind an address into each use, which doubles their cost."""
    signature = ir.FunctionType(WORD, [WORD])
    address = current.builder.asm(signature, "", "=r,0", [place.address.llvm], False)
    return Pointer(Value(address, np.int64), place.dtype, place.bounds)


def _convolve(
    depthwise: bool,
    whole: bool,
    paired: bool,
    runs: tuple[int, int],
    ticket: Pointer,
    values: Pointer,
    rows: Pointer,
    terms: Pointer,
    dense: Pointer,
    bias: Pointer | None,
    out: Pointer,
    *sizes: Value,
) -> None:
    """A tile's sums fit in registers, and hide each other's latency. A run needs one address."""
    length, total, pieces, height, width = sizes
    roomy = out.dtype == np.float32 and current.has_avx512  # 32 registers, which hold 16 lanes.
    tall, vectors = 8 if roomy else 6, 2 if roomy and paired else 1
    down, across = math.gcd(runs[0], tall), runs[1] if roomy else 1
    lanes, zeros = range(0, vectors * WIDTH, WIDTH), splat(out.dtype.type(0))

    def tile(piece: Value, first: Value, column: Value) -> None:
        count = None if whole else width - column
        tops = [smaller(first + i, height - down) for i in range(0, tall, down)]  # Some may repeat.
        starts = [_in_register(values + rows[top] + (column if depthwise else 0)) for top in tops]
        initial = [zeros if bias is None else (bias + column + j).load(WIDTH, count) for j in lanes]
        sums = [list(map(Local, initial)) for _ in range(tall)]
        for k in span(piece * length, smaller((piece + 1) * length, total), across):
            factors = [
                [(dense + (k + step) * width + column + j).load(WIDTH, count) for j in lanes]
                for step in range(across)
            ]
            for i, own in enumerate(sums):
                if i % down == 0:
                    corner = starts[i // down] + terms[k]
                    corner = _in_register(corner) if down * across > 1 else corner
                for step in range(across):
                    place = corner + (i % down + step)
                    for j, factor, running in zip(lanes, factors[step], own, strict=True):
                        x = (place + j).load(WIDTH, count) if depthwise else place[0]
                        running.set(multiply_add(x, factor, running.get()))
        for i, own in enumerate(sums):
            row = out + (piece * height + tops[i // down] + i % down) * width + column
            for j, running in zip(lanes, own, strict=True):
                (row + j).store(running.get(), count)

    blocks = (height + (_ROWS_PER_CHUNK - 1)) // _ROWS_PER_CHUNK
    for chunk in claims(ticket, pieces * blocks):
        top = chunk % blocks * _ROWS_PER_CHUNK
        for column in span(0, width, vectors * WIDTH):
            for first in span(top, smaller(top + _ROWS_PER_CHUNK, height), tall):
                tile(chunk // blocks, first, column)
