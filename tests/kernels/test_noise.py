import math
import struct

import numpy as np
import pytest
from scipy import stats

import fastgrad as fg
from fastgrad.backend.noise import KEY_BYTES, noised
from fastgrad.kernels import interface, reference
from fastgrad.kernels.interface import noise as constants
from tests.support import assert_close, assert_equal, get, put

KEY = bytes(range(KEY_BYTES))
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])

# The counter, the key and the result, from the known answers that ship with Random123.
PUBLISHED = [
    [int(word, 16) for word in line.split()]
    for line in """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
""".strip().splitlines()
]


def normals(size, dtype=np.float64, key=KEY):
    return get(noised(put(np.zeros(size, dtype)), key, 1.0))


def key_for(counter, key, position=0):
    """Return the key of a stream that has this counter at block `position`."""
    first = (counter[0] + (counter[1] << 32) - position) % 2**64
    return struct.pack("<2IQ2I", *key, first, *counter[2:])


def counter_that_gives(words):
    """Run Philox backwards, under the key 0."""
    a, b, c, d = words
    inverses = [pow(multiplier, -1, 2**32) for multiplier in constants.PHILOX_MULTIPLIERS]
    for i in reversed(range(constants.PHILOX_ROUNDS)):
        keys = [i * step % 2**32 for step in constants.PHILOX_KEY_STEPS]
        old_a, old_c = d * inverses[0] % 2**32, b * inverses[1] % 2**32
        left, right = np.array([old_a, old_c], object) * constants.PHILOX_MULTIPLIERS
        a, b, c, d = old_a, a ^ right >> 32 ^ keys[0], old_c, c ^ left >> 32 ^ keys[1]
    return a, b, c, d


def box_muller(words):
    u, t = (2 * (high << 32 | low) + 1 for high, low in (words[:2], words[2:]))
    radius = math.sqrt(-2 * (math.log(u / 2**65) if u < 2**64 else math.log1p((u - 2**65) / 2**65)))
    return radius * np.array([math.cos(math.tau * t / 2**65), math.sin(math.tau * t / 2**65)])


def assert_pairs_close(actual, expected):
    """An error is measured against the pair's radius."""
    radii = np.hypot(*expected.reshape(-1, 2).T).repeat(2)
    assert np.max(abs(actual - expected) / radii) < 8 * np.finfo(actual.dtype).eps


@pytest.mark.parametrize("vector", PUBLISHED)
def test_the_reference_gives_the_published_words(vector):
    words = reference.noise.philox(np.array(vector[:4], np.uint64)[:, None], vector[4:6])
    assert np.concatenate(words).tolist() == vector[6:]


@both_dtypes
@pytest.mark.parametrize("position", [0, 21])
@pytest.mark.parametrize("vector", PUBLISHED)
def test_the_noise_comes_from_the_published_words(vector, position, dtype):
    drawn = normals(2 * position + 2, dtype, key_for(vector[:4], vector[4:6], position))
    assert_pairs_close(drawn[-2:], box_muller(vector[6:]))


@both_dtypes
@pytest.mark.parametrize("turn", [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 3 * 2**30, 2**32 - 1])
@pytest.mark.parametrize("high", [0, 1, 2**31 - 1, 2**31, 2**32 - 300, 2**32 - 1])
def test_the_ends_of_the_radius_and_the_angle_are_precise(high, turn, dtype):
    words = high, 0, turn, 0
    drawn = normals(2, dtype, key_for(counter_that_gives(words), (0, 0)))
    assert_pairs_close(drawn, box_muller(words))


@both_dtypes
def test_the_radius_runs_from_zero_to_beyond_nine(dtype):
    least, most = (
        normals(2, dtype, key_for(counter_that_gives((word, word, 0, 0)), (0, 0)))
        for word in (2**32 - 1, 0)
    )
    assert 0 <= least[0] < 1e-9
    assert most[0] == pytest.approx(9.4926, abs=1e-4)


@both_dtypes
def test_every_backend_and_dtype_draws_the_same_stream(dtype):
    expected = np.zeros(100_000)
    reference.add_noise(expected, interface.Stream(*struct.unpack("<3Q", KEY)), 1.0, 1.0)
    assert_pairs_close(normals(len(expected), dtype), expected)


@both_dtypes
@pytest.mark.parametrize("size", [0, 1, 2, 3, 15, 16, 17, 31, 32, 33, 1027, 2**14 + 1])
def test_it_adds_and_scales_in_place_and_leaves_the_neighbours(rng, dtype, size):
    values = rng.normal(size=size + 2).astype(dtype)
    memory = put(values)
    noised(memory[1:-1], KEY, 3.0, 0.25)
    values[1:-1] = (values[1:-1] + 3 * normals(size + 40)[:size]) / 4
    assert_close(memory, values, 0, 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_noise_follows_c_order_and_float16_is_widened(rng, shape):
    values = np.array(rng.normal(size=shape), np.float16, order="F")
    result = noised(put(values), KEY, 1.0)
    assert result.dtype == np.float32
    assert_close(result, values + normals(values.size).reshape(shape), 0, 1e-5)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    monkeypatch.setattr("fastgrad.kernels.threads._limit", None)
    monkeypatch.setattr("fastgrad.kernels.threads.SERIAL_BYTES", 1024)
    drawn = []
    for threads in (1, 2, 5):
        fg.set_num_threads(threads)
        drawn.append(normals(200_001, np.float32))
    assert_equal(drawn[1], drawn[0])
    assert_equal(drawn[2], drawn[0])


def test_the_draws_are_normal_and_independent():
    size = 1 << 20
    z = normals(size, np.float32).astype(np.float64)
    assert stats.kstest(z, "norm").pvalue > 1e-3
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.mean(z**power) - mean) < 4 * math.sqrt(variance / size)
    for limit in (3, 4):
        tail = stats.binomtest(int(np.sum(abs(z) > limit)), size, 2 * stats.norm.sf(limit))
        assert tail.pvalue > 1e-3
    others = [np.roll(z, lag) for lag in (1, 2, 16, 32, 1 << 14)]
    others += [normals(size, np.float32, KEY[:i] + b"\xff" + KEY[i + 1 :]) for i in (0, 7, 23)]
    for other in others:
        for power in (1, 2):
            assert abs(np.corrcoef(z**power, other**power)[0, 1]) < 4 / math.sqrt(size)
