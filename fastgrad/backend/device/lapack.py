"""LAPACK and cuSOLVER, through the array library.

SciPy's BLAS has threads of its own, which fight NumPy's, so it gets only calls that start none.
"""

import functools
from typing import Any

import numpy as np

from fastgrad.backend import Array, imported
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.tracing import recording

BLOCK = 128
"""The order up to which a matrix is not worth cutting into blocks."""

_LEAST_TRIANGLE = 12  # A smaller one saves too little to be worth importing SciPy's solvers.


def lapack(name: str, a: Array, *args: Any, **options: Any) -> Any:
    """Call `numpy.linalg.<name>`. On a GPU it waits for the result, to raise as NumPy does."""
    function = getattr(np.linalg, name)
    if not on_device(a):
        return function(a, *args, **options)
    if tape := recording():
        return tape.call(lapack, name, a, *args, **options)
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
    if (tape := recording()) and a.shape[-1] >= _LEAST_TRIANGLE:
        return tape.call(solve, a, b)
    if on_device(a):  # CuPy does not broadcast stacks.
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return lapack("solve", *(np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b)))
    if a.shape[-1] <= BLOCK:
        if a.ndim == b.ndim == 2 and b.shape[1] == 1 and (is_lower := _side(a)) is not None:
            solution = imported("scipy.linalg.blas").dtrsv(a, b[:, 0], lower=is_lower)
            return solution.astype(np.promote_types(a.dtype, b.dtype), copy=False)[:, None]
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


def _side(a: Array) -> bool | None:
    """Return whether an invertible triangular matrix is lower, or None for any other matrix."""
    if len(a) < _LEAST_TRIANGLE or np.count_nonzero(a.diagonal()) < len(a):
        return None
    for is_lower, side in (True, a), (False, a.T):
        if not (side.item(0, -1) or np.count_nonzero(side[_above(len(a))])):
            return is_lower
    return None


@functools.lru_cache(maxsize=16)
def _above(n: int) -> Array:
    return ~np.tri(n, dtype=bool)


def invert_upper(a: Any) -> Any:
    """Return the inverse of each upper triangular matrix, whose diagonal has no zero."""
    if type(a) is not np.ndarray or a.ndim > 2 or not _LEAST_TRIANGLE <= len(a) <= BLOCK:
        return lapack("inv", a)
    return imported("scipy.linalg.lapack").dtrtri(a)[0].astype(a.dtype, copy=False)
