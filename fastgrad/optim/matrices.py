"""Arrays of any rank as strided matrices: the axes before a *split* make the rows."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.layout.memory import window
from fastgrad.kernels.interface import BFLOAT16


def as_matrix(array: Array, split: int) -> Array | None:
    """Return `array` viewed as a matrix that kernels can use, or None if that needs a copy."""
    shape = math.prod(array.shape[:split]), math.prod(array.shape[split:])
    numbers = array.view(np.uint16) if array.dtype == BFLOAT16 else array  # Raw bytes always align.
    if not (on_device(array) or numbers.flags.aligned):
        return None
    if array.flags.c_contiguous:
        return array.reshape(shape)
    strides = _merged_strides(array, split)
    return window(array, 0, shape, tuple(strides)) if strides else None


def best_split(written: Sequence[Array], read: Array) -> int:
    """Return the split that needs the fewest copies, and of those has the longest rows."""
    arrays = [array for array in (*written, read) if not array.flags.c_contiguous]

    def copies(split: int) -> int:  # What is written is copied in and out.
        return sum(1 if a is read else 2 for a in arrays if _merged_strides(a, split) is None)

    return min(range(read.ndim), key=copies) if arrays else 0


def _merged_strides(array: Array, split: int) -> list[int] | None:
    axes, strides = list(zip(array.shape, array.strides, strict=True)), []
    for part in (axes[:split], axes[split:]):
        long = [(n, stride) for n, stride in part if n > 1]
        if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(long)):
            return None
        strides.append(long[-1][1] if long else array.itemsize)
    return strides
