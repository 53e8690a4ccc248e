"""Gaussian noise from Philox4x32-10."""

import numpy as np

from ..interface import Array, Stream
from . import grids, loader


def add_noise(values: Array, stream: Stream, deviation: float, scale: float) -> None:
    factors = map(values.dtype.type, (deviation, scale))
    scalars = np.int64(len(values)), *factors, *map(np.uint64, stream)
    packs = grids.ceil_divide(values.nbytes, grids.PACK_BYTES)
    with values.device:
        grid = (grids.flat_blocks(packs, loader.multiprocessors()),)
        loader.launch("noise.cu", f"add_noise<{loader.c_type(values)}>", grid, values, *scalars)
