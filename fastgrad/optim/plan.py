"""One optimizer step over many parameters: all of it is written, or none."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

from fastgrad.backend import Array, address
from fastgrad.backend.device import checks
from fastgrad.backend.device.gate import is_torch
from fastgrad.backend.layout.memory import span_of
from fastgrad.optim import clipping, operands
from fastgrad.optim.config import Config, Policy
from fastgrad.optim.footprint import Footprint
from fastgrad.optim.launch import Launch, gate_of
from fastgrad.optim.readings import Readings
from fastgrad.optim.state import ParamState, Pending, State

_NOTHING, _NONE_PENDING, _UNCHECKED = Footprint([]), Pending([], []), Policy()
_NO_VERSIONS = operands.Versions([])
_NEEDS = operator.attrgetter("moments", "per_row")  # What a config asks of the state.

Member = tuple[int, Any, State]
"""The number of a group, a parameter in it, and its state."""


class Plan:
    """Takes steps. One that is like the last reuses its checks and its kernels' tables.

    It notices by itself when a parameter changes. If its state is replaced, call `forget`. It holds
    only the last step's parameters, so that those which are dropped can be freed.
    """

    def __init__(self) -> None:
        # By the parameter's id, which stays unique while the entry holds the parameter.
        self._known: dict[int, tuple[Any, ParamState, Any]] = {}
        self._states: list[ParamState] = []
        self._versions = _NO_VERSIONS  # Of the last step's parameters.
        self._written = _NOTHING
        self._device: Any = contextlib.nullcontext()
        self._launches: list[Launch] = []
        self._outline: Any = None  # The last step's, if its launches can be used again.
        self._reaches: list[tuple[int, int]] = []  # Of its gradients.
        self.last_taken_for: object = None  # The caller's own mark, which the next `step` clears.

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, ()  # Addresses mean nothing to a copy.

    def forget(self, param: Any) -> None:
        """Have the next step check a parameter and its state anew."""
        self._known.pop(id(param), None)
        self._outline = None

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
        self.last_taken_for = None
        stepping, grads, rows, addresses, layouts = [], [], [], [], []
        for member, value in zip(members, given, strict=True):
            if value is not None:
                grad, own, at, layout = operands.located_gradient(value, member[1])
                stepping.append(member)
                grads.append(grad)
                rows.append(own)
                addresses.append(at)
                layouts.append(layout)
        is_like = _outline(configs, stepping, layouts) == self._outline
        is_like = is_like and not self._writes_to(grads, rows, addresses)
        if not is_like:
            self._outline = None
            self._versions = operands.Versions([param for _, param, _ in stepping])
            self._check_states(configs, stepping)
        checks.settle(wait=False)
        with self._device:
            pending = _NONE_PENDING
            if not is_like:
                pending = Pending([], [])
                grads, rows = self._prepare(stepping, grads, rows, pending), []
                before, addresses = addresses, list(map(address, grads))
                if addresses == before and all(state.is_ready for state in self._states):
                    self._outline = _outline(configs, stepping, layouts)
                    self._reaches = list(map(_reach, grads))
            rows = rows if any(rows) else []
            return self._take(configs, addresses, rows, pending, policy, readings)

    def repeat(
        self, configs: Sequence[Config], addresses: list[int], policy: Policy, readings: Readings
    ) -> bool:
        """Take the last step again on the host, with dense gradients that lie at `addresses`.

        The caller has seen that the parameters, their state and the gradients' layouts are as they
        were. Return False if `step` must do it instead.
        """
        if self._outline is None or self._outline[0] != list(map(_NEEDS, configs)):
            return False
        if self._written.meets(addresses, self._reaches):
            return False
        self._take(configs, addresses, [], _NONE_PENDING, policy, readings)
        return True

    def _take(
        self,
        configs: Sequence[Config],
        addresses: list[int],
        rows: list[Any],
        pending: Pending,
        policy: Policy,
        readings: Readings,
    ) -> bool:
        for launch in self._launches:
            launch.bind(configs, addresses, rows)
        readings.norm = None
        if not (self._launches and _run(self._launches, pending, policy, readings)):
            return False
        self._versions.count_write()
        return True

    def _writes_to(self, grads: list[Any], rows: list[Any], addresses: list[int]) -> bool:
        """Return whether the step may change gradients that are laid out like the last ones."""
        reaches = self._reaches
        if any(rows):  # Their number may be new.
            triples = zip(grads, rows, reaches, strict=True)
            reaches = [_reach(grad) if own else reach for grad, own, reach in triples]
        return self._written.meets(addresses, reaches)

    def _check_states(self, configs: Sequence[Config], members: Sequence[Member]) -> None:
        states, kept = [], {}
        for group, param, state in members:
            key = _NEEDS(configs[group]), operands.fingerprint(param)
            known = self._known.get(id(param))
            if known is None or known[0] != key:
                known = key, ParamState(configs[group], param, state), param
            kept[id(param)] = known
            states.append(known[1])
        self._known = kept
        if states != self._states:
            written = Footprint(named for state in states for named in state.written)
            self._states, self._written, self._device = states, written, _device_of(states)

    def _prepare(
        self, members: Sequence[Member], grads: list[Array], rows: list[Any], pending: Pending
    ) -> list[Array]:
        """Make the launches, and return the gradients as their kernels read them."""
        alike: dict[Any, Launch] = {}
        ready = list(grads)
        for i, ((group, param, _), state) in enumerate(zip(members, self._states, strict=True)):
            if is_torch(ready[i]):
                ready[i], _ = operands.gradient(ready[i], param)
            if found := state.target(ready[i], rows[i], self._written, pending):
                target, ready[i] = found
                # Sparse targets may be new at each step, so on the host they have their own table.
                apart, dtype = rows[i] is not None and state.device is None, ready[i].dtype
                key = group, state.device, state.dtype, dtype, apart
                launch = alike.get(key) or alike.setdefault(key, Launch(group, state, dtype))
                launch.targets.append(target)
                launch.places.append(i)
            elif state.scalar.size == 1:  # The scalar is checked even if the gradient is empty.
                pending.verdicts.append(state.kind.check(state.scalar))
        tables = {tuple(map(id, launch.targets)): launch.table for launch in self._launches}
        for launch in alike.values():
            launch.prepare(tables.get(tuple(map(id, launch.targets))))
        self._launches = list(alike.values())
        return ready


def _outline(configs: Sequence[Config], members: Sequence[Member], layouts: list[Any]) -> Any:
    """Return all about a step that its checks and its targets depend on."""
    params = [(group, id(param), operands.fingerprint(param)) for group, param, _ in members]
    return list(map(_NEEDS, configs)), params, layouts


def _reach(array: Array) -> tuple[int, int]:
    """Return where an array's memory starts and ends, from its address."""
    (start, end), at = span_of(array), address(array)
    return start - at, end - at


def _run(launches: Sequence[Launch], pending: Pending, policy: Policy, readings: Readings) -> bool:
    gate = gate_of(launches, pending.verdicts)
    if gate is not None and any(launch.state.device is None for launch in launches):
        checks.settle()  # Kernels on the host cannot be gated.
    scale: float | Array = 1.0
    if policy != _UNCHECKED:
        scale, is_safe = clipping.inspect(launches, gate, policy, readings)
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
