"""LAPACK and cuSOLVER, through the array library.

SciPy's triangular solver is left alone: its BLAS has threads of its own, which fight NumPy's.
"""

from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import on_device

BLOCK = 128
"""The order up to which a matrix is not worth cutting into blocks."""


def lapack(name: str, a: Array, *args: Any, **options: Any) -> Any:
    """Call `numpy.linalg.<name>`. On a GPU it waits for the result, to raise as NumPy does."""
    function = getattr(np.linalg, name)
    if not on_device(a):
        return function(a, *args, **options)
    import cupyx

    # NumPy computes float32 in float64 too.
    dtype = np.result_type(a, *filter(on_device, args))
    wide = (x.astype(np.float64, copy=False) if on_device(x) else x for x in (a, *args))
    with cupyx.errstate(linalg="raise"):
        result = function(*wide, **options)
    if dtype != np.float32:
        return result
    return result.astype(dtype) if on_device(result) else tuple(x.astype(dtype) for x in result)


def solve(a: Array, b: Array) -> Array:
    """Solve for the columns of `b`. On the CPU, a triangular `a` takes substitution alone."""
    if on_device(a):  # CuPy does not broadcast stacks.
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return lapack("solve", *(np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b)))
    if a.shape[-1] <= BLOCK:
        return np.linalg.solve(a, b)
    half = a.shape[-1] // 2
    top, bottom = slice(half), slice(half, None)
    for first, second, corner in ((top, bottom, a[..., 0, -1]), (bottom, top, a[..., -1, 0])):
        if not corner.any() and not a[..., first, second].any():
            with np.errstate(all="ignore"):
                known = solve(a[..., first, first], b[..., first, :])
                rest = b[..., second, :] - a[..., second, first] @ known
            parts = known, solve(a[..., second, second], rest)
            return np.concatenate(parts if first is top else parts[::-1], -2)
    return np.linalg.solve(a, b)
