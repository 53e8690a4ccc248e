"""A function of each entry, in one pass."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from .. import threads
from ..expression import Function, ancestors
from ..formulas.elementary import FORMULAS
from ..interface import Array
from .chunks import flat_chunks
from .control import Local, either, span, when
from .jit import launch
from .memory import Pointer, first_lanes
from .render import any_lane, render
from .values import Value, current, splat

_CHUNK = 1 << 13  # Entries.


def elementwise(function: Function, inputs: Sequence[Array | np.generic], out: Array) -> bool:
    workers, faulted = threads.threads_for(out.nbytes * _cost(function)), np.zeros(1, bool)
    launch(_map, (function,), workers, out.size, faulted, out, *inputs)
    return bool(faulted[0])


@functools.cache
def _cost(function: Function) -> int:
    return 4 if any(node.op in FORMULAS for node in ancestors(function.outputs)) else 1


def _map(
    function: Function,
    ticket: Pointer,
    size: Value,
    faulted: Pointer,
    out: Pointer,
    *inputs: Pointer | Value,
) -> None:
    # Each step of a series waits for the last, so it takes four registers to keep a core busy.
    lanes = (256 if current.has_avx512 else 128) // out.dtype.itemsize
    for _, start, end in flat_chunks(ticket, size, _CHUNK):
        faults = Local(splat(False, lanes))
        for at in span(start, end, lanes):
            count = end - at
            args = [x if isinstance(x, Value) else _load(x + at, lanes, count) for x in inputs]
            result = splat(render(function, args)[0], lanes)
            (out + at).store(result, count)
            with when(any_lane(~(abs(result) < math.inf)), likely=False):
                faults.set(faults.get() | (_is_fault(result, args) & first_lanes(count, lanes)))
        with when(any_lane(faults.get())):
            faulted[0] = 1


def _load(place: Pointer, lanes: int, count: Value) -> Value:
    """Branch here, so that the formula is compiled once and only the last load is masked."""
    loaded = Local(splat(place.dtype.type(0), lanes))
    with either(count >= lanes, likely=True) as (whole, part):
        with whole:
            loaded.set(place.load(lanes))
        with part:
            loaded.set(place.load(lanes, count))
    return loaded.get()


def _is_fault(result: Value, args: list[Value]) -> Value:
    numbers = functools.reduce(operator.and_, (x == x for x in args))
    finite = functools.reduce(operator.and_, (abs(x) < math.inf for x in args))
    return ((result != result) & numbers) | ((abs(result) == math.inf) & finite)
