"""Sums and maxima over the pixels that a table lists."""

import numpy as np

from ..interface import Array


@np.errstate(all="ignore")
def window_sum(images: Array, table: Array, winners: Array | None, out: Array) -> None:
    out[...] = 0
    for pixels in table.T.astype(np.int64):
        rows = np.flatnonzero(pixels >= 0)
        places = pixels[rows, None] * images.shape[2] + np.arange(out.shape[2])
        terms = images.reshape(len(images), -1)[:, places]
        if winners is not None:
            terms = np.where(winners[:, pixels[rows]] == rows[:, None], terms, 0)
        out[:, rows] += terms


def window_max(images: Array, table: Array, winners: Array, out: Array) -> None:
    out[...], winners[...] = -np.inf, -1
    for pixels in table.T:
        values = images[:, pixels]
        wins = (pixels[:, None] >= 0) & ((values > out) | np.isnan(values) | (winners < 0))
        np.copyto(out, values, where=wins)
        np.copyto(winners, pixels[:, None], where=wins)
