"""Softmax over any axes, with any strides, and its gradient."""

from typing import Any

from fastgrad.backend import Array, Hidden
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.layout.slicing import Operands, empty_entries, slice_call
from fastgrad.kernels.interface import Kernels, Slices


def softmax(
    values: Array,
    mask: Array | Hidden,
    axes: tuple[int, ...],
    *,
    log: bool = False,
    fill: float = 0,
) -> Array:
    """Return the softmax of the valid entries, or its logarithm, and `fill` in the other places."""
    values = values.astype(result_dtype("mean", values.dtype), copy=False)
    out = empty_entries(values.dtype, values, mask)
    if values.size:
        call, valid = slice_call((_softmax, log), axes, values, mask, out)
        call.run(values, valid, None, out, None, None, float(fill))
    return out


def softmax_gradient(
    result: Array, mask: Array | Hidden, axes: tuple[int, ...], grad: Array, *, log: bool = False
) -> Array:
    """Return the gradient of the input, given that of `softmax`'s result, in new memory."""
    out = empty_entries(result.dtype, result)
    if result.size:
        call, valid = slice_call((_gradient, log), axes, result, mask, grad, out)
        call.run(result, valid, grad, out, None, None, 0.0)
    return out


def _softmax(kernels: Kernels, slices: Slices, arrays: Operands, log: bool) -> Any:
    return kernels.softmax(slices, arrays.out, log, arrays.fill)


def _gradient(kernels: Kernels, slices: Slices, arrays: Operands, log: bool) -> Any:
    return kernels.softmax_gradient(slices, arrays.grad, arrays.out, log)
