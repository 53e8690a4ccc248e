"""A function of each entry, with several results, of which some are summed."""

import ctypes
from collections.abc import Sequence

import numpy as np

from ..expression import Function
from ..interface import Array, address
from .render import render


@np.errstate(all="ignore")
def fused_loop(function: Function, inputs: Sequence[Array], outs: Sequence[Array]) -> None:
    # Copies, since a result may be an input that another out overwrites.
    results = [np.array(np.broadcast_to(x, outs[0].shape)) for x in render(function, inputs)]
    for result, out in zip(results, outs, strict=True):
        axes = [axis for axis in range(out.ndim) if out.shape[axis] > 1 and not out.strides[axis]]
        if axes:
            # NumPy's sum is pairwise only along memory.
            terms = np.moveaxis(result, axes, range(-len(axes), 0))
            terms = terms.astype(np.float64 if out.dtype.kind == "f" else np.int64, order="C")
            result = np.expand_dims(terms.sum(tuple(range(-len(axes), 0))), axes)
        _writable(out, result.shape)[...] = result


def _writable(out: Array, shape: tuple[int, ...]) -> Array:
    low, high = np.lib.array_utils.byte_bounds(out)
    memory = (ctypes.c_char * (high - low)).from_address(low)
    return np.ndarray(shape, out.dtype, memoryview(memory), address(out) - low, out.strides)
