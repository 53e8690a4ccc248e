"""The right derivatives for `scipy.special.logsumexp`.

For accuracy, SciPy takes the largest entries out of the sum, and adds the logarithm of their count.
Differentiated as it is written, that is wrong wherever the largest is tied: at zeros, the Hessian
would be 0. So its result keeps its values, and gets the history of the plain formula.
"""

from typing import Any

import numpy as np

from fastgrad.ops.elementwise import Elementwise
from fastgrad.tensor import reductions
from fastgrad.tensor.callers import caller_in
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply
from fastgrad.tensor.elementwise import where

_with_values_of = Elementwise(lambda x, y: y.copy(), lambda g: g, name="logsumexp")


def mended(result: Tensor, chosen: Any) -> Tensor:
    """Return the `result` of a `where`: mended, if it is that of SciPy's `logsumexp` too."""
    frame = caller_in("scipy.special._logsumexp") if result.requires_grad else None
    if frame is None:
        return result
    if frame.f_code.co_name == "_logsumexp":
        if frame.f_back is None or "out_finite" not in frame.f_back.f_code.co_varnames:
            raise TypeError(
                "This release of SciPy's logsumexp may have wrong derivatives where entries are "
                "equal. Call fg.logsumexp, adding log(b) to the entries for weights."
            )
    elif frame.f_code.co_name == "logsumexp" and chosen is (names := frame.f_locals).get("out"):
        return apply(
            _with_values_of, _plain(names["a"], names["b"], names["axis"]), result.detach()
        )
    return result


@np.errstate(all="ignore")
def _plain(a: Tensor, b: Tensor | None, axis: Any) -> Tensor:
    """Return `log(abs(sum(b * exp(a))))`, less a constant."""
    if b is None:
        return reductions.logsumexp(a, axis, keepdims=True)
    if not b.requires_grad:  # SciPy skips what has no weight, even if it is NaN.
        a = where(b != 0, a, -np.inf)
    largest = a.detach().max(axis, keepdims=True)
    is_empty = largest == -np.inf
    total = (b * (a - where(is_empty, 0, largest)).exp()).sum(axis, keepdims=True)
    return abs(where(is_empty, 1, total)).log()
