"""Running sums."""

import numpy as np

from ..interface import Array


@np.errstate(all="ignore")
def cumsum(x: Array, reverse: bool, out: Array) -> bool:
    step = -1 if reverse else 1
    out[:, ::step] = x[:, ::step].cumsum(1, np.float64)
    return bool(np.isinf(out).any())
