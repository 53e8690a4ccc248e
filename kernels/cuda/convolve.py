"""Products with a matrix of patches that is never formed."""

import numpy as np

from ..interface import Array, Patches
from . import grids, loader

_ROWS = 4


def convolve(patches: Patches, dense: Array, bias: Array | None, length: int, out: Array) -> None:
    pieces, height, width = out.shape
    across = grids.ceil_divide(width * out.itemsize, grids.PACK_BYTES)
    grid = (grids.ceil_divide(pieces * grids.ceil_divide(height, _ROWS) * across, grids.BLOCK),)
    name = f"convolve<{loader.c_type(out)}, {str(patches.depthwise).lower()}, {_ROWS}>"
    biases = dense if bias is None else bias, np.int32(bias is not None)
    sizes = map(np.int64, (length, len(dense), *out.shape))
    with out.device:
        loader.launch("convolve.cu", name, grid, *patches[:3], dense, *biases, out, *sizes)
