"""Turns keys of any kind into the labels that `group_reduce` takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.gate import is_pandas, require_one_order, split_mask, unlabelled
from fastgrad.tensor.core import Tensor

__all__ = ["factorize"]

Labels = NDArray[np.int64]


def factorize(*keys: Any) -> tuple[Labels, Any]:
    """Return a label for each position of the keys, and the distinct keys, in sorted order.

    Keys are numbers, strings or dates, all in one shape. A position at which any is missing gets
    the label -1. With several, only the combinations that occur are groups, and the second result
    is a tuple with an array for each key. All results are NumPy arrays.
    """
    if not keys:
        raise TypeError("factorize needs at least one key.")
    require_one_order(*keys)
    (labels, first), *others = map(_factorized, keys)
    groups = [first]
    for codes, distinct in others:
        if codes.shape != labels.shape:
            raise ValueError(f"Keys must have one shape, not {labels.shape} and {codes.shape}.")
        labels, pairs = _numbered(labels * len(distinct) + codes, (labels >= 0) & (codes >= 0))
        earlier, own = np.divmod(pairs, max(len(distinct), 1))
        groups = [*(key[earlier] for key in groups), distinct[own]]
    return labels, tuple(groups) if others else first


def _factorized(key: Any) -> tuple[Labels, NDArray[Any]]:
    if is_pandas(key := unlabelled(key)):
        if key.ndim > 1 or getattr(key, "nlevels", 1) > 1:
            raise TypeError("Pass each column or level as a key of its own.")
        # It knows its own missing values, and a Categorical's order. Only the distinct are sorted.
        codes, distinct = getattr(key, "array", key).factorize()
        order = distinct.argsort()
        return np.append(np.argsort(order), -1)[codes], np.asarray(distinct[order])
    if isinstance(key, Tensor):
        dense: Any = key.detach().to_dense()
        key = dense._array if dense._valid is None else dense.to_numpy_ma()
    if isinstance(key, list | tuple):
        # NumPy would spell a NaN among strings "nan", and round large integers beside a float.
        plain = np.asarray(key)
        may_round = plain.dtype == float and (np.isfinite(plain) & (abs(plain) >= 2**53)).any()
        key = np.array(key, object) if may_round or plain.dtype.kind in "SU" else plain
    values, valid = split_mask(key, nan=False)
    values = to_host(values)
    valid = np.ones(values.shape, bool) if valid is None else valid
    if values.dtype.kind in "OT":
        return _hashed(np.where(valid, values.astype(object), np.nan))
    return _numbered(values, valid & (values == values))


def _numbered(values: NDArray[Any], valid: NDArray[np.bool_]) -> tuple[Labels, NDArray[Any]]:
    labels, present = np.full(values.shape, -1), values[valid]
    is_whole = present.size and present.dtype.kind == "i"
    if is_whole and int(present.max()) - int(low := present.min()) < 4 * present.size:
        occurs = np.bincount(steps := present.astype(np.int64) - low) > 0
        labels[valid] = (np.cumsum(occurs) - 1)[steps]
        return labels, (np.flatnonzero(occurs) + low).astype(values.dtype)
    distinct, labels[valid] = np.unique(present, return_inverse=True)
    return labels, distinct


def _hashed(values: NDArray[Any]) -> tuple[Labels, NDArray[Any]]:
    """Number Python objects, of which only the distinct are compared."""
    items = values.ravel().tolist()
    numbers = dict.fromkeys(items, -1)
    try:
        distinct = sorted(filter(_is_present, numbers))
    except TypeError as error:
        raise TypeError(f"Keys must be sortable, so of one kind: {error}.") from None
    numbers.update(zip(distinct, range(len(distinct)), strict=True))
    labels = np.fromiter(map(numbers.__getitem__, items), np.int64, len(items))
    return labels.reshape(values.shape), np.fromiter(distinct, object, len(distinct))


def _is_present(item: Any) -> bool:
    """NaN and NaT are unequal to themselves, and pandas's NA gives itself for an answer."""
    is_same = item == item
    return item is not None and isinstance(is_same, bool | np.bool_) and bool(is_same)
