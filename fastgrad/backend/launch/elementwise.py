"""Elementwise functions, run as one kernel instead of one NumPy call after another."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.memory import inverse_order, memory_order
from fastgrad.kernels.expression import Function, trace

# How many times `slicing.SMALL` entries it takes for a kernel to repay its compiling.
SLOW = 16
"""For a function that NumPy or SciPy takes one entry at a time, or in many calls."""
QUICK = 256
"""For one that NumPy has vector loops for, so that the gain is mostly from threads."""

_NUMBERS = frozenset({int, float, *(np.dtype(code).type for code in "bBhHiIlLqQefd")})


def fused(function: Callable[..., Any], least: int | None = None) -> Callable[..., Any]:
    """Return a function of NumPy calls in a form that takes one pass over memory where it pays.

    That is for float32 and float64 arrays, with any numbers beside them, if one has more than
    `least` times `SMALL` entries. With no `least` it is for all but small host arrays, and for
    float16 too, which gets wider arithmetic. Anything else goes to `function` as it is.
    """
    times, is_eager = least or 1, least is None

    @functools.wraps(function)
    def fused_function(*inputs: Any) -> Any:
        for x in inputs:
            if type(x) is np.ndarray:
                if x.size > times * slicing.SMALL or (is_eager and x.itemsize == 2):
                    break
            elif type(x) in _NUMBERS:
                continue
            elif not on_device(x):
                return function(*inputs)
            elif is_eager or x.size > times * slicing.SMALL:
                break
        else:
            return function(*inputs)
        for y in inputs:
            if not (y.size and y.dtype.kind == "f" if type(y) is type(x) else type(y) in _NUMBERS):
                return function(*inputs)
        dtype = np.result_type(*[getattr(y, "dtype", y) for y in inputs])
        if dtype.itemsize == 2 and not is_eager:
            return function(*inputs)
        operands = [dtype.type(y) if type(y) in _NUMBERS else y for y in inputs]
        return _launch(function, dtype, operands, is_eager)

    return fused_function


def _launch(
    function: Callable[..., Any], dtype: np.dtype[Any], inputs: list[Any], follows_last: bool
) -> Array:
    arrays = [x for x in inputs if not isinstance(x, np.generic)]
    xp, shape = library_of(arrays[0]), arrays[0].shape
    if any(x.shape != shape for x in arrays):
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
    # The result lies as the inputs do. Where they disagree, NumPy prefers C order.
    whole = [x for x in arrays if x.shape == shape and 0 not in x.strides]
    order = None
    if whole and not any(x.flags.c_contiguous for x in (whole[-1:] if follows_last else whole)):
        order = memory_order(whole[-1].strides, range(len(shape)))
    out = pool.aligned(xp, (math.prod(shape),), np.promote_types(dtype, np.float32))

    def flat(x: Any) -> Any:
        if isinstance(x, np.generic) or (xp is np and not any(x.strides)):
            return out.dtype.type(x.item(0))
        x = x if x.shape == shape else np.broadcast_to(x, shape)
        return xp.ascontiguousarray(x if order is None else x.transpose(order), out.dtype).ravel()

    args, kernels = list(map(flat, inputs)), slicing.kernels_by_size(out)
    has_faulted = kernels.elementwise(_traced(function, out.dtype, len(args)), args, out)
    # Kernels give no warnings, so NumPy goes over the entries that may deserve one.
    if xp is np and np.geterr()["under"] != "ignore":
        function(*args)
    elif has_faulted and set(np.geterr().values()) != {"ignore"}:
        suspects = np.flatnonzero(~np.isfinite(out))
        function(*(x[suspects] if x.ndim else x for x in args))
    if order is None:
        return narrowed(out, dtype).reshape(shape)
    stored = narrowed(out, dtype).reshape([shape[axis] for axis in order])
    return stored.transpose(inverse_order(order))


@functools.cache
def _traced(function: Callable[..., Any], dtype: np.dtype[Any], count: int) -> Function:
    return trace(function, *[dtype] * count)
