"""Rolling windows, exponential weights and filled gaps.

A result that is missing is hidden in a masked tensor, and NaN in a plain one.
"""

import math
from typing import Any

from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.series.base import Series, along
from fastgrad.ops.series.ewm import Ewm
from fastgrad.ops.series.gaps import FillGaps
from fastgrad.ops.series.rolling import Rolling
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import as_tensor, evaluate

__all__ = ["ewm", "fill_gaps", "rolling"]


def rolling(
    data: Any,
    window: int,
    op: str,
    *,
    axis: int = -1,
    min_count: int | None = None,
    center: bool = False,
    ddof: float = 0,
    dim: int | None = None,
) -> Tensor:
    """Return a statistic of the valid ones among each entry and the `window - 1` before it.

    `op` is "sum", "mean", "var", "std", "min", "max", "median" or "count". It is missing for fewer
    than `min_count` valid entries, by default `window`. With `center`, the window reaches
    `(window - 1) // 2` entries ahead. Of entries that tie, one gets the gradient.
    """
    axis = named_axis(axis, dim, -1)
    x, fill = _strided(data, "rolling")
    step = Rolling(along(x.shape, axis, x._valid), fill, window, op, min_count, center, ddof)
    if op == "count":
        return _masked_like(x, step, wrap(step.forward(x._array)))
    return _masked_like(x, step, evaluate(step, x))


def ewm(
    data: Any, alpha: float, op: str = "mean", *, axis: int = -1, dim: int | None = None
) -> Tensor:
    """Return the exponentially weighted "mean", or unbiased "var" or "std", up to each entry.

    A valid entry that lies `k` steps back has the weight `(1 - alpha) ** k`, as in pandas. It is
    missing before the first valid entry, and for "var" and "std" before the second.
    """
    axis = named_axis(axis, dim, -1)
    x, fill = _strided(data, "ewm")
    step = Ewm(along(x.shape, axis, x._valid), fill, alpha, op)
    return _masked_like(x, step, evaluate(step, x))


def fill_gaps(
    data: Any, method: str, *, axis: int = -1, limit: int | None = None, dim: int | None = None
) -> Tensor:
    """Fill the hidden entries, or a plain tensor's NaNs: "forward", "backward" or "linear".

    At most `limit` entries of a gap are filled: its first, or for "backward" its last. The others
    stay missing, as do those that lack a valid entry on a side that `method` needs.
    """
    axis = named_axis(axis, dim, -1)
    x, fill = _strided(data, "fill_gaps")
    valid = library().asarray(x._array == x._array) if x._valid is None else x._valid
    step = FillGaps(along(x.shape, axis, valid), fill, method, limit)
    return _masked_like(x, step, evaluate(step, x))


def _strided(data: Any, function: str) -> tuple[Tensor, float]:
    """Return `data` as a tensor, and what its missing results hold."""
    x = as_tensor(unlabelled(data))
    if x._pattern is not None:
        raise takes_no_sparse(function)
    return x, math.nan if x._valid is None else 0


def _masked_like(x: Tensor, step: Series, result: Tensor) -> Tensor:
    return result if x._valid is None else with_layout(result, step.present)
