"""Gaussian noise from Philox4x32-10."""

from collections.abc import Sequence

import numpy as np

from ..interface import Array
from ..interface.noise import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, Stream

_LOW = 2**32 - 1


def philox(counter: Sequence[Array], key: Sequence[int]) -> tuple[Array, ...]:
    """Return the four words for these four, each held in a uint64."""
    a, b, c, d = counter
    for _ in range(PHILOX_ROUNDS):
        left, right = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]
        a, b, c, d = right >> 32 ^ b ^ key[0], right & _LOW, left >> 32 ^ d ^ key[1], left & _LOW
        key = [word + step & _LOW for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return a, b, c, d


def _centred(high: Array, low: Array) -> Array:
    """Return the fraction, less 1 if it is over a half: a float is precise only near 0."""
    return (high.astype(np.int32) * 2.0**32 + low + 0.5) * 2.0**-64


@np.errstate(all="ignore")
def add_noise(values: Array, stream: Stream, deviation: float, scale: float) -> None:
    blocks = np.arange(-(-len(values) // 2), dtype=np.uint64) + np.uint64(stream.first)
    counter = blocks & _LOW, blocks >> 32, stream.name & _LOW, stream.name >> 32
    words = philox(counter, (stream.key & _LOW, stream.key >> 32))
    u, angle = _centred(*words[:2]), 2 * np.pi * _centred(*words[2:])
    radius = np.sqrt(-2 * np.where(u > 0, np.log(u), np.log1p(u)))
    normals = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).reshape(-1)
    values[:] = scale * values + deviation * normals[: len(values)]
