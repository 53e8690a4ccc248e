"""Sweeps and rolling medians. A thread takes one piece of a line."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from ..formulas.sweeps import Sweep
from ..interface import Array, address, device_of
from . import grids, loader, plans
from .render import render, type_of

_LEAST_PIECE = 32  # Entries.
_INPUTS, _NUMBERS = 3, 4  # The room for them in `Lines`.


def rolling(
    sweep: Sweep,
    inputs: Sequence[Array],
    mask: Array | None,
    numbers: Sequence[float],
    back: int,
    ahead: int,
    out: Array,
) -> None:
    window = back + ahead + 1
    lines, tasks = _lines(out, window, back, ahead, mask, inputs, numbers)
    with device_of(out):
        suffixes = _states(sweep, tasks * min(window, out.shape[2]))
        name = f"rolling<{_struct(sweep, len(inputs))}, {loader.c_type(out)}>"
        _launch(name, tasks, lines, suffixes, out)


def running(
    sweep: Sweep,
    inputs: Sequence[Array],
    mask: Array | None,
    numbers: Sequence[float],
    reverse: bool,
    out: Array,
) -> None:
    _, outer, length, inner = out.shape
    piece = max(math.isqrt(length), _LEAST_PIECE)  # One thread then goes through the pieces.
    lines, tasks = _lines(out, piece, 0, 0, mask, inputs, numbers)
    struct, totals, direction = _struct(sweep, len(inputs)), None, np.int32(reverse)
    name = f"running<{struct}, {loader.c_type(out)}>"
    with device_of(out):
        if length > piece:
            totals = _states(sweep, tasks)
            _launch(name, tasks, lines, totals, None, direction)
            _launch(f"accumulate<{struct}>", outer * inner, lines, totals, direction)
        _launch(name, tasks, lines, totals, out, direction)


def rolling_median(
    x: Array, mask: Array | None, numbers: Sequence[float], back: int, ahead: int, out: Array
) -> None:
    leaves = 1 << (back + ahead).bit_length()
    lines, tasks = _lines(out, max(2 * leaves, _LEAST_PIECE), back, ahead, mask, [x], numbers)
    with device_of(out):
        trees = cupy.empty(tasks * 2 * leaves * 32, np.uint8).data
        name = f"rolling_median<{loader.c_type(x)}, {loader.c_type(out)}>"
        _launch(name, tasks, lines, trees, out, np.int64(leaves))


def _lines(
    out: Array,
    piece: int,
    back: int,
    ahead: int,
    mask: Array | None,
    inputs: Sequence[Array],
    numbers: Sequence[float],
) -> tuple[Array, int]:
    """Return the `Lines` of series.cu, and how many pieces they have in all."""
    _, outer, length, inner = out.shape
    arrays = mask, *inputs, *[None] * (_INPUTS - len(inputs))
    places = [0 if array is None else address(array) for array in arrays]
    words = np.array([*numbers, *[0] * (_NUMBERS - len(numbers))], np.float64).view(np.int64)
    lines = plans.struct(outer, length, inner, piece, back, ahead, *places, *words)
    return lines, outer * grids.ceil_divide(length, piece) * inner


def _states(sweep: Sweep, count: int) -> Any:
    return cupy.empty(count * 16 * grids.ceil_divide(len(sweep.start.outputs), 2), np.uint8).data


def _launch(name: str, threads: int, *arguments: Any) -> None:
    loader.launch("series.cu", name, (grids.ceil_divide(threads, grids.BLOCK),), *arguments)


@functools.cache
def _struct(sweep: Sweep, inputs: int) -> str:
    state = [f"s{i}" for i in range(len(sweep.start.outputs))]
    given = ["entry.exists", "entry.shown()", "entry.position"]
    nodes = sweep.start.inputs[len(given) :][:inputs]
    given += [f"entry.input<{type_of(node)}>({i})" for i, node in enumerate(nodes)]
    given += [f"entry.lines.numbers[{i}]" for i in range(_NUMBERS)]
    results = [
        f"out[entry.at + {i} * entry.lines.size()]" for i in range(len(sweep.finish.outputs))
    ]
    merge = render(sweep.merge, [*state, *(f"later.{field}" for field in state)], state)
    finish = render(sweep.finish, state + given, results)
    return loader.define(
        "sweep",
        *(f"{type_of(x)} {name};" for x, name in zip(sweep.start.outputs, state, strict=True)),
        f"__device__ void start(const Entry& entry) {{{render(sweep.start, given, state)} }}",
        f"__device__ void merge(const Self& later) {{{merge} }}",
        "template <typename T>",
        f"__device__ void finish(const Entry& entry, T* out) const {{{finish} }}",
    )
