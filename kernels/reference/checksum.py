"""Checksums of memory."""

from ..interface import Array
from ..interface.checksum import absorbed


def checksum(words: Array, out: Array) -> None:
    out[...] = 0
    for step in range(words.shape[1]):
        out[...] = absorbed(out, words[:, step])
