"""Products with a matrix of patches."""

import numpy as np

from ..interface import Array, Patches


@np.errstate(all="ignore")
def convolve(patches: Patches, dense: Array, bias: Array | None, length: int, out: Array) -> None:
    for start, result in zip(range(0, len(dense), length), out, strict=True):
        piece = slice(start, start + length)
        places = np.add.outer(patches.rows, patches.terms[piece])
        if patches.depthwise:
            entries = patches.values[places[..., None] + np.arange(dense.shape[1])]
            result[...] = (entries * dense[piece]).sum(1)
        else:
            result[...] = patches.values[places] @ dense[piece]
        if bias is not None:
            result += bias


def convolve_vectors(a: Array, v: Array, first: int, out: Array) -> None:
    out[:] = np.convolve(a, v)[first : first + len(out)]
