"""Reductions and softmax, of slices and of segments."""

from typing import Any

import numpy as np

from ..formulas import reducers
from ..formulas.folds import Reduction
from ..interface import Array, Hidden, Labelled, Segments, Slices, address, device_of
from . import loader, plans
from .segments import plan_segments
from .slices import plan_slices
from .structs import reducer_struct

# These mirror reduce.cu and transform.cu.
_OUTPUT = np.dtype(
    [
        ("results", np.uintp),
        ("counts", np.uintp),
        ("rows", np.int64, 2),
        ("fill", np.int64),
        ("ddof", np.float64),
        ("is_float32", np.int64),
    ]
)
_SETTINGS = np.dtype([("fill", np.uint64), ("ddof", np.float64), ("hides_nan", np.int64)])


def reduce(
    statistic: str,
    source: Slices | Segments | Labelled,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    assert not isinstance(source, Labelled)
    values, mask, _ = source
    reducer = reducer_struct(reducers.STATISTICS[statistic].reduction(out.dtype), values.dtype)
    with device_of(out):
        plan, rows = _plan(source), None
        if isinstance(source, Segments) and statistic.startswith("arg"):
            rows = source.partition.order
        addresses = address(out), 0 if counts is None else address(counts), plans.indices(rows)
        fill_bits = fill.view(f"i{out.itemsize}")
        output = np.array([(*addresses, fill_bits, ddof, out.itemsize == 4)], _OUTPUT)
        pieces = plan.pieces
        states = pieces and pieces.states()
        name = f"reduce<{plan.walk.format(entry=loader.c_type(values))}, {reducer}>"
        inputs = values.data, plans.pointer(mask), mask is Hidden.NAN
        loader.launch("reduce.cu", name, plan.grid, *inputs, plan.layout, output, states)
        if pieces:
            name = f"finish<{pieces.kind}, {reducer}>"
            loader.launch("reduce.cu", name, pieces.grid, states, pieces.layout, output)


def reduce_gradient(
    statistic: str, source: Slices | Segments, grad: Array, out: Array, ddof: float
) -> None:
    vjp = reducers.STATISTICS[statistic].vjp
    assert vjp
    _transform(vjp, source, out, ddof=ddof, slice_grads=grad)


@np.errstate(over="ignore")  # A fill may round to infinity.
def softmax(source: Slices | Segments, out: Array, log: bool, fill: float) -> None:
    _transform(reducers.log_softmax if log else reducers.softmax, source, out, fill)


def softmax_gradient(source: Slices | Segments, grad: Array, out: Array, log: bool) -> None:
    _transform(reducers.log_softmax_vjp if log else reducers.softmax_vjp, source, out, grads=grad)


def select(slices: Slices, out: Array, fill: np.generic) -> None:
    _transform(reducers.copy, slices, out, fill)


def _plan(source: Slices | Segments, *entries: Array | None) -> plans.LaunchPlan:
    return plan_slices(source, *entries) if isinstance(source, Slices) else plan_segments(source)


def _transform(
    reduction: Reduction,
    source: Slices | Segments,
    out: Array,
    fill: Any = 0,
    ddof: float = 0,
    grads: Array | None = None,
    slice_grads: Array | None = None,
) -> None:
    """Write the reduction's new value for each valid entry to `out`, and `fill` for the rest."""
    values, mask, _ = source
    reducer = reducer_struct(reduction, values.dtype)
    fill_bits = out.dtype.type(fill).view(f"u{out.itemsize}")
    settings = np.array([(fill_bits, ddof, mask is Hidden.NAN)], _SETTINGS)
    arrays = map(plans.pointer, (values, mask, grads, slice_grads, out))
    with device_of(out):
        plan = _plan(source, grads, out)
        pieces = plan.pieces if reduction.summarize else None
        states = pieces and pieces.states()
        name = f"transform<{plan.walk.format(entry=loader.c_type(values))}, {reducer}>"
        arguments = *arrays, plan.layout, settings, states
        loader.launch("transform.cu", name, plan.grid, *arguments, False)
        if pieces:
            gather = f"gather<{pieces.kind}, {reducer}>"
            loader.launch("transform.cu", gather, pieces.grid, states, pieces.layout)
            loader.launch("transform.cu", name, pieces.makers, *arguments, True)
