"""Dropout, from a counter-based stream."""

import numpy as np

from ..interface import SPLITMIX_ROUNDS, SPLITMIX_STEP, Array


@np.errstate(all="ignore")
def dropout(x: Array, key: int, threshold: int, scale: float, out: Array) -> None:
    draws = np.arange(1, len(x) + 1, dtype=np.uint64) * SPLITMIX_STEP + key
    for shift, factor in SPLITMIX_ROUNDS:
        draws = (draws ^ draws >> shift) * factor
    out[...] = np.where(draws >= threshold, x * scale, 0)
