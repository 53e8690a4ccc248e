"""Dropout, from a counter-based stream."""

import numpy as np

from ..interface import Array, device_of
from . import grids, loader


def dropout(x: Array, key: int, threshold: int, scale: float, out: Array) -> None:
    settings = np.uint64(key), np.uint64(threshold), out.dtype.type(scale)
    packs = grids.ceil_divide(out.nbytes, grids.PACK_BYTES)
    with device_of(out):
        grid = (grids.flat_blocks(packs, loader.multiprocessors()),)
        name = f"dropout<{loader.c_type(out)}>"
        loader.launch("dropout.cu", name, grid, x, *settings, out, np.int64(out.size))
