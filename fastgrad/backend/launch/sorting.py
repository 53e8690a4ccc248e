"""Stable sorting, with hidden entries last."""

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.portable import stable_argsort
from fastgrad.backend.launch.select import select


def sorting_order(values: Array, axis: int, valid: Array | None = None) -> Array:
    """Return the positions along `axis` in rising order of value. Ties keep their order."""
    if valid is not None:
        order = stable_argsort(select(valid, values), axis)
        hidden = ~np.take_along_axis(valid, order, axis)
        return np.take_along_axis(order, np.argsort(hidden, axis, kind="stable"), axis)
    if not on_device(values) and values.itemsize > 2:
        # NumPy's vectorised sorts are several times quicker, and without ties they are stable too.
        rising = np.sort(values, axis).swapaxes(axis, 0)
        if (rising[1:] > rising[:-1]).all():
            return np.argsort(values, axis)
    return stable_argsort(values, axis)


def sorted_labels(labels: Array, count: int) -> tuple[Array, Array]:
    """Return labels from `range(count)` in order, and where each came from, as int64.

    Repeats keep their own order.
    """
    labels, bits = labels.astype(np.int64, copy=False), len(labels).bit_length()
    if on_device(labels) or count.bit_length() + bits > 63:
        order = np.argsort(labels, kind="stable")  # A device queues this; the host does not wait.
        return labels[order], order
    keys = labels << bits | np.arange(len(labels))  # These sort ten times as fast.
    keys.sort()
    return keys >> bits, keys & (1 << bits) - 1
