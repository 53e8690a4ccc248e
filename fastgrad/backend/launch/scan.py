"""Running sums."""

import math

from fastgrad.backend import Array
from fastgrad.backend.device.choice import kernels_for
from fastgrad.backend.launch.floats import flattened
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.memory import inverse_order, memory_order

_LEAST = 128  # Times `SMALL` entries. NumPy sums fewer in too little time to repay a compile.


def cumsum(rows: Array, reverse: bool = False) -> Array:
    """Return the running sums along the last axis, from its end if `reverse`."""
    if rows.size > _LEAST * slicing.SMALL and rows.dtype.char in "fd":
        order = memory_order(rows.strides, range(rows.ndim))
        stored, axis = rows.transpose(order), order.index(rows.ndim - 1)
        shape = math.prod(stored.shape[:axis]), rows.shape[-1], -1
        x, out = (array.reshape(shape) for array in flattened(stored))
        # Where a sum overflows depends on the order of its terms, and NumPy has warnings to give.
        if not kernels_for(out).cumsum(x, reverse, out):
            return out.reshape(stored.shape).transpose(inverse_order(order))
    return rows[..., ::-1].cumsum(-1)[..., ::-1] if reverse else rows.cumsum(-1)
