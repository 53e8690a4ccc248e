"""The secrets behind each batch and each parameter's noise."""

import json
import math
import os

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import imported
from fastgrad.privacy.noise import KEY_BYTES, noised


def fresh_key(seed: int | None, *purpose: object) -> bytes:
    """Return a key that serves this purpose alone.

    With no seed it comes from the operating system at that moment, so there is no state that a
    checkpoint could leak or that a copy or a fork could repeat.
    """
    if seed is None:
        return os.urandom(KEY_BYTES)
    text = json.dumps([seed, *purpose], default=float)  # The same after a checkpoint.
    return imported("hashlib").blake2b(text.encode(), digest_size=KEY_BYTES).digest()


def poisson_rows(key: bytes, size: int, rate: float) -> NDArray[np.int64]:
    """Take each of `size` rows with probability `rate`, in time linear in the number taken."""
    if rate == 1:
        return np.arange(size)
    count = int(size * rate * 1.25) + 32
    while True:
        # Half a normal pair's squared length is exponential, so these gaps are geometric.
        waits = np.square(noised(np.zeros(2 * count), key, 1.0)).reshape(-1, 2).sum(1) / 2
        rows = (np.floor(waits / -math.log1p(-rate)) + 1).cumsum() - 1
        if rows[-1] >= size:
            return np.asarray(rows[rows < size], np.int64)
        count *= 2
