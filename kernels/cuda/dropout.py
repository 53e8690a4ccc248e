"""Dropout, from a counter-based stream."""

import numpy as np

from ..interface import Array, device_of
from . import grids, loader


def dropout(x: Array, key: int, threshold: int, scale: float, out: Array) -> None:
    settings = np.uint64(key), np.uint64(threshold), out.dtype.type(scale)
    packs = grids.packs_in(out.nbytes)
    with device_of(out):
        name = f"dropout<{loader.c_type(out)}>"
        loader.launch_flat("dropout.cu", name, packs, x, *settings, out, np.int64(out.size))
