"""Order statistics by a full sort, in calls that CuPy has too."""

import math

import numpy as np

from ..interface import Array, Columns, Hidden


def order_statistics(columns: Columns, offsets: Array | None, ranks: Array, out: Array) -> None:
    values, mask = columns
    valid = values == values if isinstance(mask, Hidden) else mask & (values == values)
    top = out.dtype.type(math.inf if out.dtype.kind == "f" else np.iinfo(out.dtype).max)
    keys = np.where(valid, values.astype(out.dtype), top).reshape(len(values), -1)
    places: Array = ranks.reshape(len(ranks), -1, keys.shape[1])
    if offsets is None:
        keys = np.sort(keys, 0)
    else:
        order = np.argsort(keys, 0)
        groups = np.searchsorted(offsets, order, "right")
        order = np.take_along_axis(order, np.argsort(groups, 0, kind="stable"), 0)
        keys, places = np.take_along_axis(keys, order, 0), places + offsets[:-1, None]
    places = np.clip(places, 0, len(keys) - 1).reshape(-1, keys.shape[1])
    out[...] = np.take_along_axis(keys, places, 0).reshape(out.shape)
