"""Products with a matrix of patches that is never formed."""

import numpy as np

from ..interface import Array, Patches, device_of
from . import grids, loader

_ROWS = 4
_TERMS_PER_PACK = 8  # Neighbouring outputs share their cache lines, so few lanes need to.


def convolve(patches: Patches, dense: Array, bias: Array | None, length: int, out: Array) -> None:
    pieces, height, width = out.shape
    across = grids.packs_in(width * out.itemsize)
    grid = (grids.ceil_divide(pieces * grids.ceil_divide(height, _ROWS) * across, grids.BLOCK),)
    name = f"convolve<{loader.c_type(out)}, {str(patches.depthwise).lower()}, {_ROWS}>"
    biases = dense if bias is None else bias, np.int32(bias is not None)
    sizes = map(np.int64, (length, len(dense), *out.shape))
    with device_of(out):
        loader.launch("convolve.cu", name, grid, *patches[:3], dense, *biases, out, *sizes)


def convolve_vectors(a: Array, v: Array, first: int, out: Array) -> None:
    with device_of(out):
        lanes = grids.dot_lanes(len(out), len(v) // _TERMS_PER_PACK + 1, loader.multiprocessors())
        sizes = map(np.int64, (len(a), len(v), first, len(out)))
        name = f"convolve_vectors<{loader.c_type(out)}>"
        grid = (grids.ceil_divide(len(out) * lanes, grids.BLOCK),)
        loader.launch("convolve.cu", name, grid, a, v, out, *sizes, np.int32(lanes))
