"""One optimizer step over many parameters: all of it is written, or none.

On the host a bad value raises before the first write. On a device the checks end in a flag that
gates the kernels, and the exception follows once the host has seen that flag.
"""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import kernels_for, on_device
from fastgrad.kernels import interface
from fastgrad.optim.footprint import Footprint
from fastgrad.optim.slots import ParamState, Preparation, Scalar, check_rows, state_dtype

Sweep = interface.Sweep

_NORM_EPSILON = 1e-6  # As in PyTorch's clip_grad_norm_.
_SHRINK = 2.0**-600  # No finite float64 times this has a square that overflows.
_SQUARABLE = math.sqrt(sys.float_info.max)


class Limits(NamedTuple):
    """The largest norm of a gradient that cannot overflow an optimizer's state, by its dtype."""

    float32: float = sys.float_info.max
    float64: float = sys.float_info.max


class Work(NamedTuple):
    """Sweeps, and what they go over: slots, each with a gradient and its rows if it is sparse."""

    sweeps: Sequence[Sweep]
    members: Sequence[tuple[ParamState, Array, Array | None]]
    limits: Limits = Limits()
    least_lr: float = 0.0


class Policy(NamedTuple):
    """What concerns a whole step: clipping, and what a gradient past the limits, or NaN, does."""

    max_norm: float | None = None
    skip_nonfinite: bool = False
    check_finite: bool = False


class _Part:
    """Jobs that one kernel call can serve, and one of their slots."""

    def __init__(self, work: Work, slot: ParamState, jobs: list[interface.Job], grads: list[Array]):
        self.work, self.slot, self.jobs = work, slot, jobs
        self.limit: float = work.limits[slot.dtype.itemsize == 8]
        self._batch = kernels_for(slot.param).update_batch(jobs, grads)
        self._guard: interface.Guard | None = None

    def check(self) -> list[Array]:
        """Check the rate, the rows and the scalars, and return the verdicts."""
        verdicts, lr = [], self.work.sweeps[0].lr
        if on_device(lr):  # One on the host has been checked already.
            verdicts.append(((lr >= self.work.least_lr) & np.isfinite(lr)).reshape(()))
            checks.require(verdicts[0], functools.partial(_refuse_lr, self.work.least_lr))
        verdicts += [check_rows(j.rows, len(j.param)) for j in self.jobs if on_device(j.rows)]
        scalars = [job.scalar if job.rows is None else _scalars_of_rows(job) for job in self.jobs]
        joined = scalars[0] if len(scalars) == 1 else np.concatenate(scalars)
        return [*verdicts, self.slot.kind.check(joined)]

    def can_guard_itself(self) -> bool:
        return self.slot.device is not None and all(len(job.scalar) == 1 for job in self.jobs)

    def guard(self) -> Array:
        """Leave `check` to the first sweep, and return the flag that will hold its verdict."""
        passed, is_count = self.slot.library.empty((), bool), self.slot.kind.is_count
        self._guard = interface.Guard(
            is_count, self.work.least_lr, checks.new_verdicts((3,)), passed
        )
        return passed

    def sweep(self, sweep: Sweep, scale: float | Array, gate: Array | None) -> Array:
        def here(value: Any) -> float | Array:
            if not on_device(value):
                return float(value)
            return value if self.slot.device is not None else to_library(value, np).item()

        guard, self._guard = self._guard, None
        gate = None if self.slot.device is None else gate
        scale = scale if sweep.scale == 1 else scale * sweep.scale
        settings = sweep._replace(lr=here(sweep.lr), scale=here(scale), gate=gate, guard=guard)
        squares = self._batch.sweep(settings)
        if guard is not None:
            heights = {len(job.param) for job in self.jobs if job.rows is not None}
            checks.expect(
                guard.verdicts, functools.partial(_refuse, guard, self.slot.kind, heights)
            )
        return squares


def _refuse(guard: interface.Guard, scalar: Scalar, heights: set[int]) -> None:
    if not guard.verdicts[0]:
        _refuse_lr(guard.least_lr)
    if not guard.verdicts[1]:
        rows = " or ".join(map(str, sorted(heights)))
        raise IndexError(f"an index is out of bounds for a param of {rows} rows; count from 0.")
    scalar.refuse()


def _refuse_lr(least: float) -> None:
    wanted = "finite" if least < 0 else "finite and not negative"
    raise ValueError(f"lr must be {wanted}, so the step was refused.")


