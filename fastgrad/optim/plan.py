"""One optimizer step over many parameters: all of it is written, or none.

On the host a bad value raises before the first write. On a device the host does not wait: each
check leaves a boolean there, its *verdict*. Together those make the *gate*, without which the
kernels write nothing, and the exception follows once the host has read the verdicts.
"""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import kernels_for, on_device
from fastgrad.kernels.formulas.updates import measure
from fastgrad.kernels.interface import Guard, Target, Update, UpdateTable
from fastgrad.optim import operands
from fastgrad.optim.config import Config, Limits, Policy, Scalar, state_dtype
from fastgrad.optim.footprint import Footprint
from fastgrad.optim.state import ParamState, Pending, State, check_rows

_NORM_EPSILON = 1e-6  # As in PyTorch's clip_grad_norm_.
_SHRINK = 2.0**-600  # No finite float64 times this has a square that overflows.
_NOTHING = Footprint([])
_SQUARABLE = math.sqrt(sys.float_info.max)

Member = tuple[Any, State, Array, Array | None]
"""A parameter, its state, its gradient, and the gradient's row indices if it is sparse."""


class Plan:
    """Takes steps, and caches the first one's checks and kernel tables for the later ones.

    It notices by itself when a parameter changes. If the state is replaced, make a new plan.
    """

    def __init__(self) -> None:
        # By the parameter's id, which stays unique while the entry holds the parameter.
        self._known: dict[int, tuple[Any, ParamState, Any]] = {}
        self._states: list[ParamState] = []
        self._written = _NOTHING
        self._tables: dict[Any, tuple[list[Target], UpdateTable]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, ()  # Addresses mean nothing to a copy.

    def step(self, groups: Iterable[tuple[Config, Iterable[Member]]], policy: Policy) -> bool:
        """Update the members, inside `atomic()`. Return False if it surely wrote nothing."""
        members = [(config, *member) for config, group in groups for member in group]
        states = [self._state(config, param, state) for config, param, state, _, _ in members]
        if states != self._states:
            self._written = Footprint(named for state in states for named in state.written)
            self._states = states
        checks.settle(wait=False)
        with _device_of(states):
            launches = self._launches(members, pending := Pending([], []))
            if not (launches and _run(launches, pending, policy)):
                return False
        for member in members:
            operands.count_write(member[1])
        return True

    def _state(self, config: Config, param: Any, state: State) -> ParamState:
        fingerprint = config.moments, config.per_row, operands.fingerprint(param)
        known = self._known.get(id(param))
        if known is None or known[0] != fingerprint:
            known = self._known[id(param)] = fingerprint, ParamState(config, param, state), param
        return known[1]

    def _launches(self, members: Sequence[Any], pending: Pending) -> list["_Launch"]:
        alike: dict[Any, _Launch] = {}
        for (config, _, _, grad, rows), state in zip(members, self._states, strict=True):
            if found := state.target(grad, rows, self._written, pending):
                # Sparse targets are new at each step, so on the host they keep to their own table.
                apart = rows is not None and state.device is None
                key = id(config), state.device, state.param.itemsize, found[1].itemsize, apart
                launch = alike.get(key) or alike.setdefault(key, _Launch(config, state))
                launch.targets.append(found[0])
                launch.grads.append(found[1])
            elif state.scalar.size == 1:  # The scalar is checked even if the gradient is empty.
                pending.verdicts.append(state.kind.check(state.scalar))
        before, self._tables = self._tables, {}
        for launch in alike.values():
            ids = tuple(map(id, launch.targets))  # The entry keeps these from being reused.
            self._tables[ids] = before.get(ids) or (launch.targets, launch.new_table())
            launch.run_table = self._tables[ids][1].bind(launch.grads)
        return list(alike.values())


class _Launch:
    """Targets that one kernel call can serve, with their gradients. `state` is the first one's."""

    def __init__(self, config: Config, state: ParamState) -> None:
        self.config, self.state = config, state
        self.limit: float = config.limits[state.dtype.itemsize == 8]
        self.targets: list[Target] = []
        self.grads: list[Array] = []
        self.run_table: Callable[[Update], Array]
        self._guard: Guard | None = None

    def new_table(self) -> UpdateTable:
        return kernels_for(self.state.param).update_table(self.targets, self.grads[0].dtype)

    def check(self) -> list[Array]:
        """Check the rate, the rows and the scalars, and return the verdicts."""
        verdicts, lr, least = [], self.config.updates[0].lr, self.config.least_lr
        if not isinstance(lr, float):  # One on the host has been checked already.
            verdicts.append(((lr >= least) & np.isfinite(lr)).reshape(()))
            checks.require(verdicts[0], functools.partial(_refuse_lr, least))
        scalars = []
        for target in self.targets:
            scalar, rows = target.scalar, target.rows
            if rows is not None and self.state.device is not None:
                verdicts.append(check_rows(rows, len(target.param)))
            if rows is not None and len(scalar) > 1:
                scalar = scalar[rows.clip(0, len(scalar) - 1)]  # Bad rows raise later on a GPU.
            scalars.append(scalar)
        joined = scalars[0] if len(scalars) == 1 else np.concatenate(scalars)
        return [*verdicts, self.state.kind.check(joined)]

    def can_guard_itself(self) -> bool:
        return self.state.device is not None and all(len(t.scalar) == 1 for t in self.targets)

    def guard(self) -> Array:
        """Have the first kernel do the work of `check`, and return the flag that it will set."""
        passed, is_count = self.state.library.empty((), bool), self.state.kind.is_count
        self._guard = Guard(is_count, self.config.least_lr, checks.new_verdicts((3,)), passed)
        return self._guard.passed

    def run(self, update: Update, scale: float | Array, gate: Array | None) -> Array:
        """Run `update` on the gradients times `scale`. Return partial sums of their squares."""

        def here(value: Any) -> float | Array:
            if not on_device(value):
                return float(value)
            return float(to_library(value, np).item()) if self.state.device is None else value

        guard, self._guard = self._guard, None
        gate = None if self.state.device is None else gate
        scale = scale if update.scale == 1 else scale * update.scale
        update = update._replace(lr=here(update.lr), scale=here(scale), gate=gate, guard=guard)
        squares = self.run_table(update)
        if guard is not None:
            heights = {len(target.param) for target in self.targets if target.rows is not None}
            refuse = functools.partial(_refuse, guard, self.state.kind, heights)
            checks.expect(guard.verdicts, refuse)
        return squares


def _refuse(guard: Guard, scalar: Scalar, heights: set[int]) -> None:
    if not guard.verdicts[0]:
        _refuse_lr(guard.least_lr)
    if not guard.verdicts[1]:
        rows = " or ".join(map(str, sorted(heights)))
        raise IndexError(f"an index is out of bounds for a param of {rows} rows; count from 0.")
    scalar.refuse()


def _refuse_lr(least: float) -> None:
    wanted = "finite" if least < 0 else "finite and not negative"
    raise ValueError(f"lr must be {wanted}, so the step was refused.")


def _run(launches: Sequence[_Launch], pending: Pending, policy: Policy) -> bool:
    gate = _checked(launches, pending.verdicts)
    if gate is not None and any(launch.state.device is None for launch in launches):
        checks.settle()  # Kernels on the host cannot be gated.
    scale: float | Array = 1.0
    if policy != Policy():
        scale, is_safe = _inspect(launches, gate, policy)
        if on_device(is_safe):
            gate = is_safe if gate is None else gate & is_safe
        elif not is_safe:
            return False
    for launch in launches:
        for update in launch.config.updates:
            launch.run(update, scale, gate)
    for write_back in pending.copies:
        write_back()
    return True


def _device_of(states: Sequence[ParamState]) -> Any:
    devices = {state.device: state.param.device for state in states if state.device is not None}
    if len(devices) > 1:
        raise ValueError("These parameters are on several GPUs; use one optimizer for each.")
    return devices.popitem()[1] if devices else contextlib.nullcontext()


def _checked(launches: Sequence[_Launch], verdicts: Sequence[Array]) -> Any:
    """Check the launches. Return the AND of all verdicts that are on a device, or None."""
    late = [verdict for verdict in verdicts if on_device(verdict)]
    if len(launches) == 1 and not late and launches[0].can_guard_itself():
        return launches[0].guard()
    late += [verdict for launch in launches for verdict in launch.check() if on_device(verdict)]
    if len(late) > 2:
        return np.stack(late).all()
    return functools.reduce(operator.and_, late) if late else None


@np.errstate(all="ignore")
def _inspect(launches: Sequence[_Launch], gate: Array | None, policy: Policy) -> tuple[Any, Any]:
    """Read the gradients once. Return the factor that clips them, and whether to go on."""
    strictest, max_norm = min(launches, key=lambda launch: launch.limit), policy.max_norm
    limit = strictest.limit if max_norm is None or max_norm > strictest.limit else Limits().float64
    norm = _norm(launches, gate, may_be_huge=limit > _SQUARABLE)
    scale = 1.0 if max_norm is None else np.minimum(max_norm / (norm + _NORM_EPSILON), 1.0)
    if not (policy.skip_nonfinite or policy.check_finite):
        return scale, True
    is_safe, dtype = norm <= limit, state_dtype(strictest.state.param)

    def refuse() -> None:
        large = f", or has a norm above {limit:.2g}, which could overflow the {dtype} state"
        raise FloatingPointError(
            f"A gradient is NaN or infinite{large * (limit < Limits().float64)}; nothing was "
            "changed. Lower lr, or skip such steps with skip_nonfinite=True."
        )

    if not policy.skip_nonfinite:
        checks.require(is_safe, refuse)
    return scale, is_safe


def _norm(launches: Sequence[_Launch], gate: Array | None, may_be_huge: bool) -> Array:
    """Return the norm of all the gradients together. Unless `may_be_huge`, it may overflow."""

    def norm_at(scale: float, gate: Array | None) -> Array:
        measuring = Update(measure, advances=False)
        totals = [launch.run(measuring, scale, gate).sum() for launch in launches]
        if not all(map(on_device, totals)):
            totals = [np.float64(total.item()) for total in totals]
        return np.sqrt(functools.reduce(operator.add, totals))

    norm = norm_at(1.0, gate)
    if not may_be_huge or all(launch.state.dtype.itemsize < 8 for launch in launches):
        return norm
    # Finite float64 gradients can overflow when squared. A device runs this only if they may have.
    overflowed = norm == np.inf
    if on_device(norm):
        gate = overflowed if gate is None else gate & overflowed
    elif not overflowed:
        return norm
    return np.where(overflowed, norm_at(_SHRINK, gate) / _SHRINK, norm)
