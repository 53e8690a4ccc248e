"""Per-sample outer products."""

import numpy as np

from ..interface import Array


@np.errstate(all="ignore")
def outer(left: Array, right: Array, out: Array) -> None:
    np.multiply(left[:, :, None], right[:, None, :], out=out)
