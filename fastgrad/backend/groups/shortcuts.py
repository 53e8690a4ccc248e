"""Remembers, for each kind of call on NumPy arrays, all that a reduction needs but its arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.groups.rescaling import is_in_range, may_leave_range
from fastgrad.backend.launch.reduce import narrowed, reduce_call, result_dtype, written_as
from fastgrad.backend.layout.slicing import SliceCall

_MOST_KNOWN = 1024
_MOST_ENTRIES = 1 << 20  # For more, the checks do not show, and results come from the pool.


class Shortcut(NamedTuple):
    """`call` writes `size` results of `dtype`. `finish` gives None if they need rescaling."""

    call: SliceCall
    size: int
    dtype: np.dtype[Any]
    fill: np.generic
    finish: Callable[[Array], Any] | None  # None if they are right as they are.
    given_fill: Any  # Held, so that a key may have its id.


known: dict[Any, Shortcut] = {}


def remember(key: Any, name: str, groups: AxisGroups, x: Array, fill: Any, ddof: float) -> None:
    """Add the way to the statistic `name`, for checked arguments like these."""
    if not 0 < x.size <= _MOST_ENTRIES:
        return
    call = reduce_call(name, x, groups.mask, groups.axes, groups.keepdims, ddof)[0]
    plan, dtype, at_risk = call.plan, result_dtype(name, x.dtype), may_leave_range(name, x)
    written = written_as(dtype, fill)

    def finish(out: Array) -> Any:
        if at_risk and not is_in_range(name, out):
            return None
        result = plan.restore(narrowed(out, dtype))
        return result if result.ndim else result[()]

    is_final = len(plan.result) == 1 and written.dtype == dtype and not at_risk
    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = Shortcut(
        call, plan.size, written.dtype, written, None if is_final else finish, fill
    )
