"""Ties, masks, overlaps and zeros: where a routine's gradient could be wrong in silence."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from tests.support import assert_close, assert_equal, assert_per_sample, values_and_mask


def test_ties_in_a_sort_keep_their_order(rng):
    values = rng.integers(0, 3, 200).astype(float)
    gradient = fg.grad(lambda x: np.sort(x) @ np.arange(200.0))(values)
    assert_equal(gradient, np.argsort(np.argsort(values, kind="stable")))
    assert_equal(fg.hessian(lambda x: (np.sort(x) ** 2).sum())(np.ones(3)), 2 * np.eye(3))


def test_a_nan_that_is_sorted_out_of_sight_is_dropped():
    with np.errstate(invalid="ignore"):
        gradient = fg.grad(lambda x: np.sort(np.sqrt(x))[:2].sum())(np.array([4.0, -1, 1, 9]))
    assert_equal(gradient, [0.25, 0, 0.5, 0])


def test_a_masked_sort_puts_nan_and_then_the_hidden_entries_last():
    x = fg.masked_tensor([np.nan, -5, np.inf, 2, 0, -1], [True, False, True, True, False, True])
    values, valid = values_and_mask(np.sort(x))
    assert_equal(values, [-1, 2, np.inf, np.nan, 0, 0])
    assert_equal(valid, np.arange(6) < 4)
    assert_equal(x.argsort(), [5, 3, 2, 0, 1, 4])
    assert_equal(x.nonzero()[0], [0, 2, 3, 5])
    with pytest.raises(ValueError, match="mask never changes"):
        x.sort()


def test_a_masked_difference_needs_both_neighbours():
    values, valid = values_and_mask(np.diff(fg.masked_nan([1, 3, np.nan, 4, 9])))
    assert_equal(values, [2, 0, 0, 5])
    assert_equal(valid, [True, False, False, True])


@given(st.data())
def test_overlapping_windows_add_up(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=3, unique=True))
    widths = [data.draw(st.integers(1, shape[axis])) for axis in axes]
    steps = st.sampled_from([slice(None, None, step) for step in (1, 1, 2, -1, 3)])
    key = tuple(data.draw(steps) for _ in (*shape, *axes))
    order = data.draw(st.permutations(range(len(key))))

    def windows(x):
        return sliding_window_view(x, widths, axes)[key].transpose(order)

    places = windows(np.arange(np.prod(shape)).reshape(shape))
    weights = np.arange(1.0, places.size + 1).reshape(places.shape)
    expected = np.bincount(places.ravel(), weights.ravel(), np.prod(shape)).reshape(shape)
    # The root of zero has an infinite slope, which only dropping keeps out of the result.
    x = fg.tensor(1.0 * (expected != 0), requires_grad=True)
    windows(2 * x.sqrt()).backward(weights)
    assert_equal(x.grad, expected)


def test_windows_are_read_only_and_follow_their_base():
    x = fg.tensor([1.0, 2, 3], requires_grad=True)
    y = +x
    windows = fg.sliding_window_view(y, 2)
    y[0] = 5 * x[2]
    assert_equal(windows, [[15, 2], [2, 3]])
    windows.sum().backward()
    assert_equal(x.grad, [0, 2, 6])
    with pytest.raises(ValueError, match="read-only"):
        windows[0, 0] = 1


def test_samples_may_be_windows_of_one_parameter(rng):
    x = fg.tensor(rng.normal(size=6), requires_grad=True)
    losses = np.sin(sliding_window_view(x, 3) @ np.arange(3.0))
    assert_per_sample(fg.per_sample_grads(losses, [x]), losses, [x])


@pytest.mark.parametrize("make", [np.tile, np.repeat, np.roll, np.pad])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_copy_can_be_written_to(make, count):
    x = fg.ones(1)
    make(x, count).fill(7)
    assert_equal(x, [1])


def test_a_border_passes_its_gradient_to_a_tracked_constant():
    assert fg.grad(lambda c: fg.pad(np.ones((2, 2)), 1, constant_values=c).sum())(0.5) == 12


def test_add_at_broadcasts_and_counts_every_repeat():
    x = fg.zeros((2, 2), np.int8)
    fg.add.at(x, [1, 1, 0], [1, 2])
    np.subtract.at(x, (0, 0), 3)
    assert_equal(x, [[-2, 2], [2, 4]])
    with pytest.raises(TypeError, match="bare array"):
        np.add.at(np.zeros(2), [0, 0], fg.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, [5, 9, 5]],
        np.s_[[0, 2, 0], [7, 7, 7]],
        np.s_[[[1], [1]], [3, -1, 3], 1],
        np.s_[1:, [4, 4], None, [0, 0]],
        np.s_[1, 2:4],
        np.s_[1, 2, 0],
    ],
    ids=str,
)
def test_add_at_in_a_large_tensor_touches_only_what_it_picks(rng, key):
    start, seed = rng.normal(size=(2, 3, 20_000, 2))
    values = fg.tensor(rng.normal(size=start[key].shape), requires_grad=True)
    leaf = fg.tensor(start, requires_grad=True)
    np.subtract.at(x := +leaf, key, values)
    np.subtract.at(start, key, values.numpy())
    assert_close(x, start)
    x.backward(seed)
    assert_equal(leaf.grad, seed)
    assert_close(values.grad, -seed[key])
    if fg.get_backend() != "cuda":
        plain = fg.tensor(start)
        assert peak_bytes(lambda: np.add.at(plain, key, 1.0)) < start.nbytes / 10


def test_add_at_in_a_large_tensor_has_per_sample_gradients(rng):
    w = fg.tensor(rng.normal(size=3), requires_grad=True)
    for key in np.s_[:, [5, 9, 5]], np.s_[np.arange(4)[:, None], [5, 9, 5]]:
        x = fg.ones((4, 30_000))
        np.add.at(x, key, rng.normal(size=(4, 3)) * w)
        losses = (x**2).sum(1)
        assert_per_sample(fg.per_sample_grads(losses, [w]), losses, [w])


def test_interp_has_the_slope_of_the_piece_and_none_outside():
    slopes = fg.grad(lambda x: np.interp(x, [0, 1, 3], [0, 2, 3]).sum())
    assert_close(slopes(np.array([-1, 0, 0.5, 1, 3, 4, np.inf])), [0, 2, 2, 0.5, 0.5, 0, 0])


@pytest.mark.parametrize(
    "call",
    [np.gradient, np.trapezoid, np.linalg.inv, lambda x: np.convolve(x[0], [1, 2])],
)
def test_a_function_with_no_meaning_for_a_mask_refuses_it(call):
    with pytest.raises(TypeError, match="filled"):
        call(fg.masked_nan([[1, np.nan], [2, 3]]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("num", [0, 1, 2, 7])
@pytest.mark.parametrize("endpoint", [True, False])
def test_linspace_between_tracked_ends_has_numpys_bits(dtype, num, endpoint):
    start = np.array([0.1, -3], dtype)
    expected = np.linspace(start, 0.7, num, endpoint, True, axis=-1)
    actual = np.linspace(fg.tensor(start, requires_grad=True), 0.7, num, endpoint, True, axis=-1)
    assert (actual[0].dtype, actual[0].requires_grad) == (dtype, True)
    assert_equal(actual[0], expected[0])
    assert_equal(actual[1], np.broadcast_to(expected[1], 2))


def test_a_running_logsumexp_has_no_common_scale():
    x = np.array([-np.inf, -np.inf, -2000, -2000, 0, 3000, 3000])
    assert_close(np.logaddexp.accumulate(fg.tensor(x)), np.logaddexp.accumulate(x))
    slopes = fg.grad(lambda x: np.logaddexp.accumulate(x)[2:].sum())
    assert_close(slopes(x), [0, 0, 1.5, 0.5, 1, 1.5, 0.5])
    assert np.isfinite(fg.jacobian(slopes)(x)).all()


@pytest.mark.parametrize("ufunc", [np.logaddexp, np.maximum, np.minimum])
def test_a_long_accumulation_skips_hidden_entries(rng, ufunc):
    x, valid = rng.normal(size=3001), rng.random(3001) < 0.7
    result = ufunc.accumulate(fg.masked_tensor(x, valid))
    assert_equal(result.get_mask(), valid)
    assert_close(result.filled(0)[valid], ufunc.accumulate(x[valid]))


def test_copysign_passes_a_gradient_to_the_size_alone():
    x, y = np.array([2.0, -2, 2, 0]), np.array([-0.0, -1, 0, 1])
    slopes = fg.grad(lambda x, y: np.copysign(x, y).sum(), (0, 1))(x, y)
    assert_equal(np.stack(slopes), [[-1, 1, 1, 0], [0, 0, 0, 0]])


def test_insert_does_not_round_a_gradient_away():
    with pytest.raises(TypeError, match="tracked values"):
        np.insert(np.arange(3), 0, fg.tensor(0.5, requires_grad=True))


def test_a_leading_zero_of_a_polynomial_keeps_its_gradient():
    slopes = fg.grad(lambda p: np.polyval(np.polymul(p, [1, 1]), 2))(np.array([0.0, 1]))
    assert_equal(slopes, [6, 3])


def test_the_diagonal_of_a_bare_array_takes_only_untracked_values():
    a, values = np.zeros((2, 2)), fg.tensor([1.0, 2], requires_grad=True)
    with pytest.raises(TypeError, match="gradient"):
        np.fill_diagonal(a, values)
    np.fill_diagonal(a, values.detach())
    assert_equal(a, np.diag([1, 2]))
