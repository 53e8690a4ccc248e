import numpy as np
import pytest

from fastgrad.backend.launch.windows import Slide, Windows
from tests.support import assert_equal, put

PADDING = [(0, 0), (1, 2), (1, 0), (0, 0)]


@pytest.fixture(
    params=[("f4", 1), ("f4", 8), ("f4", 16), ("f4", 37), ("f8", 37)], ids=lambda case: str(case)
)
def images(request, rng):
    """Small integers, so that sums are exact and maxima tie."""
    dtype, channels = request.param
    return rng.integers(-4, 5, (3, 7, 5, channels)).astype(dtype)


@pytest.fixture
def windows():
    return Windows((Slide(7, 2, 2, 2, *PADDING[1]), Slide(5, 3, 1, 1, *PADDING[2])))


def taps_of(images, fill):
    """Return what the windows see, as (B, rows, columns, taps, channels)."""
    padded = np.pad(images, PADDING, constant_values=fill)
    seen = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, :, :, ::2]
    return seen.reshape(*seen.shape[:4], -1).swapaxes(3, 4)


PIXELS = taps_of(np.arange(35).reshape(1, 7, 5, 1), -1)


def added_up(values, pixels):
    total = np.zeros((len(values), 36, values.shape[-1]))  # The last pixel takes the padding.
    samples, *_, channels = np.indices(values.shape, sparse=True)
    np.add.at(total, (samples, pixels, channels), values)
    return total[:, :35].reshape(len(values), 7, 5, -1)


def test_patches_and_their_gradient(windows, images):
    taps = taps_of(images, 0)
    patches = windows.patches(put(images))
    assert_equal(patches.reshape(taps.shape), taps)
    assert_equal(windows.fold(patches), added_up(taps, PIXELS))


def test_sums_and_their_gradient(windows, images):
    sums, taps = windows.sum(put(images)), taps_of(images, 0)
    assert_equal(sums, taps.sum(3))
    spread = np.broadcast_to(taps.sum(3, keepdims=True), taps.shape)
    assert_equal(windows.spread(sums), added_up(spread, PIXELS))


def test_maxima_and_their_gradient(windows, images):
    images[0, 3, 2] = np.nan
    taps = taps_of(images, -np.inf)
    first = np.take_along_axis(PIXELS, taps.argmax(3, keepdims=True), 3)[:, :, :, 0]
    maxima, winners = windows.max(put(images))
    assert_equal(maxima, taps.max(3))
    assert_equal(winners, first)
    assert_equal(windows.spread(maxima, winners), added_up(taps.max(3), first))


def test_a_window_of_minus_infinity_is_won_by_its_first_pixel(windows):
    winners = windows.max(put(np.full((1, 7, 5, 1), -np.inf, "f4")))[1]
    assert_equal(winners, np.where(PIXELS < 0, 99, PIXELS).min(3))


def test_an_image_that_threads_share(rng):
    images = rng.integers(9, size=(2, 9001, 16)).astype("f4")
    sums = Windows((Slide(9001, 2, 1, 1, 0, 0),)).sum(put(images))
    assert_equal(sums, images[:, 1:] + images[:, :-1])


def test_an_image_with_too_many_pixels_to_number_is_refused():
    with pytest.raises(ValueError, match="tiles"):
        Windows((Slide(1 << 16, 1, 1, 1, 0, 0),) * 2)
