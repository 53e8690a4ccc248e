"""Running sums. A thread takes one piece, and the running sums of the pieces' totals join them."""

import cupy
import numpy as np

from ..interface import Array, device_of
from . import grids, loader

_PIECE = 32  # Entries.


def cumsum(x: Array, reverse: bool, out: Array) -> bool:
    outer, length, inner = x.shape
    pieces = grids.ceil_divide(length, _PIECE)
    count, joined = outer * pieces * inner, None
    name = f"cumsum<{loader.c_type(x)}, {_PIECE}, {str(reverse).lower()}>"
    sizes = [np.int64(n) for n in (count, length, inner)]
    with device_of(out):
        grid = (grids.ceil_divide(count, grids.BLOCK),)
        if pieces > 1:
            totals, joined = (cupy.empty((outer, pieces, inner), np.float64) for _ in range(2))
            loader.launch("scan.cu", name, grid, x, None, totals, *sizes)
            cumsum(totals, reverse, joined)
        loader.launch("scan.cu", name, grid, x, out, joined, *sizes)
    return False