def run(work: Sequence[Work], written: Footprint, policy: Policy) -> bool:
    """Take the step. Return False if the host knows that nothing was written."""
    checks.settle(wait=False)
    with _device_of(work):
        preparation = Preparation()
        parts = [part for one in work for part in _parts(one, written, preparation)]
        if not parts:
            return False
        gate = _checked(parts, preparation.verdicts)
        has_host_part = any(part.slot.device is None for part in parts)
        if gate is not None and has_host_part:
            checks.settle()  # Kernels on the host cannot be gated.

        scale: float | Array = 1.0
        if policy != Policy():
            scale, is_safe = _inspect(parts, gate, policy)
            if on_device(is_safe):
                gate = is_safe if gate is None else gate & is_safe
            elif not is_safe:
                return False

        for part in parts:
            for sweep in part.work.sweeps:
                part.sweep(sweep, scale, gate)
        for write_back in preparation.copies:
            write_back()
    return True


def _device_of(work: Sequence[Work]) -> Any:
    slots = {slot.device: slot for one in work for slot, _, _ in one.members}
    devices = [slot.param.device for device, slot in slots.items() if device is not None]
    if len(devices) > 1:
        raise ValueError("These parameters are on several GPUs; use one optimizer for each.")
    return devices[0] if devices else contextlib.nullcontext()


def _parts(work: Work, written: Footprint, preparation: Preparation) -> list[_Part]:
    alike: dict[Any, tuple[ParamState, list[interface.Job], list[Array]]] = {}
    for slot, grad, rows in work.members:
        if found := slot.job(grad, rows, written, preparation):
            job, ready = found
            kind = slot.device, slot.dtype, ready.itemsize
            _, jobs, grads = alike.get(kind) or alike.setdefault(kind, (slot, [], []))
            jobs.append(job)
            grads.append(ready)
        elif slot.scalar.size == 1:  # An empty gradient does not excuse it.
            preparation.verdicts.append(slot.kind.check(slot.scalar))

    return [_Part(work, *members) for members in alike.values()]


def _scalars_of_rows(job: Any) -> Array:
    last = len(job.scalar) - 1
    return job.scalar[job.rows.clip(0, last)] if last else job.scalar  # A device refuses rows late.


def _checked(parts: Sequence[_Part], verdicts: Sequence[Array]) -> Array | None:
    """Check the parts, and return the gate that a device needs for that and for `verdicts`."""
    late = [verdict for verdict in verdicts if on_device(verdict)]
    if len(parts) == 1 and not late and parts[0].can_guard_itself():
        return parts[0].guard()
    late += [verdict for part in parts for verdict in part.check() if on_device(verdict)]
    if len(late) > 2:
        return np.stack(late).all()
    return functools.reduce(operator.and_, late) if late else None


@np.errstate(all="ignore")
def _inspect(parts: Sequence[_Part], gate: Array | None, policy: Policy) -> tuple[Array, Array]:
    """Read the gradients once. Return the factor that clips them, and whether to go on."""
    strictest, max_norm = min(parts, key=lambda part: part.limit), policy.max_norm
    limit = strictest.limit if max_norm is None or max_norm > strictest.limit else Limits().float64
    norm = _norm(parts, gate, may_be_huge=limit > _SQUARABLE)
    scale = 1.0 if max_norm is None else np.minimum(max_norm / (norm + _NORM_EPSILON), 1.0)
    if not (policy.skip_nonfinite or policy.check_finite):
        return scale, True
    is_safe, dtype = norm <= limit, state_dtype(strictest.slot.param)

    def refuse() -> None:
        large = f", or has a norm above {limit:.2g}, which could overflow the {dtype} state"
        raise FloatingPointError(
            f"A gradient is NaN or infinite{large * (limit < Limits().float64)}; nothing was "
            "changed. Lower lr, or skip such steps with skip_nonfinite=True."
        )

    if not policy.skip_nonfinite:
        checks.require(is_safe, refuse)
    return scale, is_safe


def _norm(parts: Sequence[_Part], gate: Array | None, may_be_huge: bool) -> Array:
    """Return the norm of all the gradients together. Unless `may_be_huge`, it may overflow."""

    def measure(scale: float, gate: Array | None) -> Array:
        totals = [part.sweep(Sweep("squares", advances=False), scale, gate).sum() for part in parts]
        if not all(map(on_device, totals)):
            totals = [np.float64(total.item()) for total in totals]
        return np.sqrt(functools.reduce(operator.add, totals))

    norm = measure(1.0, gate)
    if not may_be_huge or all(part.slot.dtype.itemsize < 8 for part in parts):
        return norm
    # Finite float64 gradients can overflow when squared. A device runs this only if they may have.
    overflowed = norm == np.inf
    if on_device(norm):
        gate = overflowed if gate is None else gate & overflowed
    elif not overflowed:
        return norm
    return np.where(overflowed, measure(_SHRINK, gate) / _SHRINK, norm)
