"""The far ends of the CPU reducers: products out of range, their logarithm, and huge counts."""

import math

import numpy as np
import pytest

from fastgrad.backend import Hidden
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.launch.reduce import reduce
from tests.support import assert_close

pytestmark = pytest.mark.skipif(get_backend() != "cpu", reason="These are the Numba kernels' own.")


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("factors", "product"),
    [
        (np.arange(3000.0), 0),
        (np.tile([2.0**300, 2.0**-300], 1500), 1),
        (np.r_[5e-324, 2.0**1000, np.ones(2998)], 2.0**-74),
        (np.r_[-(2.0**-537), 2.0**-537, np.ones(2998)], -5e-324),
        (np.full(3000, -2.0), math.inf),
    ],
)
def test_no_lane_of_a_product_overflows_by_itself(factors, product, axis):
    values = np.stack([factors] * 2, 1 - axis)
    result = reduce("prod", values, values == values, (axis,)).values
    assert result.tolist() == [product] * 2


def test_the_logarithm_of_every_count():
    counts = np.arange(1, 1501)
    valid = np.arange(1500) < counts[:, None]
    result = reduce("logsumexp", np.zeros(valid.shape), valid, (1,)).values
    assert_close(result, np.log(counts), rtol=5e-16, atol=0)


def test_a_slice_of_more_entries_than_int32_can_count():
    ones = np.broadcast_to(np.ones(2**12, np.float32), (2**19 + 1, 2**12))
    total, count = reduce("sum", ones, Hidden.NAN, (0, 1), count=True)
    assert total == count == 2**31 + 2**12
