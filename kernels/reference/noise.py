"""Gaussian noise from ChaCha20."""

import numpy as np

from ..interface import Array
from ..interface.noise import ABREAST, CHACHA_CONSTANTS, CHACHA_QUARTERS, CHACHA_ROTATIONS, Stream


def chacha(stream: Stream, blocks: Array) -> Array:
    """Return the 16 words of each of these blocks, as a column."""
    start = np.zeros((16, len(blocks)), np.uint32)
    start[:12] = np.array([*CHACHA_CONSTANTS, *stream.key], np.uint32)[:, None]
    start[12], start[13] = blocks.astype(np.uint32), (blocks >> 32).astype(np.uint32)
    words = start.copy()
    for places in [*np.reshape(CHACHA_QUARTERS, (2, 4, 4)).swapaxes(1, 2)] * stream.double_rounds:
        a, b, c, d = mixed = words[places]
        for (x, y, z), bits in zip([(a, b, d), (c, d, b)] * 2, CHACHA_ROTATIONS, strict=True):
            x += y
            z ^= x
            z[...] = z << bits | z >> 32 - bits
        words[places] = mixed
    return words + start


def _centred(high: Array, low: Array) -> Array:
    """Return two words as a uniform u, or u - 1 if u > 0.5: floats are most precise near 0."""
    return (high.astype(np.int32) * 2.0**32 + low + 0.5) * 2.0**-64


@np.errstate(all="ignore")
def add_noise(values: Array, stream: Stream, deviation: float, scale: float) -> None:
    blocks = np.arange(-(-len(values) // (8 * ABREAST)) * ABREAST)
    words = chacha(stream, blocks).reshape(4, 4, -1, ABREAST).transpose(1, 2, 0, 3).reshape(4, -1)
    u, angle = _centred(*words[:2]), 2 * np.pi * _centred(*words[2:])
    radius = np.sqrt(-2 * np.where(u > 0, np.log(u), np.log1p(u)))
    normals = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).reshape(-1)
    values[:] = scale * values + deviation * normals[: len(values)]
