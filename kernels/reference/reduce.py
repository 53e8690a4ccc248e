"""Reductions and softmax. Slices become the rows of a matrix, and segments are padded to slices."""

import math
from typing import Any

import numpy as np

from ..interface import Array, Hidden, Labelled, Segments, Slices
from .segments import as_segments, batches
from .statistics import derivative, log_softmax, total, value


@np.errstate(all="ignore")
def reduce(
    statistic: str,
    source: Slices | Segments | Labelled,
    out: Array,
    counts: Array | None,
    fill: np.generic,
    ddof: float,
) -> None:
    source = as_segments(source) if isinstance(source, Labelled) else source
    if isinstance(source, Segments):
        result, count = _reduce_segments(statistic, source, fill, ddof)
    else:
        kind = source.values.dtype.kind if out.dtype == np.int64 else "f"
        values, valid = _as_rows(source, {"f": np.float64, "u": np.uint64}.get(kind, np.int64))
        result, count = value(statistic, values, valid, ddof).ravel(), valid.sum(1)
    out[:] = np.where(count > ddof, result.astype(out.dtype), fill)
    if counts is not None:
        counts[:] = count


def _reduce_segments(
    statistic: str, segments: Segments, fill: np.generic, ddof: float
) -> tuple[Array, Array]:
    shape = segments.partition.count, segments.values.shape[1]
    results, counts = np.full(shape, fill), np.zeros(shape, np.int64)
    for batch, slices in batches(segments):
        result, count = results[batch.groups], counts[batch.groups]
        reduce(statistic, slices, result.reshape(-1), count.reshape(-1), fill, ddof)
        if statistic.startswith("arg"):
            result = np.take_along_axis(batch.entries, np.where(count > 0, result, 0), 1)
        results[batch.groups], counts[batch.groups] = result, count
    return results.ravel(), counts.ravel()


@np.errstate(all="ignore")
def reduce_gradient(
    statistic: str, source: Slices | Segments, grad: Array, out: Array, ddof: float
) -> None:
    if isinstance(source, Segments):
        for batch, slices in batches(source):
            own = grad.reshape(source.partition.count, -1)[batch.groups].reshape(-1)
            reduce_gradient(statistic, slices, own, batch.padded, ddof)
            batch.scatter(out)
        return
    values, valid = _as_rows(source)
    partials, has_grad = derivative(statistic, values, valid, ddof)
    has_grad = has_grad & (valid.sum(1, keepdims=True) > ddof)
    out[...] = np.where(has_grad, grad[:, None] * partials, 0).reshape(out.shape)


@np.errstate(all="ignore")
def softmax(source: Slices | Segments, out: Array, log: bool, fill: float) -> None:
    if isinstance(source, Segments):
        for batch, slices in batches(source):
            softmax(slices, batch.padded, log, fill)
            batch.scatter(out)
        return
    values, valid = _as_rows(source)
    logs = log_softmax(values, valid)
    out[...] = np.where(valid, logs if log else np.exp(logs), fill).reshape(out.shape)


@np.errstate(all="ignore")
def softmax_gradient(source: Slices | Segments, grad: Array, out: Array, log: bool) -> None:
    if isinstance(source, Segments):
        for batch, slices in batches(source):
            softmax_gradient(slices, batch.gather(grad), batch.padded, log)
            batch.scatter(out)
        return
    y, valid = _as_rows(source)
    g = grad.astype(np.float64, order="C").reshape(y.shape)
    result = g - np.exp(y) * total(g, valid) if log else y * (g - total(g * y, valid))
    out[...] = np.where(valid, result, 0).reshape(out.shape)


def select(slices: Slices, out: Array, fill: np.generic) -> None:
    assert not isinstance(slices.mask, Hidden)
    out[...] = np.where(slices.mask, slices.values, fill)


def _as_rows(slices: Slices, dtype: Any = np.float64) -> tuple[Array, Array]:
    """Return the values in `dtype`, and which of them are valid."""
    count = math.prod(slices.values.shape[: slices.kept])
    values = slices.values.astype(dtype, order="C").reshape(count, -1)
    if slices.mask is Hidden.NOTHING:
        return values, np.ones(values.shape, bool)
    if slices.mask is Hidden.NAN:
        return values, values == values
    return values, np.ascontiguousarray(slices.mask).reshape(values.shape)
