"""Gaussian noise that depends only on a key and each entry's position."""

from typing import NamedTuple, Protocol

from .arrays import Array

# Bernstein's ChaCha20, as in RFC 8439.
CHACHA_CONSTANTS = 0x61707865, 0x3320646E, 0x79622D32, 0x6B206574
CHACHA_ROTATIONS = 16, 12, 8, 7
CHACHA_QUARTERS = (
    *((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)),
    *((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)),
)
"""The words that each quarter of a double round mixes."""

ABREAST = 16
"""The output interleaves this many ChaCha blocks, so that SIMD lanes can compute one each."""


class Stream(NamedTuple):
    """The blocks of ChaCha for eight words of key, a 64-bit counter from 0, and a nonce of 0."""

    key: tuple[int, ...]
    double_rounds: int = 10  # With none, a test can choose the words that come out.


class NoiseKernels(Protocol):
    def add_noise(self, values: Array, stream: Stream, deviation: float, scale: float) -> None:
        """`values = scale * values + deviation * z`, on a flat, contiguous float32 or float64.

        Pair `i = 64a + 16b + c` takes words 4b to 4b + 3 of block 16a + c. They give two fractions,
        `u = (w0 * 2**32 + w1 + 0.5) / 2**64` and likewise `t`. By Box and Muller's method, `z[2i]`
        and `z[2i + 1]` are `sqrt(-2 log u)` times the cosine and the sine of `2 pi t`, which reach
        9.49.
        """
