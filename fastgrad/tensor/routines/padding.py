"""Borders around a tensor."""

from typing import Any

import numpy as np

from fastgrad.backend.device.gate import unlabelled
from fastgrad.tensor import reductions
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor
from fastgrad.tensor.routines.arguments import along, on_host, part, strided
from fastgrad.tensor.routines.picking import take
from fastgrad.tensor.shapes import astype, broadcast_to, concatenate, copy, flip

__all__ = ["pad"]

_UNSET = object()
_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
_OPTION_OF_MODE = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(("edge", "wrap", "empty")),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


def pad(
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = _UNSET,
    end_values: Any = _UNSET,
    reflect_type: str | None = None,
    stat_length: Any = None,
) -> Tensor:
    """Return a copy with borders, in any of `numpy.pad`'s named modes.

    Constant borders of a masked tensor are valid. Copied entries bring their validity along.
    """
    x = source = strided(unlabelled(array), "pad")
    if mode not in _OPTION_OF_MODE:
        raise ValueError(f"mode must be one of {', '.join(_OPTION_OF_MODE)}, got {mode!r}.")
    if end_values is None or (constant_values is None and x.dtype.kind != "f"):
        raise TypeError("A border cannot hold None; pass a number, or leave the argument out.")
    options = {
        "constant_values": np.nan if constant_values is None else constant_values,  # As in NumPy.
        "end_values": end_values,
        "reflect_type": reflect_type,
        "stat_length": stat_length,
    }
    options = {name: x for name, x in options.items() if x is not None and x is not _UNSET}
    option = options.pop(_OPTION_OF_MODE[mode] or "", None)
    if options:
        raise ValueError(f"The mode {mode!r} takes no {' or '.join(options)}.")
    if reflect_type not in (None, "even", "odd"):
        raise ValueError(f'reflect_type must be "even" or "odd", got {reflect_type!r}.')
    if constant_values is not _UNSET or end_values is not _UNSET:
        option = broadcast_to(strided(option, "pad"), (x.ndim, 2))
    elif stat_length is not None:
        option = _lengths(stat_length, x.ndim, "stat_length")

    for axis, widths in enumerate(_lengths(pad_width, x.ndim, "pad_width").tolist()):
        if not any(widths):
            continue
        if not x.shape[axis] and mode not in ("constant", "empty"):
            raise ValueError(f'Axis {axis} is empty, so only the mode "constant" can extend it.')
        parts = [x]
        for side, width in enumerate(widths):
            if width:
                setting = option if option is None or reflect_type else option[axis, side]
                # For the border after `x`: flip `x`, take the border before it, and flip that.
                border = _before(flip(x, axis) if side else x, axis, width, mode, setting)
                parts.insert(side * len(parts), flip(border, axis) if side else border)
        x = concatenate(parts, axis)
    return copy(x) if x is source else x


def _lengths(given: Any, ndim: int, name: str) -> Any:
    """Return a length for before and after each axis."""
    if isinstance(given, dict):
        pairs = np.zeros((ndim, 2), np.int64)
        for axis, pair in given.items():
            pairs[axis] = _lengths(pair, 1, name)[0]
        return pairs
    lengths = on_host(given, name)
    if lengths.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {given}.")
    if (lengths < 0).any():
        raise ValueError(f"{name} cannot be negative, got {given}.")
    return np.broadcast_to(lengths, (ndim, 2))


def _before(x: Tensor, axis: int, width: int, mode: Any, setting: Any) -> Tensor:
    """Return the border that goes before `x` along `axis`."""
    exact, first = x.dtype.kind in "iu", part(x, axis, 0, 1)
    if mode in ("constant", "empty"):
        border = own_tensor(x.dtype.type(0) if setting is None else setting)
    elif mode == "edge":
        border = first
    elif mode == "linear_ramp":
        end = 0.0 if setting is None else astype(setting, np.float64)
        steps = along(axis, np.arange(width, dtype=np.float64), x.ndim)
        border = (astype(first, np.float64) - end) / width * steps + end
        border = border // 1 if exact else border
    elif mode in _STATISTICS:
        statistic = getattr(reductions, _STATISTICS[mode])
        border = statistic(part(x, axis, 0, setting), axis, keepdims=True)
        border = border.round() if exact and border.dtype.kind == "f" else border
    else:
        places = np.pad(np.arange(x.shape[axis]), (width, 0), mode)[:width]
        border = take(x, places, axis)
        if setting == "odd":
            border = _odd_reflection(border, x, axis, x.shape[axis] - (mode == "reflect"))
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    return broadcast_to(astype(border, x.dtype, copy=False), shape)


def _odd_reflection(border: Tensor, x: Tensor, axis: int, period: int) -> Tensor:
    """Turn a mirrored border into one that is point-symmetric about the ends of `x`."""
    first, width = part(x, axis, 0, 1), border.shape[axis]
    if width <= period or not period:
        return first * 2 - border
    turns = along(axis, np.arange(width - 1, -1, -1) // period + 1, x.ndim)
    drop = (part(x, axis, -1, None) - first) * (turns // 2 * 2)
    return first + (border - first) * (1 - 2 * (turns % 2)) - drop
