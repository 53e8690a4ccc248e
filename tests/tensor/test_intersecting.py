"""`fg.intersecting_masks`, and `filled` with a masked value."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastgrad as fg
from tests.support import CONVERSIONS, assert_equal, in_layout, raises_by_next_download

A, B = np.array([[1.0, 2, np.nan, np.nan]]), np.array([[3.0, np.nan, 5, np.nan]])


def leaf(values, layout="strided"):
    return in_layout(layout, values, values == values, requires_grad=True)


def assert_refused():
    with raises_by_next_download(ValueError, r"must match.*fg\.intersecting_masks\(\)"):
        leaf(A) * leaf(B)


@pytest.mark.parametrize("first", CONVERSIONS)
@pytest.mark.parametrize("second", CONVERSIONS)
def test_a_result_is_valid_where_both_operands_are(first, second):
    a, b = leaf(A, first), leaf(B, second)
    with fg.intersecting_masks():
        product = a * b
    assert product.to_numpy_ma().tolist() == [[3, None, None, None]]
    product.sum().backward()
    assert_equal([a.gradient(), b.gradient()], [[[3, 0, 0, 0]], [[1, 0, 0, 0]]])


def test_it_decorates_nests_and_ends_with_an_error():
    @fg.intersecting_masks()
    def total(depth):
        return (total(depth - 1) if depth else 0) + (leaf(A) + leaf(B)).sum().item()

    assert total(2) == 12
    assert_refused()
    with pytest.raises(ZeroDivisionError), fg.intersecting_masks():
        total(1 / 0)
    assert_refused()
    with pytest.raises(TypeError, match="intersecting_masks cannot decorate a generator"):
        fg.intersecting_masks()(lambda: (yield))


def test_other_threads_still_need_equal_masks():
    with fg.intersecting_masks(), ThreadPoolExecutor(1) as pool:
        pool.submit(assert_refused).result()


def test_a_write_still_cannot_change_a_mask():
    a = fg.masked_nan(A.copy())
    with fg.intersecting_masks(), pytest.raises(ValueError, match="mask never changes"):
        a += fg.masked_nan(B)


@pytest.mark.parametrize("layout", CONVERSIONS)
def test_filled_takes_a_masked_value_that_is_valid_where_it_is_used(layout):
    a, b = leaf(A[:, :3], layout), leaf(B[:, :3], layout)
    result = a.filled(b)
    assert (type(result), result.tolist()) == (fg.Tensor, [[1, 2, 5]])
    result.backward()
    assert_equal([a.gradient(), b.gradient()], [[[1, 1, 0]], [[0, 0, 1]]])
    assert a.filled(a.mean(1, keepdims=True)).tolist() == [[1, 2, 1.5]]
    for value in (leaf(B, layout), leaf(A, layout).mean(0)):
        with raises_by_next_download(ValueError, "hidden in some of the places"):
            leaf(A, layout).filled(value)
