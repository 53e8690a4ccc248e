"""Per-sample outer products."""

import numpy as np

from ..interface import Array, device_of
from . import grids, loader


def outer(left: Array, right: Array, out: Array) -> None:
    sizes = map(np.int64, (out.size, *out.shape[1:]))
    packs = grids.ceil_divide(out.nbytes, grids.PACK_BYTES)
    with device_of(out):
        grid = (grids.flat_blocks(packs, loader.multiprocessors()),)
        loader.launch("outer.cu", f"outer<{loader.c_type(out)}>", grid, left, right, out, *sizes)
