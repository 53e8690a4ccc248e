"""Moving entries and their indices from one layout to another."""

import numpy as np

from ..interface import Array


def take(values: Array, indices: Array, out: Array) -> None:
    out[:] = values[indices]


def put(values: Array, indices: Array, out: Array) -> None:
    out[indices] = values


def expand(offsets: Array, labels: Array) -> None:
    labels[:] = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def sort_labels(labels: Array, offsets: Array, order: Array) -> None:
    order[:] = np.argsort(labels, kind="stable")
    offsets[:] = np.searchsorted(labels[order], np.arange(len(offsets)))


@np.errstate(all="ignore")
def sum_rows(values: Array, labels: Array, count: int) -> tuple[Array, Array]:
    distinct, places = np.unique(labels, return_inverse=True)
    sums = np.zeros((len(distinct), values.shape[1]))
    np.add.at(sums, places, values)
    return distinct, sums.astype(values.dtype)


def compress(mask: Array, offsets: Array, columns: Array) -> None:
    columns[:] = mask.nonzero()[1]
