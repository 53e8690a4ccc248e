"""Slices as the rows of a matrix, along which NumPy sums pairwise."""

import math
from typing import Any

import numpy as np

from ..interface import Array, Hidden, Slices


def as_rows(slices: Slices, dtype: Any = np.float64) -> tuple[Array, Array]:
    """Return the values in `dtype`, and which of them are valid."""
    count = math.prod(slices.values.shape[: slices.kept])
    values = slices.values.astype(dtype, order="C").reshape(count, -1)
    if slices.mask is Hidden.NOTHING:
        return values, np.ones(values.shape, bool)
    if slices.mask is Hidden.NAN:
        return values, values == values
    return values, np.ascontiguousarray(slices.mask).reshape(values.shape)


def total(terms: Array, valid: Array) -> Array:
    """Return the sum of each row's valid terms, as a column."""
    return np.where(valid, terms, 0).sum(1, keepdims=True)


def deviations(values: Array, valid: Array) -> Array:
    """Return the values less their row's mean."""
    for _ in range(2):  # The second round removes the first mean's rounding error.
        values = values - total(values, valid) / valid.sum(1, keepdims=True)
    return values


def extreme(largest: bool, values: Array, valid: Array) -> tuple[Array, Array]:
    """Return each row's largest or smallest valid value as a column, and which entries hold it."""
    first = np.take_along_axis(values, valid.argmax(1, keepdims=True), 1)
    best = (np.max if largest else np.min)(np.where(valid, values, first), 1, keepdims=True)
    return best, valid & ((values == best) | (values != values))


def log_softmax(values: Array, valid: Array) -> Array:
    """Return the logarithm of each row's softmax."""
    shifted = values - extreme(True, values, valid)[0]
    return shifted - np.log(total(np.exp(shifted), valid))


@np.errstate(all="ignore")
def running_product(rows: Array) -> tuple[Array, Array]:
    """Return the products along the last axis as fractions and powers of 2, in any range.

    Each factor is scaled to keep the product near 1, so the order of multiplying does not matter.
    """
    fractions, exponents = np.frexp(rows.astype(np.float64))
    logs = np.log2(np.abs(fractions))
    lost = np.rint(np.where(np.isfinite(logs), logs, 0).cumsum(-1)).astype(np.int64)
    steps = lost.copy()
    steps[..., 1:] -= lost[..., :-1]
    powers = np.clip(lost + exponents.cumsum(-1, np.int64), -(1 << 29), 1 << 29).astype(np.int32)
    return np.ldexp(fractions, -steps.astype(np.int32)).cumprod(-1), powers
