"""One optimizer step over many parameters: all of it is written, or none.

On the host a bad value raises before the first write. On a device the host does not wait: each
check leaves a boolean there, its *verdict*. Together those make the *gate*, without which the
kernels write nothing, and the exception follows once the host has read the verdicts.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import kernels_for, on_device
from fastgrad.kernels.formulas.updates import measure
from fastgrad.kernels.interface import Guard, Target, Update, UpdateTable
from fastgrad.optim import operands
from fastgrad.optim.config import Config, Limits, Policy, Scalar
from fastgrad.optim.footprint import Footprint
from fastgrad.optim.readings import Readings
from fastgrad.optim.state import ParamState, Pending, State, check_rows

_NORM_EPSILON = 1e-6  # As in PyTorch's clip_grad_norm_.
_SHRINK = 2.0**-600  # No finite float64 times this has a square that overflows.
_TINY = 2.0**-450  # A smaller norm may have lost squares to underflow.
_NOTHING, _NONE_PENDING = Footprint([]), Pending([], [])
_MEASURE, _UNCHECKED, _LARGEST = Update(measure, advances=False), Policy(), Limits().float64
_LIMIT = operator.attrgetter("limit")
_NEEDS = operator.attrgetter("moments", "per_row")  # What a config asks of the state.

Member = tuple[int, Any, State]
"""The number of a group, a parameter in it, and its state."""


class Plan:
    """Takes steps. One that is like the last reuses its checks and its kernels' tables.

    It notices by itself when a parameter changes. If its state is replaced, call `forget`.
    """

    def __init__(self) -> None:
        # By the parameter's id, which stays unique while the entry holds the parameter.
        self._known: dict[int, tuple[Any, ParamState, Any]] = {}
        self._states: list[ParamState] = []
        self._written = _NOTHING
        self._device: Any = contextlib.nullcontext()
        self._launches: list[_Launch] = []
        self._needs: list[Any] = []
        self._outlines: list[Any] = []  # The last step's, if its launches can be used again.

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, ()  # Addresses mean nothing to a copy.

    def forget(self, param: Any) -> None:
        """Have the next step check a parameter and its state anew."""
        self._known.pop(id(param), None)
        self._outlines = []

    def step(
        self,
        configs: Sequence[Config],
        members: Sequence[Member],
        given: Sequence[Any],
        policy: Policy,
        readings: Readings,
    ) -> bool:
        """Update each member that is `given` a gradient, inside `atomic()`.

        Enter what the step finds in `readings`. Return False if it surely wrote nothing.
        """
        stepping, grads, rows, needs = [], [], [], list(map(_NEEDS, configs))
        is_like, outlines = needs == self._needs, iter(self._outlines)
        for member, value in zip(members, given, strict=True):
            if value is not None:
                grad, own = operands.gradient(value, member[1])
                stepping.append(member)
                grads.append(grad)
                rows.append(own)
                is_like = is_like and _outline(member, grad, own) == next(outlines, None)
        is_like = is_like and len(grads) == len(self._outlines) > 0
        if not is_like or self._written.may_overlap(*grads):
            self._needs, self._outlines = needs, []
            self._check_states(configs, stepping)
        checks.settle(wait=False)
        with self._device:
            pending = _NONE_PENDING
            if not self._outlines:
                pending = Pending([], [])
                grads, rows = self._prepare(stepping, grads, rows, pending), []
            rows = rows if any(rows) else []
            for launch in self._launches:
                launch.bind(configs, grads, rows)
            readings.norm = None
            if not (self._launches and _run(self._launches, pending, policy, readings)):
                return False
        for _, param, _ in stepping:
            operands.count_write(param)
        return True

    def _check_states(self, configs: Sequence[Config], members: Sequence[Member]) -> None:
        states = []
        for group, param, state in members:
            key = _NEEDS(configs[group]), operands.fingerprint(param)
            known = self._known.get(id(param))
            if known is None or known[0] != key:
                checked = ParamState(configs[group], param, state)
                known = self._known[id(param)] = key, checked, param
            states.append(known[1])
        if states != self._states:
            written = Footprint(named for state in states for named in state.written)
            self._states, self._written, self._device = states, written, _device_of(states)

    def _prepare(
        self, members: Sequence[Member], grads: list[Array], rows: list[Any], pending: Pending
    ) -> list[Array]:
        """Make the launches, and return the gradients as their kernels read them."""
        alike: dict[Any, _Launch] = {}
        ready = list(grads)
        for i, ((group, _, _), state) in enumerate(zip(members, self._states, strict=True)):
            if found := state.target(grads[i], rows[i], self._written, pending):
                target, ready[i] = found
                # Sparse targets may be new at each step, so on the host they have their own table.
                apart, dtype = rows[i] is not None and state.device is None, ready[i].dtype
                key = group, state.device, state.dtype, dtype, apart
                launch = alike.get(key) or alike.setdefault(key, _Launch(group, state, dtype))
                launch.targets.append(target)
                launch.places.append(i)
            elif state.scalar.size == 1:  # The scalar is checked even if the gradient is empty.
                pending.verdicts.append(state.kind.check(state.scalar))
        tables = {tuple(map(id, launch.targets)): launch.table for launch in self._launches}
        for launch in alike.values():
            launch.prepare(tables.get(tuple(map(id, launch.targets))))
        self._launches = list(alike.values())
        if all(state.is_ready for state in self._states):
            self._outlines = list(map(_outline, members, grads, rows))
        return ready


def _outline(member: Member, grad: Array, rows: operands.RowNumbers | None) -> Any:
    """Return all about a member that its checks and its target depend on."""
    # Sorted rows are known to fit the parameter, and may be of any number but 0.
    shape = grad.shape if rows is None else rows.are_sorted and grad.size > 0
    group, param, _ = member
    return (
        group,
        id(param),
        operands.fingerprint(param),
        shape,
        grad.strides,
        grad.dtype,
        grad.device,
    )


class _Launch:
    """Targets of a group that one kernel call can serve. `state` is the first one's."""

    config: Config
    limit: float

    def __init__(self, group: int, state: ParamState, grad_dtype: np.dtype[Any]) -> None:
        self.group, self.state, self._grad_dtype = group, state, grad_dtype
        self.targets: list[Target] = []
        self.places: list[int] = []  # Of their gradients, among those of the step.

    def prepare(self, table: UpdateTable | None) -> None:
        """Finish the launch once it has its targets. `table` is theirs, if they have had one."""
        kernels = kernels_for(self.state.param)
        self.table = table or kernels.update_table(self.targets, self._grad_dtype)
        self._scalars = [target.scalar for target in self.targets]
        self._has_one_scalar_each = max(map(len, self._scalars)) == 1

    def bind(self, configs: Sequence[Config], grads: Sequence[Array], rows: Sequence[Any]) -> None:
        """Take this step's options, gradients and any new rows, which the caller keeps alive."""
        self.config = configs[self.group]
        self.limit = self.config.limits[self.state.dtype.itemsize == 8]
        numbers = rows and [rows[i] and rows[i].numbers for i in self.places]
        own = grads if len(grads) == len(self.places) else [grads[i] for i in self.places]
        self._run = self.table.bind(own, numbers)
        self._guard: Guard | None = None

    def check(self) -> list[Array]:
        """Check the rate, the rows and the scalars, and return the verdicts."""
        verdicts, lr, least = [], self.config.updates[0].lr, self.config.least_lr
        if not isinstance(lr, float):  # One on the host has been checked already.
            verdicts.append(((lr >= least) & np.isfinite(lr)).reshape(()))
            checks.require(verdicts[0], functools.partial(_refuse_lr, least))
        if self.state.device is None and self._has_one_scalar_each:
            self.state.kind.check_numbers(map(np.ndarray.item, self._scalars))
            return verdicts
        scalars = []
        for target in self.targets:
            scalar, rows = target.scalar, target.rows
            if rows is not None and target.order is not None and self.state.device is not None:
                verdicts.append(check_rows(rows, len(target.param)))
            if rows is not None and len(scalar) > 1:
                scalar = scalar[rows.clip(0, len(scalar) - 1)]  # Bad rows raise later on a GPU.
            scalars.append(scalar)
        joined = scalars[0] if len(scalars) == 1 else np.concatenate(scalars)
        return [*verdicts, self.state.kind.check(joined)]

    def can_guard_itself(self) -> bool:
        return self.state.device is not None and self._has_one_scalar_each

    def guard(self) -> Array:
        """Have the first kernel do the work of `check`, and return the flag that it will set."""
        passed, is_count = self.state.library.empty((), bool), self.state.kind.is_count
        self._guard = Guard(is_count, self.config.least_lr, checks.new_verdicts((3,)), passed)
        return self._guard.passed

    def run(self, update: Update, scale: float | Array, gate: Array | None) -> Array:
        """Run `update` on the gradients times `scale`. Return partial sums of their squares."""
        if self.state.device is None:
            if type(update.lr) is not float or type(scale) is not float or scale != 1:
                update = update._replace(lr=_number(update.lr), scale=_number(scale) * update.scale)
            return self._run(update)
        guard, self._guard = self._guard, None
        scale = scale if update.scale == 1 else scale * update.scale
        lr, scale = (x if on_device(x) else float(x) for x in (update.lr, scale))
        squares = self._run(update._replace(lr=lr, scale=scale, gate=gate, guard=guard))
        if guard is not None:
            heights = {len(target.param) for target in self.targets if target.rows is not None}
            refuse = functools.partial(_refuse, guard, self.state.kind, heights)
            checks.expect(guard.verdicts, refuse)
        return squares


