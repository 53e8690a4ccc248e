"""Masked reductions of slices and of segments."""

import numpy as np

from ..interface import Array, Hidden, Segments, Slices, Statistic
from . import loader, plans
from .segments import plan_segments
from .slices import plan_slices

_REDUCERS: dict[Statistic, tuple[str, int]] = {
    "sum": ("Sum", 0),
    "mean": ("Sum", 1),
    "var": ("InRange<Moments, {wide}>", 0),
    "std": ("InRange<Moments, {wide}>", 1),
    "sum_squares": ("InRange<Squares, {wide}>", 0),
    "norm": ("InRange<Squares, {wide}>", 1),
    "prod": ("Product", 0),
    "logsumexp": ("Exponentials<{real}>", 0),
    "max": ("Extreme<{entry}>", 0),
    "min": ("Extreme<{entry}>", 1),
    "argmax": ("Extreme<{entry}>", 2),
    "argmin": ("Extreme<{entry}>", 3),
    "any": ("Nonzeros", 0),
    "all": ("Nonzeros", 1),
}
"""Each statistic's struct in reducers.cuh, and its variant."""

# This mirrors reduce.cu.
_OUTPUT = np.dtype(
    [
        ("results", np.uintp),
        ("counts", np.uintp),
        ("rows", np.int64, 2),
        ("fill", np.int64),
        ("ddof", np.float64),
        ("is_float32", np.int32),
        ("variant", np.int32),
    ]
)


def reduce(
    statistic: Statistic,
    slices: Slices,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    with out.device:
        _reduce(statistic, slices, plan_slices(slices), None, out, counts, fill, ddof)


def segment_reduce(
    statistic: Statistic,
    segments: Segments,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    with out.device:
        rows = segments.partition.order if statistic in ("argmax", "argmin") else None
        _reduce(statistic, segments, plan_segments(segments), rows, out, counts, fill, ddof)


def _reduce(
    statistic: Statistic,
    source: Slices | Segments,
    plan: plans.Plan,
    rows: Array | None,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    values, mask, _ = source
    template, variant = _REDUCERS[statistic]
    reducer = loader.specialised(template, values)
    if statistic in ("sum", "prod") and out.dtype == np.int64:
        reducer = f"Integer{reducer}"
    addresses = out.data.ptr, 0 if counts is None else counts.data.ptr, plans.indices(rows)
    fill_bits = fill.view(f"i{out.itemsize}")
    output = np.array([(*addresses, fill_bits, ddof, out.itemsize == 4, variant)], _OUTPUT)

    pieces = plan.pieces
    states = pieces and pieces.states()
    name = f"reduce<{loader.specialised(plan.walk, values)}, {reducer}>"
    inputs = values.data, plans.address(mask), mask is Hidden.NAN
    loader.launch("reduce.cu", name, plan.grid, *inputs, plan.layout, output, states)
    if pieces:
        name = f"finish<{pieces.kind}, {reducer}>"
        loader.launch("reduce.cu", name, pieces.grid, states, pieces.layout, output)
