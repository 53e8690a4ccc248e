"""The gradients of masked reductions."""

import numpy as np

from ..interface import Array, Slices, Statistic
from .rows import as_rows, deviations, extreme, log_softmax, running_product, total


@np.errstate(all="ignore")
def reduce_gradient(
    statistic: Statistic, slices: Slices, grad: Array, out: Array, ddof: float
) -> None:
    values, valid = as_rows(slices)
    grad, divisor = grad[:, None], valid.sum(1, keepdims=True) - ddof
    if statistic in ("max", "min"):
        valid = extreme(statistic == "max", values, valid)[1]
        slope = 1 / valid.sum(1, keepdims=True)
    elif statistic == "logsumexp":
        slope = np.exp(log_softmax(values, valid))
        valid = valid & (values != -np.inf)
    elif statistic == "prod":  # The product of the others, with no division for a zero to spoil.
        factors = np.where(valid, values, 1)
        before, after = _product_before(factors), _product_before(factors[:, ::-1])
        slope = np.ldexp(before[0] * after[0][:, ::-1], before[1] + after[1][:, ::-1])
    elif statistic == "var":
        slope = 2 * deviations(values, valid) / divisor
    else:
        terms = values if statistic == "norm" else deviations(values, valid)
        squares = total(terms**2, valid)
        slope = terms / np.sqrt(squares) / (1 if statistic == "norm" else np.sqrt(divisor))
        valid = valid & (squares != 0)
    out[...] = np.where(valid & (divisor > 0), grad * slope, 0).reshape(out.shape)


def _product_before(rows: Array) -> tuple[Array, Array]:
    return running_product(np.concatenate([np.ones_like(rows[:, :1]), rows[:, :-1]], 1))
