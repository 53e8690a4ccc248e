"""Masked softmax, and its gradient."""

import numpy as np

from ..interface import Array, Slices
from .rows import as_rows, log_softmax, total


@np.errstate(all="ignore")
def softmax(slices: Slices, out: Array, log: bool, fill: float) -> None:
    values, valid = as_rows(slices)
    logs = log_softmax(values, valid)
    out[...] = np.where(valid, logs if log else np.exp(logs), fill).reshape(out.shape)


@np.errstate(all="ignore")
def softmax_gradient(slices: Slices, grad: Array, out: Array, log: bool) -> None:
    y, valid = as_rows(slices)
    g = grad.astype(np.float64, order="C").reshape(y.shape)
    result = g - np.exp(y) * total(g, valid) if log else y * (g - total(g * y, valid))
    out[...] = np.where(valid, result, 0).reshape(out.shape)
