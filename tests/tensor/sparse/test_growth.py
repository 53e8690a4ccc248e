"""Gradients that arrive a few rows at a time cost no more than those rows."""

from unittest import mock

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.autograd.node import Node
from fastgrad.nn.functional import embedding
from fastgrad.ops.sparse import Lookup
from fastgrad.tensor import gradients
from tests.support import assert_equal


@pytest.mark.parametrize("rows", [50, 10**5])
def test_row_sparse_gradients_are_added_up_in_linear_work_and_bounded_memory(rng, rows):
    table, expected = fg.zeros((rows, 2), requires_grad=True), np.zeros((rows, 2))
    total, sizes = gradients._RowSums.total, []

    def counted(sums):
        sizes.append(sum(len(numbers) for numbers, _ in sums._parts))
        return total(sums)

    with mock.patch.object(gradients._RowSums, "total", counted):
        for ids in rng.integers(rows, size=(100, 10)):
            embedding(ids, table, sparse=True).backward()
            np.add.at(expected, ids, 1)
        assert table.grad.layout == "sparse_coo"
    assert sum(sizes) <= 4 * 1000
    assert max(sizes) <= 2 * rows + 10
    assert_equal(table.gradient(), expected)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_reading_a_growing_gradient_changes_no_bit(rng, dtype):
    read, unread = (fg.zeros((30, 3), dtype, requires_grad=True) for _ in range(2))
    for ids in rng.integers(30, size=(20, 4)):
        seed = rng.normal(size=(4, 3))
        for table in (read, unread):
            embedding(ids, table, sparse=True).backward(seed)
        read.gradient()
    assert_equal(read.gradient(), unread.gradient())


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda table, held: held.values().mul_(100), [1, 1, 1, 2]),
        (lambda table, held: table.backward(), [2, 2, 2, 3]),
        (lambda table, held: setattr(table[:1], "grad", [[7.0]]), [7, 1, 1, 2]),
        (lambda table, held: setattr(table, "grad", held), [1, 1, 1, 1]),
    ],
)
def test_rows_that_wait_to_be_added_count_as_added(then, expected):
    table = fg.zeros((4, 1), requires_grad=True)
    embedding([0, 1, 2, 3], table, sparse=True).backward()
    held = table.grad
    embedding([3], table, sparse=True).backward()
    then(table, held)
    assert_equal(table.gradient()[:, 0], expected)


def test_a_computed_table_takes_rows_in_place():
    table = fg.tensor([[4.0], [0.0], [1.0]], requires_grad=True)
    rows = embedding([0, 2, 0, 1], table.sqrt(), sparse=True)
    rows[:3].sum().backward()
    assert_equal(table.grad, [[0.5], [0], [0.5]])


@pytest.mark.parametrize("masked", [False, True])
def test_a_loop_over_rows_makes_no_whole_gradient_for_each(masked):
    dense = np.tile([4.0, 0.0], (20, 100))
    leaf = fg.tensor(dense).to_sparse_csr()
    leaf = (fg.masked_tensor(leaf) if masked else leaf).requires_grad_()
    x = leaf.sqrt()
    loss = sum(x[i].sum() for i in range(1, 19)) + x[[3, 3]].sum()
    with (
        mock.patch.object(Lookup, "vjp", side_effect=AssertionError),
        mock.patch.object(Node, "zeros", autospec=True, side_effect=Node.zeros) as zeros,
    ):
        loss.backward()
    assert sum(call.args[0].shape == (x.nnz,) for call in zeros.call_args_list) <= 2
    assert_equal(leaf.gradient(), dense / 16 * np.c_[[0, 1, 1, 3, *[1] * 15, 0]])


def test_second_derivatives_through_one_row_of_many():
    x = fg.ones((20, 100)).to_sparse_csr()

    def cubes(values):
        return (x.with_values(values)[2] ** 3).sum()

    curvature = fg.grad(lambda values: fg.grad(cubes)(values).sum())(x.values())
    assert_equal(curvature, 6.0 * (np.arange(2000) // 100 == 2))
