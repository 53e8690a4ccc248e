"""Filling the hidden places."""

import numpy as np

from ..interface import Array, Slices


def select(slices: Slices, out: Array, fill: np.generic) -> None:
    mask: Array = slices.mask
    out[...] = np.where(mask, slices.values, fill)
