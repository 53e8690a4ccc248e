import numpy as np
import pytest

from fastgrad.backend.launch.dropout import dropout
from tests.support import assert_equal, get, put


def splitmix64(state, count):
    for _ in range(count):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_the_oracle_gives_splitmix64s_known_outputs():
    assert list(splitmix64(1234567, 2)) == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("key", "size"), [(0, 1), (2**64 - 1, 37), (2**63 + 5, 20003)])
def test_the_draws_are_splitmix64s(rng, dtype, key, size):
    x, kept = rng.normal(size=size).astype(dtype), [z >= 3 << 62 for z in splitmix64(key, size)]
    assert_equal(dropout(put(x), key, 0.75), np.where(kept, 4 * x, 0))


def test_a_zeroed_entry_may_hold_anything():
    result = get(dropout(put(np.full(100, np.nan, np.float32)), 1, 0.5))
    assert_equal(result == 0, [z < 1 << 63 for z in splitmix64(1, 100)])
