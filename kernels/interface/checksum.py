"""Checksums of memory, to notice a write that nothing counted. They find accidents, not forgery."""

from typing import Any, Protocol

import numpy as np

from .arrays import Array

CHECKSUM_LANES = 64


def absorbed(state: Any, word: Any) -> Any:
    """Return a uint32 `state` after one more word. Any change of either alone changes it."""
    mixed = state + word * np.uint32(0x85EBCA77)
    return (mixed << np.uint32(13) | mixed >> np.uint32(19)) * np.uint32(0x9E3779B1)


class ChecksumKernels(Protocol):
    def checksum(self, words: Array, out: Array) -> None:
        """`out[i, k]` is 0 after it has `absorbed` each of `words[i, :, k]` in turn.

        Both are C-contiguous and uint32, and their last axis has `CHECKSUM_LANES` entries.
        """
