"""Products with one sparse matrix against sums over its entries."""

import numpy as np
import pytest

from fastgrad.backend.sparse.products import sampled_product, sparse_product
from tests.kernels.groups import LENGTHS, labels_of, partition_of
from tests.support import assert_close, assert_equal, put

COLUMNS = 23

# The rows' lengths, whether they are sorted, the dense width, the dtype, and that of the indices.
CASES = [
    *[(name, order, 20, np.float32, np.int32) for name in LENGTHS for order in (True, False)],
    *[("ragged", True, width, np.float32, np.int32) for width in (1, 3, 16, 32, 64, 150)],
    ("one long group", False, 1, np.float64, np.int64),
    ("ragged", True, 37, np.float64, np.int64),
    ("ragged", False, 5, np.int64, np.int32),
]


def entries(rng, name, is_sorted, index):
    """Return each entry's row and column, and the partitions by them."""
    count, rows = len(LENGTHS[name]), labels_of(rng, LENGTHS[name], is_sorted)
    columns = rng.integers(COLUMNS, size=len(rows))
    by_row = partition_of(rows, count, is_sorted, index)
    return rows, columns, by_row, partition_of(columns, COLUMNS, False, index)


def numbers(rng, shape, dtype):
    """Return whole numbers, whose sums are exact in any order; as int64 they wrap."""
    limit = 2**40 if dtype == np.int64 else 9
    return rng.integers(-limit, limit, shape).astype(dtype)


@pytest.mark.parametrize(("name", "is_sorted", "width", "dtype", "index"), CASES, ids=str)
def test_sampled_product(rng, name, is_sorted, width, dtype, index):
    rows, columns, by_row, by_column = entries(rng, name, is_sorted, index)
    left, right = (numbers(rng, (count, width), dtype) for count in (by_row.count, COLUMNS))
    result = sampled_product(put(left), by_row, put(right), by_column)
    assert result.dtype == dtype
    assert_equal(result, (left[rows] * right[columns]).sum(1))


@pytest.mark.parametrize(("name", "is_sorted", "width", "dtype", "index"), CASES, ids=str)
def test_sparse_product(rng, name, is_sorted, width, dtype, index):
    rows, columns, by_row, by_column = entries(rng, name, is_sorted, index)
    values, dense = numbers(rng, len(rows), dtype), numbers(rng, (COLUMNS, width), dtype)
    want = np.zeros((by_row.count, width), dtype)
    np.add.at(want, rows, values[:, None] * dense[columns])
    result = sparse_product(put(values), by_row, put(dense), by_column)
    assert result.dtype == dtype
    assert_equal(result, want)


@pytest.mark.parametrize("width", [3, 20])
def test_a_row_that_no_entry_reads_may_hold_nan(rng, width):
    dense = rng.standard_normal((5, width), np.float32)
    dense[1::2] = np.nan
    rows, columns = np.array([0, 0, 2, 4]), np.array([2, 4, 0, 2])
    partitions = partition_of(rows, 5, True), partition_of(columns, 5, False)
    sampled = sampled_product(put(dense), partitions[0], put(dense), partitions[1])
    assert_close(sampled, (dense[rows] * dense[columns]).sum(1), 1e-5, 1e-5)
    summed = sparse_product(put(np.ones(4, np.float32)), partitions[0], put(dense), partitions[1])
    zeros = np.zeros(width)
    assert_close(summed, np.stack([dense[2] + dense[4], zeros, dense[0], zeros, dense[2]]), 1e-6)
