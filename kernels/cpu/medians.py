"""Rolling medians, by two tournament trees over the window's slots.

One tree finds the largest entry of the lower half, and the other the smallest of the upper half. A
step replaces one leaf and moves at most one more across, in `log(window)` moves with no branch on
the data. Entries are *keys*: integers in the same order, inverted in the lower half so that both
trees take minima, side by side in two lanes.
"""

import math
from collections.abc import Sequence

import numpy as np

from .. import threads
from ..interface import Array
from .chunks import claimed
from .control import Local, repeat, span, when
from .jit import launch
from .memory import Pointer
from .room import own_room, room_for
from .values import Value, as_value, lane_numbers, larger, smaller, splat, where

_PIECE = 2048  # Steps, for a small window.
_EMPTY = 2**63 - 1


def rolling_median(
    x: Array, mask: Array | None, numbers: Sequence[float], back: int, ahead: int, out: Array
) -> None:
    (outer, length, inner), window = x.shape, back + ahead + 1
    leaves, piece = 1 << (window - 1).bit_length(), min(max(_PIECE, 8 * window), length)
    pieces = -(-length // piece)
    workers = min(threads.threads_for(32 * x.nbytes), outer * pieces * inner)
    sizes = outer, length, inner, pieces, piece, back, ahead, leaves
    launch(_medians, (), workers, x, mask, out, room_for(workers, 8 * leaves), *numbers, *sizes)


def _flipped(bits: Value) -> Value:
    """Turn the bits of a float64 into its key, or back."""
    return bits ^ (bits >> 63 & _EMPTY)


def _place(nodes: Pointer, leaves: Value, slot: Value, key: Value, is_low: Value) -> None:
    """Put a key in one half's leaf, and empty the other's. A node has two keys and two slots."""
    is_own = lane_numbers([1, 0]) == is_low.to(np.int32)
    keys, slots = Local(where(is_own, key, _EMPTY)), Local(splat(slot, 2))
    node = Local(leaves + slot)

    def write() -> Value:
        (nodes + 4 * node.get()).store(keys.get())
        (nodes + 4 * node.get() + 2).store(slots.get())
        return node.get() > 1

    with repeat(write):
        rival = nodes + 4 * (node.get() ^ 1)
        loses = rival.load(2) < keys.get()
        slots.set(where(loses, (rival + 2).load(2), slots.get()))
        keys.set(smaller(keys.get(), rival.load(2)))
        node.set(node.get() >> 1)


def _medians(
    ticket: Pointer, x: Pointer, mask: Pointer | None, out: Pointer, room: Pointer, *numbers: Value
) -> None:
    skips_nan, least, fill, outer, length, inner, pieces, piece, back, ahead, leaves = numbers
    nodes, window = own_room(ticket, room, 8 * leaves), back + ahead + 1
    root = nodes + 4
    for task in claimed(ticket, outer * pieces * inner, (piece + _PIECE) // piece):
        first = task // inner // pieces * length * inner + task % inner
        start = task // inner % pieces * piece
        for at in span(0, 8 * leaves, 8):
            (nodes + at).store(splat(_EMPTY, 8))
        lows, highs, slot, last_nan = Local(0), Local(0), Local(0), Local(-2 * window)
        for i in span(larger(start - back, 0), smaller(start + piece, length) + ahead):
            at = first + smaller(i, length - 1) * inner
            (x + at + 16 * inner).prefetch(1)
            value = x[at].to(np.float64)
            valid = (i < length) & ((value == value) | (skips_nan == 0))
            valid = valid & (mask[at] != 0) if mask else valid
            last_nan.set(where(valid & (value != value), i, last_nan.get()))
            key = _flipped(where(value == value, value, math.inf).view(np.int64))
            is_low, leaf = ~key > root[0], nodes + 4 * (leaves + slot.get())
            for count, joins, half in (lows, is_low, 0), (highs, ~is_low, 1):
                count.set(count.get() + (valid & joins).to(int) - (leaf[half] != _EMPTY).to(int))
            key = where(valid, where(is_low, ~key, key), _EMPTY)
            _place(nodes, leaves, slot.get(), key, is_low)
            excess = lows.get() - highs.get()  # The lower half has the odd one.
            with when(excess.view(np.uint64) > 1):
                fuller = (falls := excess < 0).to(int)
                _place(nodes, leaves, root[2 + fuller], ~root[fuller], falls)
                lows.set(lows.get() + 2 * fuller - 1)
                highs.set(highs.get() - 2 * fuller + 1)
            with when(i - ahead >= start):
                is_enough, has_nan = lows.get() + highs.get() >= least, i - last_nan.get() < window
                is_odd, to = lows.get() > highs.get(), out + first + (i - ahead) * inner
                if out.dtype == np.int64:
                    for k, middle in enumerate([root[2], where(is_odd, root[2], root[3])]):
                        age = slot.get() - middle + where(middle > slot.get(), window, 0)
                        age = where(has_nan, i - last_nan.get(), age)
                        to[k * outer * length * inner] = where(is_enough, ahead - age, 0)
                else:
                    keys = ~root[0], where(is_odd, ~root[0], root[1])
                    low, high = (_flipped(key).view(np.float64) for key in keys)
                    median = where(low == high, low, low * 0.5 + high * 0.5)
                    to[0] = where(is_enough, where(has_nan, math.nan, median), fill)
            slot.set(where(slot.get() + 1 == window, as_value(0), slot.get() + 1))
