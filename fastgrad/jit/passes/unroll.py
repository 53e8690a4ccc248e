"""Rewrites sums over a tall table of few columns as loops over its rows alone.

A regression's `x @ beta` and its gradient then fill the lanes, and fuse with the steps between.
"""

import numpy as np

from fastgrad.jit.passes.loops import Loops, is_summed
from fastgrad.jit.steps import Buffers, Loop, Ref, Step
from fastgrad.kernels.expression import Expr, Function, ancestors, variable

_LEAST_ROWS, _MOST_COLUMNS = 1024, 8
_MOST_NODES = 512  # Beyond this, compiling takes long.


def unrolled(step: Step, buffers: Buffers) -> Step:
    """Return a loop that spells out each column, or the same step if it is no such sum."""
    if not isinstance(step, Loop) or len(step.shape) != 2 or not all(map(is_summed, step.outs)):
        return step
    rows, columns = step.shape
    if rows < _LEAST_ROWS or columns > _MOST_COLUMNS or buffers[step.outs[0].buffer].on_device:
        return step
    if columns * len(ancestors(step.function.outputs)) > _MOST_NODES:
        return step

    def column(ref: Ref, j: int) -> Ref:
        if not ref.strides[0] and buffers[ref.buffer].value is not None:
            # As a number, a 0 or a 1 is compiled in, so a unit vector only picks its column.
            entry = np.array(Loops(buffers).value_of(ref)[0, j])
            return buffers.constant(entry, False).broadcast((rows,))
        return ref.laid_out((rows,), ref.strides[:1], j * ref.strides[1])

    inputs: dict[Ref, Expr] = {}
    sums: dict[Ref, Expr] = {}
    for j in range(columns):
        args = [inputs.setdefault(column(x, j), variable(x.dtype)) for x in step.inputs]
        for out, term in zip(step.outs, step.function.interpret(args, _rebuilt), strict=True):
            place, wide = column(out, j), np.float64 if out.dtype.kind == "f" else np.int64
            sums[place] = sums.get(place, 0) + term.astype(wide)
    outputs = tuple(total.astype(out.dtype) for out, total in sums.items())
    return Loop(Function(tuple(inputs.values()), outputs), list(inputs), list(sums), (rows,))


def _rebuilt(node: Expr, *args: Expr) -> Expr:
    return Expr(node.op, node.dtype, *args, value=node.value)
