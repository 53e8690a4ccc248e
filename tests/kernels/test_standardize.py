import itertools

import numpy as np
import pytest

from fastgrad.backend.launch.norms import Norm, standardize, standardize_gradient
from tests.support import assert_close, assert_equal, get, put

# Samples, groups, the channels of a group, and pixels.
SIZES = [(1, 1, 1, 1), (300, 1, 5, 1), (7, 1, 16, 1), (40, 1, 517, 1), (2, 1, 20001, 1)]
SIZES += [(70, 9, 2, 1), (3, 19, 1, 40), (7, 5, 4, 9), (2, 3, 8, 33), (5, 7, 3, 6), (2, 2, 35, 4)]
SIZES += [(3, 9, 4, 20), (2, 2, 32, 3), (2, 37, 1, 5), (2, 3, 16, 4)]


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_groups_and_their_gradients_are_right_to_rounding(
    rng, sizes, dtype, centred, channels_last
):
    # With few bits the mean is the same in any order, whose rounding a small variance magnifies.
    x, grad = np.round(rng.normal(3, 2, (2, *sizes)) * 1024) / 1024
    weight, bias = np.round(rng.normal(size=(2, *sizes[1:3], 1)) * 8) / 8

    def mean(values):
        return values.mean((2, 3), keepdims=True)

    def merged(values):
        return values.reshape(*values.shape[:-3], -1, values.shape[-1])

    def given(values):
        values = merged(values).astype(dtype)
        return put(values.mT.copy()).swapaxes(-1, -2) if channels_last else put(values)

    deviations, g = x - centred * mean(x), grad * weight
    scale = (mean(deviations**2) + 0.01) ** -0.5
    y, tolerance = deviations * scale, 16 * np.finfo(dtype).eps
    arguments = Norm(sizes[1], 0.01, centred), merged(weight).shape, given(x), given(weight)
    result = standardize(*arguments, given(bias))
    assert result.dtype == dtype
    assert_close(result, merged(y * weight + bias), tolerance, tolerance)

    part, *sums = standardize_gradient(*arguments, given(grad))
    expected = scale * (g - centred * mean(g) - y * mean(g * y))
    assert_close(part, merged(expected), tolerance, 8 * tolerance)
    for found, terms in zip(sums, (merged(grad * y), merged(grad)), strict=True):
        bound = tolerance * abs(terms).sum((0, 2)).max()
        assert_close(get(found).sum((0, 2), float), terms.sum((0, 2)), 0, bound)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(
    ("pixels", "groups", "width"), [(1, 1, 70), (1, 8, 4), (600, 5, 4), (60, 9, 4)]
)
def test_float32_is_right_far_from_zero_and_at_any_scale(rng, centred, pixels, groups, width):
    # The entries stay above the subnormals, which CuPy flushes to zero.
    offsets, scales = [0, 1e3, -1e6, 2e7], [1e-30, 1e-22, 1e-6, 1, 1e6, 1e18, 1e30]
    cases = np.array(list(itertools.product(offsets, scales, scales)))
    spreads = cases[:, 1] * (1 if centred else 1 + abs(cases[:, 0]))
    cases = cases[abs(np.log10(cases[:, 2] / spreads)) < 31]  # So must the gradient.
    offset, scale, steepness = cases.T[..., None, None, None]
    x, grad = rng.normal(size=(2, len(cases), groups, width, pixels))
    x[:, :, 0, 0], x[:, :, 1, 0] = 4, -4  # Rounding then leaves no group constant.
    x, grad = np.float32((x + offset) * scale), np.float32(grad * steepness)

    def mean(values):
        return values.mean((2, 3), float, keepdims=True)

    def given(values):
        return put(values.reshape(len(x), -1, pixels).mT.copy()).swapaxes(1, 2)

    deviations = x - centred * mean(x)
    gain = mean(deviations**2) ** -0.5
    y, tolerance = deviations * gain, 16 * np.finfo("f4").eps
    arguments = Norm(groups, 0.0, centred), (groups * width, 1), given(x), 1
    assert_close(get(standardize(*arguments, 0)).reshape(x.shape), y, tolerance, tolerance)
    part = get(standardize_gradient(*arguments, given(grad))[0]).reshape(x.shape)
    expected = (grad - centred * mean(grad) - y * mean(grad * y)) / steepness
    assert_close(part / (gain * steepness), expected, tolerance, tolerance)


def test_the_error_does_not_grow_with_a_group():
    x = np.tile(np.float32([0.1, 0.7, 0.3]), (1, 1 << 16))  # Roundings that all lean one way.
    expected = (x - x.mean(dtype=float)) / x.std(dtype=float)
    assert_close(standardize(Norm(1, 0.0, True), x.shape[1:], put(x), 1, 0), expected, 0, 1e-6)


def test_huge_values_do_not_overflow_and_nan_stays_in_its_group():
    x = put(np.float32([[3e38, -3e38, 1, np.nan, 0, 2]] * 2))
    assert_close(
        standardize(Norm(3, 0.0, True), (6,), x, 1, 0), [[1, -1, np.nan, np.nan, -1, 1]] * 2
    )


def test_the_number_of_threads_changes_no_bit(rng, monkeypatch):
    monkeypatch.setattr("fastgrad.kernels.threads.SERIAL_BYTES", 1024)
    x, grad = (put(values) for values in rng.standard_normal((2, 200, 300), np.float32))
    found = []
    for threads in (1, 3):
        monkeypatch.setattr("fastgrad.kernels.threads._limit", threads)
        found.append(standardize_gradient(Norm(1, 0.1, True), (300,), x, 1, grad))
    for first, second in zip(*found, strict=True):
        assert_equal(first, get(second))
