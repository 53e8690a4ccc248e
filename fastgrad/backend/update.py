"""One optimizer step over many parameters: all of it is written, or none.

On the host a bad value raises before the first write. On a device the checks end in a flag that
gates the kernels, and the exception follows once the host has seen that flag.
"""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, checks
from fastgrad.backend.arrays import to_library
from fastgrad.backend.choice import kernels_for, on_device
from fastgrad.backend.footprint import Footprint
from fastgrad.backend.slots import Preparation, Slot
from fastgrad.kernels import interface

Sweep = interface.Sweep

_NORM_EPSILON = 1e-6  # As in PyTorch's clip_grad_norm_.
_SHRINK = 2.0**-600  # No finite float64 times this has a square that overflows.


class Work(NamedTuple):
    """Sweeps, and what they go over: slots, each with a gradient and its rows if it is sparse."""

    sweeps: Sequence[Sweep]
    members: Sequence[tuple[Slot, Array, Array | None]]


class _Part(NamedTuple):
    """Jobs that one kernel call can serve, and one of their slots."""

    sweeps: Sequence[Sweep]
    slot: Slot
    batch: interface.Batch


def run(
    work: Sequence[Work],
    written: Footprint,
    max_norm: float | None = None,
    skip_nonfinite: bool = False,
    verdicts: Sequence[Array] = (),
) -> bool:
    """Take the step. Return False if the host knows that nothing was written.

    `verdicts` are those of the caller's own checks, which a device may not have finished.
    """
    checks.settle(wait=False)
    with _device_of(work):
        preparation = Preparation()
        parts = [part for one in work for part in _parts(one, written, preparation)]
        if not parts:
            return False
        gate = _all(
            [verdict for verdict in (*verdicts, *preparation.verdicts) if on_device(verdict)]
        )
        has_host_part = any(part.slot.device is None for part in parts)
        if gate is not None and has_host_part:
            checks.settle()  # Kernels on the host cannot be gated.

        scale: float | Array = 1.0
        if max_norm is not None or skip_nonfinite:
            norm, is_finite = _norm(parts, gate)
            if max_norm is not None:
                with np.errstate(all="ignore"):
                    scale = np.minimum(max_norm / (norm + _NORM_EPSILON), 1.0)
            if skip_nonfinite and has_host_part and not is_finite:
                return False
            if skip_nonfinite and not has_host_part:
                gate = is_finite if gate is None else gate & is_finite

        for part in parts:
            for sweep in part.sweeps:
                _sweep(part, sweep, scale, gate)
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
    alike: dict[Any, tuple[Slot, list[interface.Job], list[Array]]] = {}
    for slot, grad, rows in work.members:
        if found := slot.job(grad, rows, written, preparation):
            job, ready = found
            kind = slot.device, slot.dtype, ready.itemsize
            _, jobs, grads = alike.get(kind) or alike.setdefault(kind, (slot, [], []))
            jobs.append(job)
            grads.append(ready)
        elif slot.scalar.size == 1:  # An empty gradient does not excuse it.
            preparation.verdicts.append(slot.kind.check(slot.scalar))

    parts = []
    for slot, jobs, grads in alike.values():
        scalars = [job.scalar if job.rows is None else _scalars_of_rows(job) for job in jobs]
        joined = scalars[0] if len(jobs) == 1 else np.concatenate(scalars)
        preparation.verdicts.append(slot.kind.check(joined))
        parts.append(_Part(work.sweeps, slot, kernels_for(slot.param).update_batch(jobs, grads)))
    return parts


def _scalars_of_rows(job: Any) -> Array:
    last = len(job.scalar) - 1
    return job.scalar[job.rows.clip(0, last)] if last else job.scalar  # A device refuses rows late.


def _all(verdicts: Sequence[Array]) -> Array | None:
    if len(verdicts) > 2:
        return np.stack(verdicts).all()
    return functools.reduce(operator.and_, verdicts) if verdicts else None


@np.errstate(all="ignore")
def _norm(parts: Sequence[_Part], gate: Array | None) -> tuple[Array, Array]:
    """Return the norm of all the gradients together, and whether every entry is finite."""

    def measure(scale: float, gate: Array | None) -> Array:
        totals = [
            _sweep(part, Sweep("squares", advances=False), scale, gate).sum() for part in parts
        ]
        if not all(map(on_device, totals)):
            totals = [np.float64(total.item()) for total in totals]
        return np.sqrt(functools.reduce(operator.add, totals))

    norm = measure(1.0, gate)
    is_finite = np.isfinite(norm)
    if all(part.slot.dtype.itemsize < 8 for part in parts) or (not on_device(norm) and is_finite):
        return norm, is_finite
    # Finite float64 gradients can overflow when squared. A device runs this only if they may have.
    if on_device(norm):
        gate = ~is_finite if gate is None else gate & ~is_finite
    shrunk = measure(_SHRINK, gate)
    return np.where(is_finite, norm, shrunk / _SHRINK), is_finite | np.isfinite(shrunk)


def _sweep(part: _Part, sweep: Sweep, scale: float | Array, gate: Array | None) -> Array:
    def here(value: Any) -> float | Array:
        if not on_device(value):
            return float(value)
        return value.reshape(1) if part.slot.device is not None else to_library(value, np).item()

    gate = None if gate is None or part.slot.device is None else gate.reshape(1)
    scale = scale if sweep.scale == 1 else scale * sweep.scale
    return part.batch.sweep(sweep._replace(lr=here(sweep.lr), scale=here(scale), gate=gate))
