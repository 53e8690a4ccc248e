"""A step's first pass: the norm of all the gradients, which clips them or refuses them."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import on_device
from fastgrad.kernels.formulas.updates import measure
from fastgrad.kernels.interface import Update
from fastgrad.optim.config import Limits, Policy
from fastgrad.optim.launch import Launch
from fastgrad.optim.readings import Readings

_NORM_EPSILON = 1e-6  # As in PyTorch's clip_grad_norm_.
_SHRINK = 2.0**-600  # No finite float64 times this has a square that overflows.
_TINY = 2.0**-450  # A smaller norm may have lost squares to underflow.
_MEASURE, _LARGEST = Update(measure, advances=False), Limits().float64
_LIMIT = operator.attrgetter("limit")


def inspect(
    launches: Sequence[Launch], gate: Array | None, policy: Policy, readings: Readings
) -> tuple[Any, Any]:
    """Read the gradients once. Return the factor that clips them, and whether to go on."""
    strictest, max_norm = min(launches, key=_LIMIT), policy.max_norm
    limit = strictest.limit if max_norm is None or max_norm > strictest.limit else _LARGEST
    norm = readings.norm = _grad_norm(launches, gate)
    scale = 1.0 if max_norm is None else np.minimum(max_norm / (norm + _NORM_EPSILON), 1.0)
    if not (policy.skip_nonfinite or policy.check_finite):
        return scale, True
    is_safe = norm <= limit
    if policy.skip_nonfinite:
        readings.count(is_safe)
    elif is_safe is not True:
        checks.require(is_safe, functools.partial(_refuse_gradient, limit, strictest.state.wide))
    return scale, is_safe


def _refuse_gradient(limit: float, dtype: np.dtype[Any]) -> None:
    large = f", or has a norm above {limit:.2g}, which could overflow the {dtype} state"
    raise FloatingPointError(
        f"A gradient is NaN or infinite{large * (limit < _LARGEST)}; nothing was "
        "changed. Lower lr, or skip such steps with skip_nonfinite=True."
    )


def _norm(launches: Sequence[Launch], scale: float | Array, gate: Array | None) -> Any:
    """Return the norm of all the gradients times `scale`: a float, unless all are on a device."""
    on_host, on_gpu = [], []
    for launch in launches:
        squares = launch.run(_MEASURE, scale, gate)
        if launch.state.device is None:
            on_host += squares.tolist()
        else:
            on_gpu.append(squares.sum())
    if not on_host:
        return np.sqrt(functools.reduce(operator.add, on_gpu))
    return math.sqrt(sum(map(float, on_gpu), sum(on_host)))


def _norm_in_range(launches: Sequence[Launch], gate: Array | None) -> Any:
    """Return the norm of float64 gradients, measured again if their squares left that range."""
    norm = _norm(launches, 1.0, gate)
    is_huge = norm == math.inf
    is_out = is_huge | (norm < _TINY)
    if not on_device(norm):
        factor = _SHRINK if is_huge else 1 / _SHRINK
        return _norm(launches, factor, gate) / factor if is_out else norm
    scale = np.where(is_huge, _SHRINK, 1 / _SHRINK)
    again = _norm(launches, scale, is_out if gate is None else gate & is_out)
    return np.where(is_out, again / scale, norm)


def _grad_norm(launches: Sequence[Launch], gate: Array | None) -> Any:
    """Return the norm of all the gradients: a float, unless all are on a device."""
    wide = [launch for launch in launches if launch.state.dtype.itemsize == 8]
    narrow = [launch for launch in launches if launch.state.dtype.itemsize < 8]
    if not (wide and narrow):
        return _norm_in_range(wide, gate) if wide else _norm(narrow, 1.0, gate)
    norms = _norm_in_range(wide, gate), _norm(narrow, 1.0, gate)
    return np.hypot(*norms) if all(map(on_device, norms)) else math.hypot(*map(float, norms))