def _number(value: Any) -> float:
    return float(to_library(value, np).item() if on_device(value) else value)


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


def _run(launches: Sequence[_Launch], pending: Pending, policy: Policy, readings: Readings) -> bool:
    gate = _checked(launches, pending.verdicts)
    if gate is not None and any(launch.state.device is None for launch in launches):
        checks.settle()  # Kernels on the host cannot be gated.
    scale: float | Array = 1.0
    if policy != _UNCHECKED:
        scale, is_safe = _inspect(launches, gate, policy, readings)
        if not isinstance(is_safe, bool):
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
    late = list(filter(on_device, verdicts))
    if len(launches) == 1 and not late and launches[0].can_guard_itself():
        return launches[0].guard()
    for launch in launches:
        late += filter(on_device, launch.check())
    if len(late) > 2:
        return np.stack(late).all()
    return functools.reduce(operator.and_, late) if late else None


def _inspect(
    launches: Sequence[_Launch], gate: Array | None, policy: Policy, readings: Readings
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


def _norm(launches: Sequence[_Launch], scale: float | Array, gate: Array | None) -> Any:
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


def _norm_in_range(launches: Sequence[_Launch], gate: Array | None) -> Any:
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


def _grad_norm(launches: Sequence[_Launch], gate: Array | None) -> Any:
    """Return the norm of all the gradients: a float, unless all are on a device."""
    wide = [launch for launch in launches if launch.state.dtype.itemsize == 8]
    narrow = [launch for launch in launches if launch.state.dtype.itemsize < 8]
    if not (wide and narrow):
        return _norm_in_range(wide, gate) if wide else _norm(narrow, 1.0, gate)
    norms = _norm_in_range(wide, gate), _norm(narrow, 1.0, gate)
    return np.hypot(*norms) if all(map(on_device, norms)) else math.hypot(*map(float, norms))
