"""Sweeps, by merging stretches that double in length; and rolling medians, by sorting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..formulas.sweeps import Sweep
from ..interface import Array
from .render import render

_SORTED_AT_ONCE = 1 << 20  # Entries.


def rolling(
    sweep: Sweep,
    inputs: Sequence[Array],
    mask: Array | None,
    numbers: Sequence[float],
    back: int,
    ahead: int,
    out: Array,
) -> None:
    length, window = out.shape[2], back + ahead + 1
    stretches = _states(sweep, _entries(inputs, mask, numbers, length, back, ahead))
    total = None
    for size in (1 << bit for bit in range(window.bit_length())):
        if window & size:
            part = [field[:, window % size :][:, :length] for field in stretches]
            total = part if total is None else render(sweep.merge, total + part)
        stretches = _doubled(sweep, stretches, size)
    assert total
    _write(render(sweep.finish, total + _entries(inputs, mask, numbers, length)), out)


def running(
    sweep: Sweep,
    inputs: Sequence[Array],
    mask: Array | None,
    numbers: Sequence[float],
    reverse: bool,
    out: Array,
) -> None:
    length, step = out.shape[2], -1 if reverse else 1
    entries = _entries(inputs, mask, numbers, length)
    states = [field[:, ::step] for field in _states(sweep, entries)]
    for size in (1 << bit for bit in range((length - 1).bit_length())):
        pairs = zip(states, _doubled(sweep, states, size), strict=True)
        states = [np.concatenate([done[:, :size], rest], 1) for done, rest in pairs]
    _write(render(sweep.finish, [field[:, ::step] for field in states] + entries), out)


@np.errstate(all="ignore")
def rolling_median(
    x: Array, mask: Array | None, numbers: Sequence[float], back: int, ahead: int, out: Array
) -> None:
    skips_nan, least, fill = numbers
    exists, shown, _, x = _entries([x], mask, (), x.shape[1], back, ahead)
    valid = exists & shown & ((x == x) | (not skips_nan))
    padded = np.where(valid, x, math.nan), valid, valid & (x != x)  # NaN sorts last.
    windows = [sliding_window_view(array, back + ahead + 1, 1) for array in padded]
    step = 1 + _SORTED_AT_ONCE // windows[0][:, 0].size
    for at in range(0, out.shape[2], step):
        values, counted, nans = (array[:, at : at + step] for array in windows)
        counts = counted.sum(-1, keepdims=True)
        ranks = np.concatenate([(counts - 1) // 2, counts // 2], -1)
        places = np.take_along_axis(np.argsort(values, -1), ranks, -1)
        places = np.where(nans.any(-1, keepdims=True), nans.argmax(-1, keepdims=True), places)
        if out.dtype == np.int64:
            results = np.where(counts >= least, places - back, 0)
        else:
            low, high = np.split(np.take_along_axis(values, places, -1).astype(np.float64), 2, -1)
            results = np.where(
                counts >= least, np.where(low == high, low, low / 2 + high / 2), fill
            )
        out[:, :, at : at + step] = np.moveaxis(results, -1, 0)


def _entries(
    inputs: Sequence[Array],
    mask: Array | None,
    numbers: Sequence[float],
    length: int,
    back: int = 0,
    ahead: int = 0,
) -> list[Any]:
    """Return the arguments of `start`, for lines that go on beyond their ends."""
    positions = np.arange(-back, length + ahead)
    nearest = positions.clip(0, length - 1)
    shown = True if mask is None else mask[:, nearest]
    place = (positions == nearest)[None, :, None], shown, positions[None, :, None]
    return [*place, *(x[:, nearest] for x in inputs), *numbers]


def _states(sweep: Sweep, entries: list[Any]) -> list[Array]:
    return list(np.broadcast_arrays(*render(sweep.start, entries)))


def _doubled(sweep: Sweep, states: list[Array], size: int) -> list[Array]:
    """Merge each state with the one that lies `size` further on."""
    return render(sweep.merge, [x[:, :-size] for x in states] + [x[:, size:] for x in states])


@np.errstate(all="ignore")
def _write(results: list[Array], out: Array) -> None:
    for place, result in zip(out, results, strict=True):
        place[...] = result
