"""A function of each entry, with several results, some of them summed. loop.cu has the method."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from ..expression import Expr, Function, ancestors, interpret, invariants
from ..interface import Array, Kind, Nest, address, device_of, nest_of
from . import grids, loader, plans
from .render import Body, type_of

_OPERANDS = {
    Kind.SCALAR: "Scalar",
    Kind.BROADCAST: "Broadcast",
    Kind.TOTAL: "TotalSum",
    Kind.ROW_SUM: "RowSum",
    Kind.COLUMN_SUM: "ColumnSum",
}
_MOST_WIDTH = 4  # Entries in a pack, each of which has its own copy of the function's code.


class _Merge(NamedTuple):
    """A launch of `add_pieces`."""

    array: int
    start: int  # Of its pieces, in bytes.
    name: str
    blocks: int
    head: tuple[int, ...]  # The words of `Pieces` before the out's two addresses.
    steps: tuple[int, ...]


class _Plan(NamedTuple):
    name: str
    blocks: int
    head: tuple[int, ...]  # The words of `Layout` before its views.
    steps: tuple[tuple[int, ...], ...]
    room: int  # Bytes for all the pieces.
    merges: list[_Merge]


def fused_loop(function: Function, inputs: Sequence[Array], outs: Sequence[Array]) -> None:
    arrays = *inputs, *outs
    with device_of(outs[0]):
        strides = [array.strides for array in arrays]
        plan = _plan(function, loader.multiprocessors(), outs[0].shape, *strides)
        room = cupy.empty(plan.room, np.uint8) if plan.room else None
        pieces = {merge.array: address(room) + merge.start for merge in plan.merges}
        words = list(plan.head)
        for k, (array, steps) in enumerate(zip(arrays, plan.steps, strict=True)):
            words += address(array), pieces.get(k, 0), *steps
        loader.launch("loop.cu", plan.name, (plan.blocks,), plans.struct(*words))
        for k, _, name, blocks, head, steps in plan.merges:
            layout = plans.struct(*head, address(arrays[k]), pieces[k], *steps)
            loader.launch("loop.cu", name, (blocks,), layout)


@functools.lru_cache(maxsize=1024)
def _plan(
    function: Function, multiprocessors: int, shape: tuple[int, ...], *strides: tuple[int, ...]
) -> _Plan:
    nest, nodes = nest_of(function, shape, strides), (*function.inputs, *function.outputs)
    kinds, rows, columns = nest.kinds, math.prod(nest.shape[:-1]), nest.shape[-1]
    sizes = [
        x.dtype.itemsize for x, kind in zip(nodes, kinds, strict=True) if kind not in _OPERANDS
    ]
    width = min(grids.PACK_BYTES // max(sizes, default=1), _MOST_WIDTH)
    packs = grids.ceil_divide(columns, width)
    *walk, down, across = grids.tiles(rows, packs, Kind.COLUMN_SUM in kinds, multiprocessors)

    room, merges = 0, []
    for k, kind in enumerate(kinds):
        count, length = kind.pieces(rows, columns, down, across)
        if count > 1:
            lengths, steps = nest.axes_of(k)
            name = f"add_pieces<{type_of(nodes[k])}, {len(steps)}>"
            lanes = grids.finishing_lanes(count)
            blocks = grids.ceil_divide(length * lanes, grids.BLOCK)
            merges.append(_Merge(k, room, name, blocks, (count, length, lanes, *lengths), steps))
            room += 8 * count * length
    name, head = f"fused_loop<{_struct(function, nest, width)}>", (rows, columns, *walk, across)
    return _Plan(name, down * across, (*head, *nest.shape), nest.steps, room, merges)


def _struct(function: Function, nest: Nest, width: int) -> str:
    """Return the name of the `Loop` that loop.cu describes."""
    count, nodes = len(function.inputs), (*function.inputs, *function.outputs)
    kinds = dict(zip(function.inputs, nest.kinds, strict=False))
    numbers = {node: k for k, node in enumerate(function.inputs)}
    members = [
        f"static constexpr int NDIM = {len(nest.shape)}, WIDTH = {width}, ARRAYS = {len(nodes)};"
    ]
    for k, (node, kind) in enumerate(zip(nodes, nest.kinds, strict=True)):
        operand = _OPERANDS.get(kind, "Input" if k < count else "Out")
        entry = loader.c_type(node) if k < count else type_of(node)  # Any byte but 0 means True.
        members.append(f"{operand}<{entry}, {width}> a{k};")
    visits = " ".join(f"visit(a{k}, {k});" for k in range(len(nodes)))

    steady = invariants(function.outputs, (x for x in kinds if kinds[x] is not Kind.SCALAR))
    own = {node: f"c{i}" for i, node in enumerate(steady)}
    members += [f"{type_of(node)} {name};" for node, name in own.items()]
    packed = {x for x in kinds if kinds[x] not in _OPERANDS}

    def body(
        known: dict[Expr, str], entry: str, places: list[str], outputs: Sequence[Expr]
    ) -> Body:
        lines = Body()

        def emit(node: Expr, *args: str) -> str:
            if node.op == "input":
                return lines.declare(node, f"a{numbers[node]}[{entry}]")
            if node.op == "power" and packed.isdisjoint(ancestors(node.args[1:])):
                return lines.power_by_cases(node, *args)
            return lines.emit(node, *args)

        return lines.assign(places, interpret(outputs, known, emit))

    prepare = body({}, "0", list(own.values()), steady)
    apply = body(own, "v", [f"a{k}[v]" for k in range(count, len(nodes))], function.outputs)
    return loader.define(
        "loop",
        *members,
        f"template <typename Visit> __device__ void each(Visit visit) {{ {visits} }}",
        f"__device__ void prepare() {{{prepare} }}",
        f"__device__ void apply(int v) {{{apply} }}",
    )
