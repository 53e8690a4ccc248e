"""Steps groups of parameters, and remembers what it checked so that the next step starts sooner."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.arrays import as_array, to_host, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.gate import detached
from fastgrad.optim import operands
from fastgrad.optim.footprint import Footprint
from fastgrad.optim.recipes import Recipe, flag, positive
from fastgrad.optim.slots import REMAINDER, ParamState
from fastgrad.optim.update import Policy, Work, run
from fastgrad.tensor.dispatch import is_sparse

Options = Mapping[str, Any]
State = Mapping[str, Any]
Member = tuple[Any, State, Any]  # A parameter, its state and its gradient.


def make_slot(recipe: Recipe, param: Any, state: State) -> ParamState:
    """Check a parameter and its state, given in any library's arrays."""
    array = operands.target(param, "param")
    names = recipe.kept_names(array) if REMAINDER in state else recipe.state_names()
    arrays = {name: operands.target(state[name], name) for name in names}
    for name in arrays:
        if operands.mask_of(state[name]) is not None or is_sparse(state[name]):
            raise TypeError(f"{name} must be a plain dense array, not a masked or sparse one.")
    if is_sparse(param) and (recipe.per_row or arrays[recipe.scalar.name].size != 1):
        raise ValueError(f"{recipe.scalar.name} must have one element for a sparse param.")
    moments = [(name, arrays[name]) if name else None for name in recipe.moments]
    scalar, valid = arrays[recipe.scalar.name], operands.mask_of(param)
    return ParamState(array, moments, recipe.scalar, scalar, valid, arrays.get(REMAINDER))


def loaded_state(recipe: Recipe, param: Array, saved: State) -> dict[str, Array]:
    """Return a checked copy of a parameter's saved state, beside `param` and laid out like it."""
    if (scalar := recipe.scalar.name) not in saved:
        raise ValueError(f"A parameter's state must hold {scalar}, but has {list(saved)}.")
    state = {}
    for name, value in saved.items():
        own = state[name] = recipe.fresh(name, param)
        with np.errstate(over="ignore"):
            array = to_host(as_array(detached(value))).astype(own.dtype, copy=False)
        if array.shape != own.shape:
            raise ValueError(
                f"This state's {name} has shape {array.shape}, where its parameter needs "
                f"{own.shape}; is it from another model?"
            )
        for end in (array.min(), array.max()) if array.size else ():
            if not recipe.admits(name, end):
                raise ValueError(
                    f"This state cannot be stepped from: an entry of {name} is {end}. It is "
                    "damaged, or a gradient was not finite or too large; load an earlier one."
                )
        own[...] = to_library(array, library_of(own))
    return state


def policy_of(groups: Sequence[Options], check_finite: bool = False) -> Policy:
    """Return `max_grad_norm` and `skip_nonfinite`, which concern all the groups together."""
    first = groups[0]
    for name in ("max_grad_norm", "skip_nonfinite"):
        if any(group[name] != first[name] for group in groups[1:]):
            raise ValueError(f"{name} concerns the whole step; give every group the same.")
    max_norm, skip = first["max_grad_norm"], flag("skip_nonfinite", first["skip_nonfinite"])
    max_norm = None if max_norm is None else positive("max_grad_norm", max_norm)
    return Policy(max_norm, skip, flag("check_finite", check_finite))


class Stepper:
    """Notices a change in a parameter by itself. After a change in state, make a new one."""

    def __init__(self) -> None:
        # By the parameter's id, which stays unique while the entry holds the parameter.
        self._known: dict[int, tuple[Any, ParamState, Any]] = {}
        self._slots: list[ParamState] = []
        self._written = Footprint([])

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, ()  # Addresses mean nothing to a copy.

    def step(self, groups: Iterable[tuple[Recipe, Iterable[Member]]], policy: Policy) -> None:
        """Take one step. The caller makes it `atomic`."""
        work, slots, params = [], [], []
        for recipe, members in groups:
            updates, needs = [], (recipe.moments, recipe.per_row)
            for param, state, grad in members:
                fingerprint = needs, operands.fingerprint(param)
                known = self._known.get(id(param))
                if known is None or known[0] != fingerprint:
                    known = self._known[id(param)] = fingerprint, _slot(recipe, param, state), param
                values, rows = operands.gradient(grad, param)
                updates.append((known[1], values, rows))
                slots.append(known[1])
                params.append(param)
            work.append(Work(recipe.sweeps, updates, recipe.limits))
        if slots != self._slots:
            self._written = Footprint(named for slot in slots for named in slot.written)
            self._slots = slots
        if run(work, self._written, policy):
            for param in params:
                operands.count_write(param)


def _slot(recipe: Recipe, param: Any, state: State) -> ParamState:
    slot = make_slot(recipe, param, state)
    if slot.scalar.shape != recipe.scalar_shape(slot.param):
        raise ValueError("per_row cannot change once there is state; make a new optimizer.")
    return slot
