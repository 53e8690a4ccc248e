"""Dropout, from a counter-based stream."""

import numpy as np

from .. import threads
from ..interface import SPLITMIX_ROUNDS, SPLITMIX_STEP, Array
from .jit import launch
from .memory import Pointer
from .runs import claimed_entries
from .values import WIDTH, Value, lane_numbers, where


def dropout(x: Array, key: int, threshold: int, scale: float, out: Array) -> None:
    settings = np.uint64(key), np.uint64(threshold), out.dtype.type(scale)
    launch(_dropout, (), threads.threads_for(3 * out.nbytes), x, *settings, out, out.size)


def _dropout(
    ticket: Pointer,
    x: Pointer,
    key: Value,
    threshold: Value,
    scale: Value,
    out: Pointer,
    size: Value,
) -> None:
    first = (lane_numbers().to(np.uint64) + 1) * SPLITMIX_STEP + key
    for at, count in claimed_entries(ticket, size):
        draws = first + at.to(np.uint64) * SPLITMIX_STEP
        for shift, factor in SPLITMIX_ROUNDS:
            draws = (draws ^ draws >> shift) * factor
        (out + at).store(where(draws >= threshold, (x + at).load(WIDTH, count) * scale, 0), count)
