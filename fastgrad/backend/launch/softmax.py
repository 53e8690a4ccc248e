"""Softmax over any axes, with any strides, and its gradient."""

from fastgrad.backend import Array, Hidden
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.layout.slicing import empty_entries, kernels_by_size, plan_for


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
        plan = plan_for(axes, values, mask, out)
        kernels = kernels_by_size(values)
        kernels.softmax(plan.slices(values, mask), plan.arrange(out), log, float(fill))
    return out


def softmax_gradient(
    result: Array, mask: Array | Hidden, axes: tuple[int, ...], grad: Array, *, log: bool = False
) -> Array:
    """Return the gradient of the input, given that of `softmax`'s result, in new memory."""
    out = empty_entries(result.dtype, result)
    if result.size:
        plan = plan_for(axes, result, mask, grad, out)
        slices = plan.slices(result, mask)
        kernels_by_size(result).softmax_gradient(slices, plan.arrange(grad), plan.arrange(out), log)
    return out
