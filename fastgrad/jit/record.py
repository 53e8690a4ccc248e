"""One run of a function under a tape, and all that a replay needs to know of it."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.autograd.storage import Storage
from fastgrad.autograd.variable import new_untracked
from fastgrad.backend import Array, address
from fastgrad.backend.device import checks
from fastgrad.backend.device.tracing import Unrecordable
from fastgrad.backend.layout.masks import is_all_true
from fastgrad.backend.layout.memory import span_of, window
from fastgrad.jit.arguments import describe_tensor, is_input
from fastgrad.jit.recorder import Recorder
from fastgrad.jit.results import Results
from fastgrad.jit.steps import Buffers, Call
from fastgrad.jit.templates import Slot, mapped
from fastgrad.jit.tracers import Traced
from fastgrad.jit.watching import Shadow, watched, with_families
from fastgrad.optim.base import Optimizer
from fastgrad.tensor.core import Tensor


class Trace(NamedTuple):
    """A recorded program, and how it meets the caller.

    Its slots are a call's inputs, then those of the `gradients`, and then the results' tensors.
    """

    steps: list[Call]
    buffers: Buffers
    slots: dict[int, int]  # The slot of each buffer that comes with a call.
    fixed: dict[int, Array]  # The memory of each buffer that belongs to a reached tensor.
    guards: list[tuple[Tensor, str, Any]]  # Attributes that must stay the same objects.
    gradients: list[tuple[Tensor, list[Hashable]]]  # Whose `.grad` is an input, with its key.
    results: Results

    def differs_from(self, other: "Trace") -> bool:
        """Return whether two runs of one function, on the same inputs, did different things."""
        ours, theirs = (
            [*x.steps, x.results.returned, *(_content(buffer) for buffer in x.buffers)]
            for x in (self, other)
        )
        pairs = zip(ours, theirs, strict=False)
        return len(ours) != len(theirs) or any(a != b and _text(a) != _text(b) for a, b in pairs)


def _content(buffer: Any) -> Any:
    return buffer.whole, None if buffer.value is None else buffer.value.base


def _text(value: Any) -> str:
    """A NaN is unequal to itself, and so is a closure that is made anew."""
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


class ArgumentChanged(Exception):
    """The function has changed a list or a dict that it was given."""


def record(
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    tensors: Sequence[Tensor],
    optimizers: Sequence[Optimizer],
) -> Trace:
    """Run `function` on tracers, and leave no mark on any array or tensor.

    Raise `Unrecordable` if a replay could not do what it did, or if it raises.
    """
    checks.settle()
    tape = Recorder(optimizers)
    tensors = with_families(tensors)
    inputs = _Inputs(tape, tensors)
    try:
        with tape.undo, watched(tensors), tape.running(), np.errstate(**_quiet()):
            args, options = mapped(inputs.argument, arguments)
            before = _contents((args, options))
            returned = function(*args, **options)
            if _contents((args, options)) != before:
                raise ArgumentChanged
            results = inputs.results(returned)
            tape.untraced(checks.settle)
    except ArgumentChanged:
        raise
    except (Exception, Unrecordable) as error:
        reason = str(error) if isinstance(error, Unrecordable) else f"it raises {error!r}"
        raise Unrecordable(tape.obstacle or reason) from error
    if tape.obstacle:
        raise Unrecordable(tape.obstacle)
    slots, fixed = inputs.slots, inputs.fixed
    return Trace(tape.steps, tape.buffers, slots, fixed, inputs.guards, inputs.gradients, results)


def _quiet() -> Any:
    return {name: how if how == "raise" else "ignore" for name, how in np.geterr().items()}


def _contents(value: Any) -> Any:
    return mapped(id, value)


class _Inputs:
    """Makes the tracers that a function gets, and remembers where each came from."""

    def __init__(self, tape: Recorder, tensors: Sequence[Tensor]) -> None:
        self._tape, self._count = tape, itertools.count()
        self.slots: dict[int, int] = {}
        self.fixed: dict[int, Array] = {}
        self.guards: list[tuple[Tensor, str, Any]] = []
        self.gradients: list[tuple[Tensor, list[Hashable]]] = []
        self._standins: list[tuple[Tensor, Slot]] = []
        self._storages: dict[int, tuple[Storage, Tensor]] = {}  # By the real one's id.
        self._arrays = self._reached(tensors)
        for tensor in tensors:
            tape.shadows[id(tensor)] = Shadow(tensor, functools.partial(self._first, tensor))

    def _reached(self, tensors: Sequence[Tensor]) -> dict[int, Traced]:
        """Return a tracer for each of the tensors' arrays. Those that overlap share a buffer."""
        owners = [(x, t) for t in tensors for x in (t._array, t._valid) if not is_all_true(x)]
        groups: list[tuple[int, int, list[tuple[Array, Tensor]]]] = []
        for array, tensor in sorted(owners, key=lambda pair: span_of(pair[0])):
            low, high = span_of(array)
            if groups and low < groups[-1][1]:
                low, end, members = groups.pop()
                groups.append((low, max(high, end), [*members, (array, tensor)]))
            else:
                groups.append((low, high, [(array, tensor)]))
        found = {}
        for low, high, members in groups:
            root = first = members[0][0]
            if len(members) > 1 and first.size:
                shape, strides = ((high - low) // first.itemsize,), (first.itemsize,)
                root = self._tape.untraced(window, first, low - address(first), shape, strides)
            memory = self._tape.varying(root, "input")._origin
            self.fixed[memory.buffer] = root
            if len({id(tensor._storage) for x, tensor in members if x is tensor._array}) > 1:
                memory.refusal = "it writes to memory that tensors share through fg.asarray"
            found.update({id(array): self._tape.traced(array, memory) for array, _ in members})
        self._tape.of_tensors += found.values()
        return found

    def _first(self, tensor: Tensor, name: str, real: Any) -> Any:
        """Return what stands in for an attribute of a reached tensor."""
        if name == "_unwatched":
            return None
        if name == "_grad" and real is not None:
            if not isinstance(real, Tensor) or real._pattern is not None:
                self._tape.give_up("a tensor has a sparse gradient from before the call")
            self.gradients.append((tensor, key := []))
            describe_tensor(real, key, [])
            return self._standin(real)
        if name == "_node" and tensor._base is not None:
            return None  # A view derives it again.
        if name == "_node" and real is not None and real.op is not None:
            self._tape.give_up("it uses a tensor that has a history")
        self.guards.append((tensor, name, real))
        if name == "_storage":
            return self._storages.setdefault(id(real), (Storage(), tensor))[0]
        return self._arrays.get(id(real), real)

    def argument(self, value: Any) -> Any:
        """Return what stands in for one of the leaves of the arguments."""
        if id(value) in self._tape.shadows or not self._tape.untraced(is_input, value):
            if self._tape.untraced(is_input, value):
                self._tape.give_up("an argument is also reached in another way")
            return value
        if isinstance(value, Tensor):
            return self._standin(value)
        return self._input(np.asarray(value) if type(value) is np.memmap else value)

    def _input(self, value: Any) -> Any:
        slot = next(self._count)
        if value is None or (getattr(value, "dtype", None) == bool and is_all_true(value)):
            return value
        if type(value) is np.ndarray and not value.flags.aligned:
            self._tape.give_up("an argument is not aligned in memory")
        tracer = self._tape.varying(value, "input")
        self.slots[tracer._origin.buffer] = slot
        return tracer

    def _standin(self, real: Tensor) -> Tensor:
        slot = Slot(next(self._count))
        made = new_untracked(type(real), self._input(real._array), self._input(real._valid))
        made._pattern, made._layout, made._read_only = real._pattern, real._layout, real._read_only
        made._storage = Storage()
        if real._unrounded is not None:
            self._tape.give_up("it adds to a float16 gradient")
        self._tape.of_tensors.append(made._array)
        self._standins.append((made, slot))
        return made

    def results(self, returned: Any) -> Results:
        """Return what a replay is to give back, and to do to the tensors."""
        tape, shadows = self._tape, list(self._tape.shadows.values())
        if any(standin._node is not None or standin._grad for standin, _ in self._standins):
            tape.give_up("it gives an argument a history or a gradient")
        owners: dict[int, Any] = {id(x._storage): slot for x, slot in self._standins}
        owners |= {id(storage): tensor for storage, tensor in self._storages.values()}
        for param in tape.stepped:
            param._storage.version -= 1
        storages = [x._storage for x, _ in self._standins]
        storages += [storage for storage, _ in self._storages.values()]
        writes = [(owners[id(x)], x.version) for x in storages if x and x.version]
        known = {id(x): slot for x, slot in self._standins}
        known |= {id(shadow.tensor): shadow.tensor for shadow in shadows}
        gradients = []
        for shadow in shadows:
            for name, value in shadow.changes().items():
                if name == "_grad":
                    gradients.append((shadow.tensor, value))
                elif name != "_unwatched" and not (name == "_node" and shadow.get("_base")):
                    what = "the history" if name in ("_node", "_accumulates") else f"`{name}`"
                    tape.give_up(f"it changes {what} of a tensor that outlives the call")
        results = Results(tape, known, owners, next(self._count))
        results.add(returned, gradients, writes)
        return results
