"""Running sums, on the backend's own kernel."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.launch.scan import cumsum
from fastgrad.kernels import threads
from tests.support import assert_close, assert_equal, get, put

floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])
directions = pytest.mark.parametrize("reverse", [False, True])
# One sum or many, whole or in pieces, along rows and down columns, with every kind of remainder.
SHAPES = [(1, 1, 1), (1, 20_011, 1), (3, 8001, 1), (9, 37, 1), (1, 3001, 3), (2, 130, 70)]
SHAPES += [(1, 5, 2100), (9, 4, 17)]


def down_the_middle(x, reverse):
    return get(cumsum(put(x).transpose(0, 2, 1), reverse)).transpose(0, 2, 1)


@floats
@directions
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_whole_numbers_sum_exactly(rng, shape, reverse, dtype):
    x, step = rng.integers(-99, 100, shape).astype(dtype), -1 if reverse else 1
    result = down_the_middle(x, reverse)
    assert result.dtype == dtype
    assert_equal(result, x[:, ::step].cumsum(1)[:, ::step])


@floats
@pytest.mark.parametrize("columns", [1, 2])
def test_long_sums_are_at_least_as_accurate_as_numpys(dtype, columns):
    x = np.full((1, 50_000, columns), 0.1, dtype)
    exact = np.arange(1, 50_001)[:, None] * x.astype(float)
    error = abs(down_the_middle(x, False) - exact)
    assert error.max() <= abs(x.cumsum(1) - exact).max()
    if dtype == np.float32:
        assert (error <= np.spacing(exact.astype(dtype))).all()


@pytest.mark.skipif(get_backend() == "cuda", reason="a GPU joins its pieces in a tree")
@pytest.mark.parametrize("shape", [(1, 400_001, 1), (50, 9000, 1), (1, 5000, 90), (1, 300, 1500)])
def test_any_threads_give_the_same_bits_and_a_zero_changes_no_sum(rng, shape, monkeypatch):
    x, results = rng.random(shape) * (rng.random(shape) < 0.5), []
    for count in (1, 2, 5):
        monkeypatch.setattr(threads, "threads_for", lambda nbytes, count=count: count)
        results.append(down_the_middle(x, False))
        assert_equal(results[-1], results[0])
    assert_equal(np.sign(np.diff(results[0], axis=1)), np.sign(x[:, 1:]))


@floats
@directions
@pytest.mark.parametrize("columns", [1, 3])
def test_special_values_reach_only_later_sums(dtype, reverse, columns):
    x, step = np.full((3, 9000, columns), -0.0, dtype), -1 if reverse else 1
    x[0, 4500], x[1, 4500] = np.nan, 1
    for special in (1, np.inf):
        x[2, 4500] = special
        result, wanted = down_the_middle(x, reverse), x[:, ::step].cumsum(1)[:, ::step]
        assert_equal(result, wanted)
        assert_equal(np.signbit(result[1:]), np.signbit(wanted[1:]))


@pytest.mark.skipif(get_backend() == "cuda", reason="a device flags nothing")
@floats
@pytest.mark.parametrize("shape", [(9000,), (9000, 3)])
def test_an_overflow_is_reported_unless_it_is_hidden(dtype, shape):
    x = np.zeros(shape, dtype)
    x[[10, 5000, 5001]] = np.finfo(dtype).max
    x[5001] *= -1
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert np.isinf(get(fg.cumsum(x, 0))[5000:]).all()
    assert_equal(fg.masked_tensor(x, x <= 0).cumsum(0)[-1].filled(0), x[5001])


@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_any_strides_are_taken_forward_and_backward(rng, axis):
    x = rng.normal(size=(6, 14, 9)).transpose(2, 0, 1)[:, ::-1, ::2]
    leaf, wanted = fg.tensor(x, requires_grad=True), x.cumsum(axis)
    result, seed = leaf.cumsum(axis), rng.normal(size=wanted.shape)
    assert_close(result, wanted)
    assert cumsum(put(x)).strides == put(x).strides
    assert_close(cumsum(put(x)[::-2]), x[::-2].cumsum(-1))
    result.backward(seed)
    assert_close(leaf.grad, np.flip(np.flip(seed, axis).cumsum(axis), axis).reshape(x.shape))
