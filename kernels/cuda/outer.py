"""Per-sample outer products."""

import numpy as np

from ..interface import Array, device_of
from . import grids, loader


def outer(left: Array, right: Array, out: Array) -> None:
    sizes = map(np.int64, (out.size, *out.shape[1:]))
    packs = grids.packs_in(out.nbytes)
    with device_of(out):
        loader.launch_flat(
            "outer.cu", f"outer<{loader.c_type(out)}>", packs, left, right, out, *sizes
        )
