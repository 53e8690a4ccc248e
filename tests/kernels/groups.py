"""Partitions that take the sparse kernels through each of their loops."""

import numpy as np

from fastgrad.backend.sparse.partition import Partition
from tests.support import put

# The lengths of the groups.
LENGTHS = {
    "ragged": [0, 1, 0, 0, *range(70), 16, 0, 130, 1100, 2, 0],
    "one entry": [1],
    "one long group": [3, 0, 40_001, 0, 0, 5],
    "mostly empty": [0] * 9000 + [2, 40] + [0] * 9000,
}


def labels_of(rng, lengths, is_sorted):
    labels = np.repeat(np.arange(len(lengths)), lengths)
    return labels if is_sorted else rng.permutation(labels)


def partition_of(labels, count, is_sorted, dtype=np.int32):
    """Return a partition whose labels and order have `dtype`, however few they are."""
    partition = Partition(count, put(labels), is_sorted=is_sorted)
    partition.labels = partition.labels.astype(dtype)
    if dtype == np.int64 and not partition.is_sorted:
        partition._sorting = partition.offsets, partition.order.astype(dtype)
    return partition
