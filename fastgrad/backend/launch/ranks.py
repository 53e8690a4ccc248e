"""Order statistics: the entries that would stand at given places if each group were sorted."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.layout.slicing import as_columns, kernels_by_size

_KEYS = {"b": np.int64, "i": np.int64, "u": np.uint64}


def order_statistics(
    values: Array, mask: Array | Hidden, axes: int, offsets: Array | None, ranks: Array
) -> Array:
    """Return the valid entries of these ranks along the first `axes` axes, taken as one.

    `offsets` may cut that into groups. `kernels.interface` says what the ranks must be.
    """
    xp, kind = library_of(values), values.dtype.kind
    if not values.size or not ranks.size:
        return xp.zeros(ranks.shape, values.dtype)
    dtype: Any = _KEYS.get(kind) or np.promote_types(values.dtype, np.float32)
    flat = xp.ascontiguousarray(ranks, np.int64).reshape(len(ranks), -1)
    out = xp.empty(flat.shape, dtype)
    kernels_by_size(values).order_statistics(as_columns(values, mask, axes), offsets, flat, out)
    return out.astype(values.dtype, copy=False).reshape(ranks.shape)
