"""Gaussian noise that depends only on a key and each entry's position."""

from typing import NamedTuple, Protocol

from .arrays import Array

# Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


class Stream(NamedTuple):
    """Three unsigned 64-bit integers, each of which is two of Philox's words, the low one first.

    Block i has the counter `(first + i, name)`, where the sum wraps around.
    """

    key: int
    first: int
    name: int


class NoiseKernels(Protocol):
    def add_noise(self, values: Array, stream: Stream, deviation: float, scale: float) -> None:
        """`values = scale * values + deviation * z`, on a flat, contiguous float32 or float64.

        Block i gives four words, and those two fractions, `u = (w0 * 2**32 + w1 + 0.5) / 2**64`
        and likewise `t` from w2 and w3. By Box and Muller's method, `z[2i]` and `z[2i + 1]` are
        `sqrt(-2 log u)` times the cosine and the sine of `2 pi t`, which reach 9.49.
        """
