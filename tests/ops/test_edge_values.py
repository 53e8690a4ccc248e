"""Values and gradients at ties, zeros and extremes, where finite differences say nothing."""

import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal, raises_by_next_download

inf, nan = np.inf, np.nan


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (fg.max, [1, 3, 3], [0, 0.5, 0.5]),
        (fg.min, [1, 1, 1, 1], [0.25] * 4),
        (fg.max, [1, nan, 3], [0, 1, 0]),
        (lambda x: fg.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: fg.fmin(x, nan), [0, 1], [1, 1]),
        (lambda x: fg.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (fg.relu, [-1, 0, 1], [0, 0, 1]),
        (lambda x: fg.sqrt(fg.relu(x)), [-1, 4], [0, 0.25]),
        (fg.abs, [-1, 0, 1], [-1, 0, 1]),
        (fg.prod, [2, 0, 3], [0, 6, 0]),
        (fg.prod, [0, 0, 3], [0, 0, 0]),
        (fg.cumprod, [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        (fg.std, [5, 5], [0, 0]),
        (fg.norm, [0, 0], [0, 0]),
        (lambda x: fg.hypot(x, 0), [0, -2], [0, -1]),
        (lambda x: x**0, [0, 2], [0, 0]),
        (lambda x: 0**x, [0, 2], [0, 0]),
        (lambda x: np.int8(3) ** x, [1], [3 * np.log(3)]),
        (fg.sinc, [0], [0]),
        (fg.sqrt, [0], [inf]),
        (fg.expm1, [-50], [np.exp(-50)]),
        (lambda x: fg.fmod(1.0, x), [0.1], [-9]),
        (lambda x: fg.logaddexp(x, -inf), [-inf, 1e300], [0.5, 1]),
        (fg.logsumexp, [1e4, 1e4, -inf], [0.5, 0.5, 0]),
        (fg.nan_to_num, [nan, inf, 1], [0, 0, 1]),
        (fg.median, [1, nan, 3], [0, 1, 0]),
        (fg.median, [4, 1, 9, 2], [0.5, 0, 0, 0.5]),
    ],
)
def test_gradient(function, x, expected):
    x = fg.tensor(x, float, requires_grad=True)
    function(x).backward()
    assert_close(x.grad, expected, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_million_float32_tenths_sum_accurately_along_either_axis(axis):
    x = fg.full((10**6, 2) if axis == 0 else (2, 10**6), 0.1, np.float32)
    assert_equal(x.mean(axis), np.float32([0.1, 0.1]))
    assert_equal(x.std(axis), [0, 0])


def test_float16_gradients_survive_counts_beyond_its_range():
    x = fg.ones(70_000, np.float16, requires_grad=True)
    x.mean().backward(7000)
    assert_equal(x.grad, np.full(70_000, 0.1, np.float16))


def test_softmax_does_not_overflow():
    assert_close(fg.softmax([1e4, 1e4 + np.log(3), -inf]), [0.25, 0.75, 0])
    assert_close(fg.log_softmax([1e4, 0.0]), [0, -1e4])
    assert_equal(fg.logsumexp([[-inf, -inf], [inf, 0]], 1), [-inf, inf])


def test_nan_propagates_through_order_statistics():
    x = fg.tensor([1, nan, 2, 3])
    assert_equal(fg.stack([x.max(), x.min(), x.median(), x.quantile(0.1)]), [nan] * 4)
    assert x.argmax() == 1


def test_empty_reductions():
    x = fg.zeros((2, 0), requires_grad=True)
    assert_equal(fg.stack([x.sum(1), x.prod(1), x.norm(1)]), [[0, 0], [1, 1], [0, 0]])
    assert_equal(x.logsumexp(1), [-inf, -inf])
    assert_equal(x.mean(1), [nan, nan])
    (x.sum() + x.prod() + x.softmax().sum()).backward()
    assert x.grad.shape == (2, 0)
    with pytest.raises(ValueError, match="zero-size"):
        x.max(1)


@pytest.mark.parametrize(("dtype", "offset"), [("f2", 1500), ("f4", 1e7), ("f8", 2.0**52)])
@pytest.mark.parametrize("mask", [lambda x: x, fg.masked_nan])
def test_the_gradient_of_var_does_not_cancel(dtype, offset, mask):
    x = fg.tensor(offset + np.array([0, 1, 1]), dtype, requires_grad=True)
    mask(x).var().backward()
    assert_close(x.gradient(), np.array([-4, 2, 2]) / 9, rtol=4 * np.finfo(dtype).eps)


def test_float16_products_and_repeated_indices_accumulate_wide():
    x = fg.tensor([256, 256, 2**-8, 2**-8], np.float16, requires_grad=True)
    assert_equal(x.prod(), 1)
    x.prod().backward()
    assert_equal(x.grad, [2**-8, 2**-8, 256, 256])
    x.grad = None
    x[np.zeros(5000, int)].backward()
    assert_equal(x.grad, [5000, 0, 0, 0])


def test_cumprods_gradient_survives_partial_products_that_overflow():
    x = np.float32([1, 1e-20, 1e-10, 1e30, 1e10, 1e-10, 1])
    assert_close(fg.grad(lambda x: x.cumprod()[-1])(x), 1 / x, rtol=1e-6, atol=0)
    gradient = fg.grad(lambda x: x.cumprod().sum())(np.array([1.0, 0] + [2] * 3000))
    assert gradient[:3].tolist() == [1, np.inf, 0]


def test_an_integers_negative_power_is_refused():
    with raises_by_next_download(ValueError, "negative integer powers"):
        fg.tensor([2, 2]) ** fg.tensor([1, -1])
