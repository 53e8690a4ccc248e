import numpy as np
import pytest

from fastgrad.per_sample.outer_product import outer
from tests.support import assert_close, assert_equal, put


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("batch", "height", "width"),
    [(1, 1, 1), (5, 3, 1), (3, 1, 7), (4, 9, 64), (2, 33, 1027), (3, 450, 784), (0, 2, 3)],
)
def test_outer_products_are_exact(rng, dtype, batch, height, width):
    left = rng.normal(size=(batch, 1, height)).astype(dtype)
    right = rng.normal(size=(batch, 1, width)).astype(dtype)
    result = outer(put(left), put(right))
    assert result.dtype == dtype
    assert_equal(result, left.swapaxes(1, 2) * right)


def test_factors_may_start_anywhere_in_memory(rng):
    left, right = rng.normal(size=(2, 33)).astype(np.float32)
    result = outer(put(left)[1:].reshape(2, 1, 16), put(right)[1:].reshape(2, 1, 16))
    assert_equal(result, left[1:].reshape(2, 16, 1) * right[1:].reshape(2, 1, 16))


def test_positions_within_a_sample_are_summed(rng):
    left, right = rng.normal(size=(3, 4, 5)), rng.normal(size=(3, 4, 2))
    assert_close(outer(put(left), put(right)), np.einsum("bti,btj->bij", left, right))
