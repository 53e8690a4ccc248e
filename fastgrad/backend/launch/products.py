"""Dense matrix products. Those that BLAS would share among its threads run on ours instead."""

import itertools
import math
import platform

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool, portable
from fastgrad.backend.device.choice import kernels_for
from fastgrad.backend.launch.select import copy_to, is_worth_sharing
from fastgrad.backend.layout.memory import compact

# OpenBLAS keeps a product of fewer multiplications on one thread. The kernel's tiles are cut for
# the registers of x86, and elsewhere BLAS may have a matrix unit that they cannot match.
LARGE = 400_000 if platform.machine().lower() in ("x86_64", "amd64") else math.inf
_LEAST_LINE = 8
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def matmul(a: Array, b: Array, bias: Array | None = None, out: Array | None = None) -> Array:
    """Return `a @ b`, plus a `bias` for each column. `out` is C-contiguous, and apart from them."""
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        product = portable.matmul(a, b) if out is None else np.matmul(a, b, out=out)
    elif a.size * b.size < LARGE * a.shape[-1] or a.dtype not in _FLOATS or b.dtype not in _FLOATS:
        product = np.matmul(a, b, out=out)
    elif _suits_tiles(a, b):
        if bias is not None and bias.dtype == np.promote_types(a.dtype, b.dtype):
            return _by_tiles(a, b, np.ascontiguousarray(bias), out)
        product = _by_tiles(a, b, None, out)
    elif out is None and _suits_lines(a, b):
        product = _by_lines(a, b)
    elif out is None and _suits_lines(b.T, a.T):
        product = _by_lines(b.T, a.T).T
    else:
        product = np.matmul(a, b, out=out)
    if bias is None:
        return product
    return np.add(product, bias, out=product) if bias.dtype == product.dtype else product + bias


def _suits_tiles(a: Array, b: Array) -> bool:
    """A stack of smaller products is worth sharing among threads too."""
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2] or 1 in (a.shape[-2], b.shape[-1]):
        return False
    if max(a.ndim, b.ndim) > 3:  # Merging a stack's axes would copy what is broadcast along some.
        stacks = {x.shape[:-2] for x in (a, b) if x.ndim > 2}
        if len(stacks) > 1 or any(compact(x).shape[:-2] != x.shape[:-2] for x in (a, b)):
            return False
    each = a.shape[-2] * a.shape[-1] * b.shape[-1]
    return each >= LARGE / 16 and max(a.size * b.shape[-1], b.size * a.shape[-2]) >= LARGE


def _by_tiles(a: Array, b: Array, bias: Array | None, out: Array | None) -> Array:
    dtype = np.promote_types(a.dtype, b.dtype)
    stack = () if a.ndim == b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = pool.empty(np, (*stack, a.shape[-2], b.shape[-1]), dtype) if out is None else out
    a, b = (
        _stacked(a.astype(dtype, copy=False), stack),
        _stacked(b.astype(dtype, copy=False), stack),
    )
    kernels_for(out).matmul(a, b, bias, out.reshape(-1, *out.shape[-2:]))
    return out


def _suits_lines(a: Array, b: Array) -> bool:
    """Whether `a` is a large matrix whose lines fill some lanes, and `b` is one column."""
    if a.ndim != 2 or a.size < LARGE or b.shape not in (a.shape[1:], (a.shape[1], 1)):
        return False
    lines = [n for n, stride in zip(a.shape, a.strides, strict=True) if stride == a.itemsize]
    return bool(lines) and lines[-1] >= _LEAST_LINE


def _by_lines(a: Array, b: Array) -> Array:
    dtype = np.promote_types(a.dtype, b.dtype)
    if a.dtype != dtype:
        return matmul(a.astype(dtype), b)
    out = pool.empty(np, (len(a), *b.shape[1:]), dtype)
    kernels_for(out).matvec(a, np.ascontiguousarray(b.reshape(-1), dtype), out.reshape(-1))
    return out


def _stacked(x: Array, stack: tuple[int, ...]) -> Array:
    """Return `x` broadcast to `stack`, with that as one axis."""
    if len(stack) > 1 and is_worth_sharing(x) and not _merges(x):  # As the heads of attention are.
        if x.strides[-2] < x.strides[-1]:  # The kernel transposes for nothing.
            return _stacked(x.mT, stack).mT
        x = copy_to(pool.empty(np, x.shape, x.dtype), x)
    if len(stack) > 1 or x.shape[:-2] != stack:
        return np.broadcast_to(x, stack + x.shape[-2:]).reshape(-1, *x.shape[-2:])
    return x if stack else x[None]


def _merges(x: Array) -> bool:
    """Return whether the axes of a stack can be viewed as one."""
    axes = [(n, stride) for n, stride in zip(x.shape[:-2], x.strides, strict=False) if n > 1]
    return all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(axes))
