"""The secrets behind each batch and each parameter's noise."""

import hashlib
import os

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend.noise import KEY_BYTES


def fresh_key(seed: int | None, *purpose: str | int) -> bytes:
    """Return a key that serves this purpose alone.

    With no seed it comes from the operating system at that moment, so there is no state that a
    checkpoint could leak or that a copy or a fork could repeat.
    """
    if seed is None:
        return os.urandom(KEY_BYTES)
    return hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=KEY_BYTES).digest()


def poisson_rows(key: bytes, size: int, rate: float) -> NDArray[np.int64]:
    """Take each of `size` rows with probability `rate`, in time that follows the rows taken."""
    generator = np.random.default_rng(int.from_bytes(key))
    rows = generator.choice(size, generator.binomial(size, rate), replace=False, shuffle=False)
    return np.sort(rows)
