"""Elementwise functions, run as one kernel instead of one NumPy call after another."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import library, on_device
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
        if not isinstance(x, library().ndarray) or not x.size:
            return function(*inputs)
        if (x.size <= slicing.SMALL and x.itemsize > 2 and not on_device(x)) or not all(
            isinstance(y, type(x)) and y.shape == x.shape and y.dtype.kind == "f" for y in inputs
        ):
            return function(*inputs)
        order = memory_order(x.strides, range(x.ndim))
        arrays: list[Array] = [array.transpose(order) for array in inputs]
        *flat, out = flattened(*arrays)
        slicing.kernels_by_size(out).elementwise(traced(out.dtype, len(flat)), flat, out)
        result = narrowed(out, np.result_type(*(array.dtype for array in inputs)))
        return result.reshape(arrays[0].shape).transpose(inverse_order(order))

    return fused_function
