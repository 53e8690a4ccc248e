"""Each statistic and its derivative, for the rows of a matrix, along which NumPy sums pairwise.

These are written by hand, and not rendered from `formulas/reducers.py`, so that they can check it.
"""

import numpy as np

from ..interface import Array


def value(statistic: str, values: Array, valid: Array, ddof: float) -> Array:
    """Return the statistic of each row's valid values."""
    match statistic:
        case "sum":
            return total(values, valid)
        case "mean":
            return total(values, valid) / valid.sum(1, keepdims=True)
        case "sum_squares":
            return total(values**2, valid)
        case "count_far":
            sizes = abs(values.astype(np.float64))
            is_far = (sizes > 2.0**300) | (sizes < 2.0**-190)
            return total(is_far * 1.0, valid & np.isfinite(sizes) & (sizes != 0))
        case "var":
            squares = total(deviations(values, valid) ** 2, valid)
            return squares / (valid.sum(1, keepdims=True) - ddof)
        case "norm" | "std":
            square = "var" if statistic == "std" else "sum_squares"
            return np.sqrt(value(square, values, valid, ddof))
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
        case "argfirst":
            return valid.argmax(1)
        case "arglast":
            return valid.shape[1] - 1 - valid[:, ::-1].argmax(1)
        case "all":
            return ((values != 0) | ~valid).all(1)
        case "any":
            return ((values != 0) & valid).any(1)
    raise NotImplementedError(f"Add {statistic} to `value` in kernels/reference/statistics.py.")


def derivative(statistic: str, values: Array, valid: Array, ddof: float) -> tuple[Array, Array]:
    """Return the derivative of `value` by each entry, and which entries get a gradient at all."""
    divisor = valid.sum(1, keepdims=True) - ddof
    match statistic:
        case "var":
            return 2 * deviations(values, valid) / divisor, valid
        case "norm" | "std":
            terms = values if statistic == "norm" else deviations(values, valid)
            squares = total(terms**2, valid)
            grads = terms / np.sqrt(squares) / (1 if statistic == "norm" else np.sqrt(divisor))
            return grads, valid & (squares != 0)
        case "prod":  # The product of the others, with no division for a zero to spoil.
            factors = np.where(valid, values, 1)
            before, after = _product_before(factors), _product_before(factors[:, ::-1])
            return np.ldexp(before[0] * after[0][:, ::-1], before[1] + after[1][:, ::-1]), valid
        case "logsumexp":
            return np.exp(log_softmax(values, valid)), valid & (values != -np.inf)
        case "max" | "min":
            ties = extreme(statistic == "max", values, valid)[1]
            return 1 / ties.sum(1, keepdims=True), ties
    where = "`derivative` in kernels/reference/statistics.py"
    raise NotImplementedError(f"Add {statistic} to {where}.")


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
    """Return `cumprod` along the last axis as (fractions, powers of 2): they cannot overflow.

    Each factor is scaled to keep the product near 1, so the order of multiplying does not matter.
    """
    fractions, exponents = np.frexp(rows.astype(np.float64))
    logs = np.log2(np.abs(fractions))
    lost = np.rint(np.where(np.isfinite(logs), logs, 0).cumsum(-1)).astype(np.int64)
    steps = lost.copy()
    steps[..., 1:] -= lost[..., :-1]
    powers = np.clip(lost + exponents.cumsum(-1, np.int64), -(1 << 29), 1 << 29).astype(np.int32)
    return np.ldexp(fractions, -steps.astype(np.int32)).cumprod(-1), powers


def _product_before(rows: Array) -> tuple[Array, Array]:
    return running_product(np.concatenate([np.ones_like(rows[:, :1]), rows[:, :-1]], 1))
