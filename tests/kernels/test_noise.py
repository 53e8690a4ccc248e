import math
import struct

import numpy as np
import pytest
from scipy import stats

import fastgrad as fg
from fastgrad.backend.device.choice import kernels_for
from fastgrad.kernels import interface, reference
from fastgrad.privacy.noise import KEY_BYTES, noised
from tests.support import assert_close, assert_equal, get, put

KEY = bytes(range(KEY_BYTES))
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])

# The key, the block's number and its bytes: the first four vectors of RFC 8439, appendix A.1.
PUBLISHED = [
    (
        bytes(32),
        0,
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
        "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586",
    ),
    (
        bytes(32),
        1,
        "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
        "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f",
    ),
    (
        bytes(31) + b"\1",
        1,
        "3aeb5224ecf849929b9d828db1ced4dd832025e8018b8160b82284f3c949aa5a"
        "8eca00bbb4a73bdad192b5c42f73f2fd4e273644c8b36125a64addeb006c13a0",
    ),
    (
        b"\0\xff" + bytes(30),
        2,
        "72d54dfbf12ec44b362692df94137f328fea8da73990265ec1bbbea1ae9af0ca"
        "13b25aa26cb4a648cb9b9d1be65b2c0924a66c54d545ec1b7374f4872e99f096",
    ),
]


def normals(size, dtype=np.float64, key=KEY):
    return get(noised(put(np.zeros(size, dtype)), key, 1.0))


def pair_from(words, dtype):
    """With no rounds, a block is twice its input, and its second pair comes from the key."""
    values, key = put(np.zeros(34, dtype)), (*(word // 2 for word in words), 0, 0, 0, 0)
    kernels_for(values).add_noise(values, interface.Stream(key, double_rounds=0), 1.0, 1.0)
    return get(values)[32:]


def box_muller(words):
    u, t = (2 * (high << 32 | low) + 1 for high, low in (words[:2], words[2:]))
    radius = math.sqrt(-2 * (math.log(u / 2**65) if u < 2**64 else math.log1p((u - 2**65) / 2**65)))
    return radius * np.array([math.cos(math.tau * t / 2**65), math.sin(math.tau * t / 2**65)])


def assert_pairs_close(actual, expected):
    """An error is measured against the pair's radius."""
    radii = np.hypot(*expected.reshape(-1, 2).T).repeat(2)
    assert np.max(abs(actual - expected) / radii) < 8 * np.finfo(actual.dtype).eps


@pytest.mark.parametrize(("key", "block", "text"), PUBLISHED)
def test_the_reference_gives_the_published_words(key, block, text):
    words = reference.noise.chacha(interface.Stream(struct.unpack("<8I", key)), np.array([block]))
    assert words.astype("<u4").tobytes().hex() == text


@both_dtypes
@pytest.mark.parametrize(("key", "block", "text"), PUBLISHED)
def test_the_noise_comes_from_the_published_words(key, block, text, dtype):
    pairs = normals(128, dtype, key).reshape(4, 16, 2)[:, block]
    for pair, words in zip(pairs, struct.iter_unpack("<4I", bytes.fromhex(text)), strict=True):
        assert_pairs_close(pair, box_muller(words))


@both_dtypes
@pytest.mark.parametrize("turn", [0, 2**30 - 2, 2**30, 2**31 - 2, 2**31, 3 * 2**30, 2**32 - 2])
@pytest.mark.parametrize("high", [0, 2, 2**31 - 2, 2**31, 2**32 - 300, 2**32 - 2])
def test_the_ends_of_the_radius_and_the_angle_are_precise(high, turn, dtype):
    words = high, 0, turn, 0
    assert_pairs_close(pair_from(words, dtype), box_muller(words))


@both_dtypes
def test_the_radius_runs_from_zero_to_beyond_nine(dtype):
    least, most = (pair_from((word, word, 0, 0), dtype) for word in (2**32 - 2, 0))
    assert least[0] == pytest.approx(2**-15.5)  # That of u = 1 - 2**-32.
    assert most[0] == pytest.approx(9.4926, abs=1e-4)


@both_dtypes
def test_every_backend_and_dtype_draws_the_same_stream(dtype):
    expected = np.zeros(100_000)
    reference.add_noise(expected, interface.Stream(struct.unpack("<8I", KEY)), 1.0, 1.0)
    assert_pairs_close(normals(len(expected), dtype), expected)


@both_dtypes
@pytest.mark.parametrize("size", [0, 1, 2, 3, 15, 16, 17, 31, 32, 33, 127, 129, 1027, 2**14 + 1])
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
    others = [np.roll(z, lag) for lag in (1, 2, 16, 32, 128, 1 << 14)]
    others += [normals(size, np.float32, KEY[:i] + b"\xff" + KEY[i + 1 :]) for i in (0, 7, 31)]
    for other in others:
        for power in (1, 2):
            assert abs(np.corrcoef(z**power, other**power)[0, 1]) < 4 / math.sqrt(size)
