"""The kernel against formed patches, which `test_windows` holds to NumPy."""

import pytest

from fastgrad.backend.launch.convolve import Direct, Unfolding
from fastgrad.backend.launch.windows import Slide, Windows
from tests.support import assert_equal, put

WINDOWS = {
    "dense": (Slide(9, 3, 1, 1, 1, 1), Slide(11, 2, 1, 2, 0, 3)),
    "strided": (Slide(9, 4, 2, 1, 3, 0), Slide(11, 2, 4, 2, 0, 0)),
    "in runs": (Slide(9, 3, 2, 1, 1, 1), Slide(11, 4, 1, 1, 2, 0)),
}


@pytest.mark.parametrize("slides", WINDOWS)
@pytest.mark.parametrize(
    ("dtype", "channels", "filters", "groups"),
    [
        ("f4", 1, 16, 1),
        ("f4", 19, 64, 1),
        ("f4", 6, 32, 1),
        ("f8", 3, 21, 1),
        ("f4", 21, 21, 21),
        ("f4", 32, 32, 32),
    ],
)
def test_products_are_those_of_formed_patches(rng, slides, dtype, channels, filters, groups):
    def draw(*shape):  # Small integers, so that sums are exact.
        return put(rng.integers(-3, 4, shape).astype(dtype))

    windows = Windows(WINDOWS[slides])
    x, grad = draw(3, *windows.image, channels), draw(3, *windows.shape, filters)
    weight = draw(filters, *(slide.taps for slide in windows.slides), channels // groups)
    for name, arguments in [
        ("forward", (x, weight, draw(filters))),
        ("input_gradient", (grad, weight)),
        ("weight_gradient", (x, grad)),
        ("image_gradients", (x, grad)),
    ]:
        results = (getattr(way(windows, groups), name)(*arguments) for way in (Direct, Unfolding))
        assert_equal(*(result.reshape(-1) for result in results))
