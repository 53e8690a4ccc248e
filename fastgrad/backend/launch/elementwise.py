"""Elementwise functions, run as one kernel instead of one NumPy call after another."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend.device.choice import on_device
from fastgrad.backend.launch.layers import flattened
from fastgrad.backend.launch.reduce import narrowed
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.memory import inverse_order, memory_order
from fastgrad.kernels.expression import trace


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of NumPy calls in a form that takes one pass over memory where it can.

    That is for float arrays of one shape, which are large, or on a device, or float16 and so need
    wider arithmetic. Anything else, a tensor included, goes to `function` as it is.
    """
    traced = functools.cache(lambda dtype, count: trace(function, *[dtype] * count))

    @functools.wraps(function)
    def fused_function(*inputs: Any) -> Any:
        x = inputs[-1]
        if type(x) is np.ndarray:
            if x.size <= (slicing.SMALL if x.itemsize > 2 else 0):
                return function(*inputs)
        elif not (on_device(x) and x.size):
            return function(*inputs)
        for y in inputs:
            if type(y) is not type(x) or y.shape != x.shape or y.dtype.kind != "f":
                return function(*inputs)
        order = None if x.flags.c_contiguous else memory_order(x.strides, range(x.ndim))
        arrays = inputs if order is None else [array.transpose(order) for array in inputs]
        *flat, out = flattened(*arrays)
        slicing.kernels_by_size(out).elementwise(traced(out.dtype, len(flat)), flat, out)
        is_half = x.itemsize == 2 and all(array.itemsize == 2 for array in inputs)
        result = (narrowed(out, x.dtype) if is_half else out).reshape(arrays[0].shape)
        return result if order is None else result.transpose(inverse_order(order))

    return fused_function
