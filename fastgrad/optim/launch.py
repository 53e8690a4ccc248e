"""One kernel call of a step, and the checks that come before it.

On the host a bad value raises before the first write. On a device the host does not wait: each
check leaves a boolean there, its *verdict*. Together those make the *gate*, without which the
kernels write nothing, and the exception follows once the host has read the verdicts.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import kernels_for, on_device
from fastgrad.kernels.interface import Guard, Target, Update, UpdateTable
from fastgrad.optim.config import Config, Scalar
from fastgrad.optim.state import ParamState, check_rows


class Launch:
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

    def bind(self, configs: Sequence[Config], grads: Sequence[int], rows: Sequence[Any]) -> None:
        """Take this step's options, gradients' addresses and any new rows."""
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


def gate_of(launches: Sequence[Launch], verdicts: Sequence[Array]) -> Any:
    """Check the launches. Return the AND of all verdicts that are on a device, or None."""
    late = list(filter(on_device, verdicts))
    if len(launches) == 1 and not late and launches[0].can_guard_itself():
        return launches[0].guard()
    for launch in launches:
        late += filter(on_device, launch.check())
    if len(late) > 2:
        return np.stack(late).all()
    return functools.reduce(operator.and_, late) if late else None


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
