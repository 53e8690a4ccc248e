"""Dense matrix products. Those that BLAS would share among its threads run on ours instead."""

import math
import platform

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool, portable
from fastgrad.backend.device.choice import kernels_for

# OpenBLAS keeps a product of fewer multiplications on one thread. The kernel's tiles are cut for
# the registers of x86, and elsewhere BLAS may have a matrix unit that they cannot match.
LARGE = 1 << 19 if platform.machine().lower() in ("x86_64", "amd64") else math.inf
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def matmul(a: Array, b: Array, bias: Array | None = None, out: Array | None = None) -> Array:
    """Return `a @ b`, plus a `bias` for each column. `out` is C-contiguous, and apart from them."""
    if type(a) is not np.ndarray or a.size * b.shape[-1] < LARGE or not _suits_kernel(a, b):
        is_numpys = out is not None or type(a) is np.ndarray
        product = np.matmul(a, b, out=out) if is_numpys else portable.matmul(a, b)
        if bias is None:
            return product
        return np.add(product, bias, out=product) if bias.dtype == product.dtype else product + bias
    dtype = np.promote_types(a.dtype, b.dtype)
    if bias is not None and bias.dtype != dtype:
        return matmul(a, b) + bias
    stack = () if a.ndim == b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = pool.aligned(np, (*stack, a.shape[-2], b.shape[-1]), dtype) if out is None else out
    if out.size:
        a, b = (_stacked(x.astype(dtype, copy=False), stack) for x in (a, b))
        bias = None if bias is None else np.ascontiguousarray(bias)
        kernels_for(out).matmul(a, b, bias, out.reshape(-1, *out.shape[-2:]))
    return out


def _suits_kernel(a: Array, b: Array) -> bool:
    if type(b) is not np.ndarray or a.ndim < 2 or b.ndim < 2:
        return False
    # A stack of smaller products is worth sharing among threads too.
    (height, terms), width = a.shape[-2:], b.shape[-1]
    if height * terms * width < LARGE / 16 or min(height, width) == 1 or terms != b.shape[-2]:
        return False
    return a.dtype in _FLOATS and b.dtype in _FLOATS


def _stacked(x: Array, stack: tuple[int, ...]) -> Array:
    """Return `x` broadcast to `stack`, with that as one axis."""
    if len(stack) > 1 or x.shape[:-2] != stack:
        return np.broadcast_to(x, stack + x.shape[-2:]).reshape(-1, *x.shape[-2:])
    return x if stack else x[None]
