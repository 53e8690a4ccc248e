"""Masked reductions."""

import numpy as np

from ..interface import Array, Slices, Statistic
from .rows import as_rows, deviations, extreme, running_product, total


@np.errstate(all="ignore")
def reduce(
    statistic: Statistic,
    slices: Slices,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    kind = slices.values.dtype.kind if out.dtype == np.int64 else "f"
    values, valid = as_rows(slices, {"f": np.float64, "u": np.uint64}.get(kind, np.int64))
    count = valid.sum(1)
    result = _statistic(statistic, values, valid, ddof).reshape(-1).astype(out.dtype)
    out[:] = np.where(count > ddof, result, fill)
    if counts is not None:
        counts[:] = count


def _statistic(statistic: Statistic, values: Array, valid: Array, ddof: float) -> Array:
    match statistic:
        case "sum":
            return total(values, valid)
        case "mean":
            return total(values, valid) / valid.sum(1, keepdims=True)
        case "sum_squares":
            return total(values**2, valid)
        case "var":
            squares = total(deviations(values, valid) ** 2, valid)
            return squares / (valid.sum(1, keepdims=True) - ddof)
        case "norm" | "std":
            square: Statistic = "var" if statistic == "std" else "sum_squares"
            return np.sqrt(_statistic(square, values, valid, ddof))
        case "prod" if values.dtype.kind == "f":
            return np.ldexp(*(part[:, -1] for part in running_product(np.where(valid, values, 1))))
        case "prod":
            return np.where(valid, values, 1).prod(1)
        case "logsumexp":
            peak = extreme(True, values, valid)[0]
            finite = peak + np.log(total(np.exp(values - peak), valid))
            return np.where(np.isfinite(peak), finite, peak)
        case "max" | "min":
            return extreme(statistic == "max", values, valid)[0]
        case "argmax" | "argmin":
            return extreme(statistic == "argmax", values, valid)[1].argmax(1)
        case "all":
            return ((values != 0) | ~valid).all(1)
        case "any":
            return ((values != 0) & valid).any(1)
