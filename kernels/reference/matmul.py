"""Matrix products, by the array library's own BLAS."""

import numpy as np

from ..interface import Array


@np.errstate(all="ignore")
def matmul(a: Array, b: Array, bias: Array | None, out: Array) -> None:
    np.matmul(a, b, out=out)
    if bias is not None:
        out += bias


@np.errstate(all="ignore")
def matvec(a: Array, v: Array, out: Array) -> None:
    out[...] = a @ v
