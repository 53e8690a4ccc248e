"""Which library's code led to this call, and what to advise its user."""

import dis
import random
import sys
import traceback
from types import FrameType
from typing import Any


def caller_in(module: str, *through: str) -> FrameType | None:
    """Return the frame in `module` that made this call, by way of fastgrad and those packages."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__", "")
        if name.startswith(module):
            return frame
        if name.partition(".")[0] not in ("fastgrad", *through):
            break
    return None


def called_by(module: str, *through: str) -> bool:
    """Return whether `module` made this call, with only fastgrad and those packages in between."""
    return caller_in(module, *through) is not None


def is_shuffling(frame: FrameType) -> bool:
    """Return whether the assignment that `frame` is making is a shuffle's.

    NumPy's is compiled and has no frame, so it shows only as a call in place of a subscript.
    """
    code = frame.f_code
    if "CALL" in dis.opname[code.co_code[frame.f_lasti]]:
        return {"setitem", "__setitem__"}.isdisjoint(code.co_names)
    return code is random.Random.shuffle.__code__


def xarrays_calls() -> dict[str, Any]:
    """Return the `min_count`, or None, of each of xarray's functions that led to this call."""
    calls: dict[str, Any] = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "xarray":
            calls.setdefault(frame.f_code.co_name, frame.f_locals.get("min_count"))
        elif package != "fastgrad":
            break
    return calls


def advice_for_scipy() -> str:
    """Return what to add to a refusal, if it is SciPy that wants a tracked tensor's values."""
    if not any(called_by(f"scipy.{name}", "scipy", "numpy") for name in ("special", "stats")):
        return ""
    return (
        " SciPy keeps gradients in its array-API functions, such as special.logsumexp and "
        "stats.skew, if SCIPY_ARRAY_API=1 is set before it is first imported. Its other "
        "functions, and most p-values, need plain values."
    )


def advice_for_xarray() -> str:
    """Return what to add to a refusal, if it is xarray that hands a tensor to compiled code."""
    if not called_by("xarray.computation.rolling", "numbagg", "numba", "numpy"):
        return ""
    return (
        " For xarray's rolling, call xarray.set_options(use_bottleneck=False, use_numbagg=False), "
        "or use fg.rolling."
    )
