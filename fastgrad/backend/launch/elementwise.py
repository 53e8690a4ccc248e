"""Elementwise functions, run as one kernel instead of one NumPy call after another."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.arrays import SCALAR_TYPES
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.tracing import Tracer, recording
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.memory import compact, inverse_order, memory_order
from fastgrad.kernels.expression import Function, trace

# How many times `slicing.SMALL` entries it takes for a kernel to repay its compiling.
SLOW = 32
"""For a function that NumPy or SciPy takes one entry at a time, or in many calls."""
ARITHMETIC = 256
"""For a few instructions, whose gain is worth no copy of an input."""
QUICK = 512
"""For one that NumPy has vector loops for, so that the gain is mostly from threads."""

_POOLED = 64  # From here on, a single NumPy call writes to memory from the pool.

Least: TypeAlias = int | Callable[[Any], int] | None


def fused(function: Callable[..., Any], least: Least = None, small: int = 1) -> Callable[..., Any]:
    """Return a function of NumPy calls in a form that takes one pass over memory where it pays.

    That is for float32 and float64 arrays, with any numbers beside them, if one has more than
    `least` times `SMALL` entries; `least` may be a function of the last input. Anything else, a
    tensor included, goes to `function` as it is. Warnings are NumPy's either way.

    With no `least` it is eager: it takes host arrays of more than `small` times `SMALL` entries,
    and any on a device or in float16, which gets wider arithmetic. Its kernel then gives no
    warnings, and follows the last input's memory order.
    """
    is_eager = least is None

    @functools.wraps(function)
    def fused_function(*inputs: Any) -> Any:
        for x in inputs:  # Small calls pay for every step here.
            if type(x) is ndarray:
                if x.size <= small * slicing.SMALL and (least or x.itemsize > 2):
                    continue
            elif type(x) in SCALAR_TYPES:
                continue
            elif not (on_device(x) or isinstance(x, Tracer)):
                break
            if tape := recording():  # It fuses by itself, but has no float16.
                if is_eager and x.dtype == np.float16:
                    return tape.call(fused_function, *inputs)
                continue
            times = least(inputs[-1]) if callable(least) else least or 0
            if x.size > min(times, _POOLED) * slicing.SMALL or is_eager:
                dtype = _float_dtype(type(x), inputs)
                if dtype is None or (dtype.itemsize == 2 and not is_eager):
                    break
                pays = is_eager or x.size > times * slicing.SMALL
                if pays and (least != ARITHMETIC or _are_alike(inputs, dtype)):
                    return _launch(function, dtype, inputs, is_eager)
                return _into_pool(function, dtype, inputs)
        return function(*inputs)

    vars(fused_function)["on_small"] = fused_function if is_eager else function
    return fused_function


def on_small(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what a function comes to for inputs of up to `SMALL` entries, without the tests."""
    return getattr(function, "on_small", function)


def _are_alike(inputs: Sequence[Any], dtype: np.dtype[Any]) -> bool:
    """Return whether the kernel can read host arrays as they are. CuPy has a pool of its own."""
    arrays = [x for x in inputs if type(x) not in SCALAR_TYPES]
    return all(
        type(x) is ndarray
        and (x.shape, x.dtype) == (arrays[0].shape, dtype)
        and (x.flags.c_contiguous or not any(x.strides))
        for x in arrays
    )


def _into_pool(function: Callable[..., Any], dtype: np.dtype[Any], inputs: Sequence[Any]) -> Array:
    arrays = [x for x in inputs if type(x) is ndarray]
    if arrays and all(compact(x).flags.c_contiguous for x in arrays):
        traced = _traced(function, dtype, len(inputs))
        given, (node,) = dict(zip(traced.inputs, inputs, strict=True)), traced.outputs
        if isinstance(ufunc := vars(np).get(node.op), np.ufunc) and given.keys() == set(node.args):
            out = pool.empty(np, np.broadcast(*arrays).shape, dtype)
            return ufunc(*map(given.get, node.args), out=out)
    return function(*inputs)


def _float_dtype(kind: Any, inputs: Sequence[Any]) -> Any:
    """Return what numbers and float arrays of this `kind` promote to, or None for anything else."""
    dtypes = set()
    for x in inputs:
        if type(x) is kind and x.size and x.dtype.kind == "f":
            dtypes.add(x.dtype)
        elif type(x) not in SCALAR_TYPES:
            return None
        elif isinstance(x, np.generic):
            dtypes.add(x.dtype)
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)


def _launch(
    function: Callable[..., Any], dtype: np.dtype[Any], inputs: Sequence[Any], is_eager: bool
) -> Array:
    arrays = [x for x in inputs if type(x) not in SCALAR_TYPES]
    xp, shape, order = library_of(arrays[0]), arrays[0].shape, None
    for x in arrays:
        if x.shape != shape or not x.flags.c_contiguous:
            shape, order = _layout(arrays, is_eager)
            break
    wide = np.dtype(np.float32) if dtype.itemsize == 2 else dtype
    out, args = pool.empty(xp, (math.prod(shape),), wide), []
    for x in inputs:
        if type(x) in SCALAR_TYPES:
            args.append(wide.type(dtype.type(x)))
        elif xp is np and not any(x.strides):  # Such as the gradient of a sum.
            args.append(wide.type(x.item(0)))
        else:
            x = x if x.shape == shape else np.broadcast_to(x, shape)
            args.append(xp.ascontiguousarray(x.transpose(order) if order else x, wide).ravel())
    kernels = slicing.kernels_by_size(out)
    has_faulted = kernels.elementwise(_traced(function, wide, len(args)), args, out)
    if xp is np and not is_eager:
        _give_warnings(function, args, out, has_faulted)
    if not order:
        return narrowed(out, dtype).reshape(shape)
    stored = narrowed(out, dtype).reshape([shape[axis] for axis in order])
    return stored.transpose(inverse_order(order))


def _layout(arrays: list[Array], follows_last: bool) -> tuple[Shape, list[int] | None]:
    """Return the result's shape, and its memory order unless that is C's, which NumPy prefers."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    whole = [x for x in arrays if compact(x).shape == shape]
    if not whole or any(x.flags.c_contiguous for x in (whole[-1:] if follows_last else whole)):
        return shape, None
    return shape, memory_order(whole[-1].strides, range(len(shape)))


def _give_warnings(
    function: Callable[..., Any], args: list[Any], out: Array, has_faulted: bool
) -> None:
    """Have NumPy go over the entries that may deserve a warning, since kernels give none."""
    errors = np.geterr()
    if errors["under"] != "ignore":
        function(*args)
    elif has_faulted and set(errors.values()) != {"ignore"}:
        suspects = np.flatnonzero(~np.isfinite(out))
        function(*(x[suspects] if x.ndim else x for x in args))


@functools.cache
def _traced(function: Callable[..., Any], dtype: np.dtype[Any], count: int) -> Function:
    return trace(function, *[dtype] * count)
