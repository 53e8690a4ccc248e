"""Small cases with known answers, each a fault that masks are prone to."""

import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal, in_layout, layouts_for

nan = np.nan


@pytest.fixture(params=layouts_for(2))
def masked(request):
    """Make a leaf in each layout from nested lists, in which None is hidden."""

    def make(nested, hidden=999.0):
        values = np.array(nested, float)
        valid = ~np.isnan(values)
        return in_layout(request.param, np.where(valid, values, hidden), valid, requires_grad=True)

    return make


def leaf(values):
    return fg.tensor(values, float, requires_grad=True)


def listed(tensor):
    return tensor.to_numpy_ma().tolist()


def test_the_side_that_where_leaves_gives_no_nan():
    x = leaf([0, 4, 9])
    total = np.where(x > 0, np.sqrt(x), 0).sum()
    total.backward()
    assert total.item() == 5
    assert_close(x.grad, [0, 1 / 4, 1 / 6])


def test_a_nan_gradient_at_a_kept_entry_still_shows():
    x = leaf([0, 4])
    np.where([True, False], np.sqrt(x) ** 2, 0).sum().backward()
    assert_equal(x.grad, [nan, 0])


@pytest.mark.parametrize(
    "drop",
    [
        lambda errors, known: fg.as_masked_tensor(errors, known).mean(),
        lambda errors, known: fg.masked_nan(errors).mean(),
        lambda errors, known: errors[known].mean(),
        lambda errors, known: errors[::2].mean(),
        lambda errors, known: np.nanmean(errors),
        lambda errors, known: np.where(known, errors, 0).sum() / 2,
    ],
)
def test_a_missing_target_may_be_dropped_after_the_loss(drop):
    w, y = leaf(2), np.array([1, nan, 4])
    loss = drop((w * np.array([1, 2, 3]) - y) ** 2, ~np.isnan(y))
    loss.backward()
    assert (loss.item(), w.grad.item()) == (2.5, 7)


def test_a_missing_row_may_be_dropped_after_the_product():
    w = leaf([1, 1])
    total = fg.as_masked_tensor(
        np.array([[1, 2], [nan, nan], [3, 4]]) @ w, [True, False, True]
    ).sum()
    total.backward()
    assert total.item() == 10
    assert_equal(w.grad, [4, 6])


def test_a_dropped_row_passes_back_through_a_reduction(rng):
    x, y, w = rng.normal(size=(4, 3)), rng.normal(size=(4, 2)), rng.normal(size=(3, 2))
    y[2], rest = nan, [0, 1, 3]
    late = fg.grad(lambda w: fg.masked_nan(((x @ w - y) ** 2).sum(axis=1)).sum())(w)
    assert_close(late, 2 * x[rest].T @ (x[rest] @ w - y[rest]))


def test_average_counts_only_the_weights_of_valid_entries(masked):
    assert np.average(masked([1, None, 3]), weights=[1, 10, 3]).item() == 2.5


def test_softmax_of_an_empty_row(masked):
    x = masked([[0, np.log(3), None], [None] * 3])
    result = x.softmax(1)
    assert_close(result.filled(-1), [[0.25, 0.75, -1], [-1] * 3])
    result.to_dense()[0, 0].backward()
    assert_close(x.gradient(), [[0.1875, -0.1875, 0], [0, 0, 0]])


def test_std_of_equal_values_has_zero_gradient(masked):
    x = masked([5, 5, None])
    x.std().backward()
    assert (x.std().item(), x.gradient().tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize(("shape", "axis"), [((10**6, 2), 0), ((2, 10**6), 1)])
def test_a_million_float32_do_not_drift(shape, axis):
    x = fg.masked_nan(np.full(shape, 0.1, np.float32))
    mean, std = x.mean(axis), x.std(axis)
    assert mean.dtype == std.dtype == np.float32
    assert_equal(mean.filled(-1), np.float32([0.1, 0.1]))
    assert_equal(std.filled(-1), [0, 0])


def test_an_integer_sum_does_not_wrap():
    assert fg.masked_tensor(np.int32([2e9, 2e9]), [True, True]).sum().item() == 4 * 10**9


def test_concatenate_carries_the_mask(masked):
    a = masked([1, None, 3])
    assert np.concatenate([a, a]).sum().item() == 8


def test_a_quantile_counts_valid_entries(masked):
    assert np.quantile(masked([1, 2, 3, None, None]), 0.25).item() == 1.5


def test_a_product_skips_hidden_terms(masked):
    assert listed(masked([[1, None], [3, 4]]) @ np.ones((2, 2))) == [[1, 1], [7, 7]]


def test_a_valid_zero_is_not_hidden(masked):
    x = masked([[0, None, None, 2], [None, -4, None, 3]])
    assert listed(x.sum(0)) == [0, -4, None, 5]
    assert listed(x.max(0)) == [0, -4, None, 3]
    assert listed(x.prod(0)) == [0, -4, None, 6]


def test_prod_with_nan_hidden(masked):
    x = masked([[2, None, None], [None, 4, None]], hidden=nan)
    x.prod().backward()
    assert x.prod().item() == 8
    assert listed(x.grad) == [[4, None, None], [None, 2, None]]


@pytest.mark.parametrize("layout", layouts_for(1))
def test_where_joins_two_masks_without_overflow(layout):
    d = np.float32([-10, -5, 0, 90])
    mx = in_layout(layout, d, d < 0, np.ones(4, bool), requires_grad=True)
    my = in_layout(layout, np.ones(4, np.float32), d >= 0, requires_grad=True)
    np.where(d < 0, np.exp(mx), my).sum().backward()
    assert_close(mx.grad.filled(-1), [np.exp(-10), np.exp(-5), -1, -1], rtol=1e-6)
    assert listed(my.grad) == [None, None, 1, 1]
