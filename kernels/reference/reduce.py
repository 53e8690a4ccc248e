"""Masked reductions."""

import numpy as np

from ..interface import Array, Hidden, Slices, Statistic


@np.errstate(all="ignore")
def reduce(
    statistic: Statistic,
    slices: Slices,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    # NumPy sums pairwise only along a contiguous axis, so each slice becomes a row.
    wide = np.int64 if out.dtype == np.int64 else np.float64
    values = slices.values.astype(wide, order="C").reshape(out.size, -1)
    if slices.mask is Hidden.NOTHING:
        valid = np.ones(values.shape, bool)
    elif slices.mask is Hidden.NAN:
        valid = ~np.isnan(values)
    else:
        valid = np.ascontiguousarray(slices.mask).reshape(values.shape)
    count = valid.sum(axis=1)

    def total(terms: Array) -> Array:
        return np.where(valid, terms, 0).sum(axis=1)

    if statistic == "sum":
        result = total(values)
    elif statistic == "sum_squares":
        result = total(values**2)
    elif statistic == "mean":
        result = total(values) / count
    else:
        for _ in range(2):  # The second round removes the first mean's rounding error.
            values = values - (total(values) / count)[:, None]
        variance = total(values**2) / (count - ddof)
        result = np.sqrt(variance) if statistic == "std" else variance

    out[:] = np.where(count > ddof, result, fill)
    if counts is not None:
        counts[:] = count
