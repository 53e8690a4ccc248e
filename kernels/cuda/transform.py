"""The driver of the kernels that summarise each slice or segment, and then map its entries."""

from typing import Any

import numpy as np

from ..interface import Array, Hidden, Segments, Slices
from . import loader, plans
from .segments import plan_segments
from .slices import plan_slices

# This mirrors transform.cu.
_SETTINGS = np.dtype(
    [("fill", np.uint64), ("ddof", np.float64), ("hides_nan", np.int32), ("variant", np.int32)]
)


def transform(
    template: str,
    source: Slices | Segments,
    out: Array,
    *,
    variant: int = 0,
    fill: Any = 0,
    ddof: float = 0,
    grads: Array | None = None,
    slice_grads: Array | None = None,
    summarises: bool = True,
) -> None:
    """Write to the entries `out` what a map in maps.cuh makes of the valid ones, else `fill`."""
    values, mask, _ = source
    mapping = loader.specialised(template, values)
    fill_bits = out.dtype.type(fill).view(f"u{out.itemsize}")
    settings = np.array([(fill_bits, ddof, mask is Hidden.NAN, variant)], _SETTINGS)
    arrays = map(plans.address, (values, mask, grads, slice_grads, out))
    with out.device:
        if isinstance(source, Slices):
            plan = plan_slices(source, grads, out)
        else:
            plan = plan_segments(source)
        pieces = plan.pieces if summarises else None
        states = pieces and pieces.states()
        name = f"transform<{loader.specialised(plan.walk, values)}, {mapping}>"
        arguments = *arrays, plan.layout, settings, states
        loader.launch("transform.cu", name, plan.grid, *arguments, False)
        if pieces:
            gather = f"gather<{pieces.kind}, {mapping}>"
            loader.launch("transform.cu", gather, pieces.grid, states, pieces.layout)
            loader.launch("transform.cu", name, pieces.makers, *arguments, True)
