"""One run of a function under a tape, and all that a replay needs to know of it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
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
from fastgrad.jit.reach import Reach
from fastgrad.jit.recorder import Recorder
from fastgrad.jit.results import Results
from fastgrad.jit.steps import Buffers, Call
from fastgrad.jit.tape import STRICT, are_only_warnings
from fastgrad.jit.templates import Slot, mapped
from fastgrad.jit.tracers import Traced, is_array
from fastgrad.jit.watching import Shadow, watched, with_families
from fastgrad.tensor.core import Tensor


class Trace(NamedTuple):
    """A recorded program, and how it meets the caller.

    Its slots are a call's inputs, then those of the `gradients`, and then the results' tensors.
    """

    steps: list[Call]
    buffers: Buffers
    slots: dict[int, int]  # The slot of each buffer that comes with a call.
    fixed: dict[int, Array]  # The memory of each buffer that belongs to a reached tensor.
    plain: list[Array]  # The plain arrays that it reaches, and takes for constants.
    guards: list[tuple[Tensor, str, Any]]  # Attributes that must stay the same objects.
    gradients: list[tuple[Tensor, list[Any]]]  # Whose `.grad` is an input, with its key.
    results: Results


class ArgumentChanged(Exception):
    """The function has changed a list or a dict that it was given."""


def record(function: Callable[..., Any], arguments: Any, reached: Reach) -> Trace:
    """Run `function` on tracers, and leave no mark on any array or tensor.

    Raise `Unrecordable` if a replay could not do what it did, or if it raises.
    """
    if not are_only_warnings(np.geterr()):
        raise Unrecordable(STRICT)
    checks.settle()
    tape = Recorder(reached.optimizers)
    tensors = with_families(reached.tensors)
    inputs = _Inputs(tape, tensors)
    try:
        with tape.undo, watched(tensors), tape.running(), np.errstate(all="ignore"):
            args, options = mapped(inputs.argument, arguments)
            before = _identities((args, options))
            returned = function(*args, **options)
            if _identities((args, options)) != before:
                raise ArgumentChanged
            tape.finish()
            results = inputs.results(returned)
            tape.untraced(checks.settle)
    except ArgumentChanged:
        raise
    except (Exception, Unrecordable) as error:
        reason = str(error) if isinstance(error, Unrecordable) else f"it raises {error!r}"
        with contextlib.suppress(Exception):  # The function will raise these again.
            checks.settle()
        raise Unrecordable(tape.obstacle or reason) from error
    if tape.obstacle:
        raise Unrecordable(tape.obstacle)
    given = inputs.slots, inputs.fixed, reached.arrays, inputs.guards, inputs.gradients
    trace = Trace(tape.steps, tape.buffers, *given, results)
    tape.steps, tape.buffers = [], Buffers()  # The tape is in cycles, and would keep them alive.
    return trace


def _identities(value: Any) -> Any:
    """Return the nesting with each leaf's id, which shows any change to a list or a dict."""
    return mapped(id, value)


class _Inputs:
    """Makes the tracers that a function gets, and remembers where each came from."""

    def __init__(self, tape: Recorder, tensors: Sequence[Tensor]) -> None:
        self._tape, self._count = tape, itertools.count()
        self.slots: dict[int, int] = {}
        self.fixed: dict[int, Array] = {}
        self.guards: list[tuple[Tensor, str, Any]] = []
        self.gradients: list[tuple[Tensor, list[Any]]] = []
        self._standins: list[tuple[Tensor, Slot]] = []
        # So that an argument that comes twice is one object. The key does not say so of gradients.
        self._given: dict[int, tuple[Any, Any]] | None = {}
        self._storages: dict[int, tuple[Storage, Tensor]] = {}  # By the real one's id.
        self._arrays = self._reached(tensors)
        for tensor in tensors:
            tape.shadows[id(tensor)] = Shadow(tensor, functools.partial(self._first, tensor))

    def _reached(self, tensors: Sequence[Tensor]) -> dict[int, Traced]:
        """Return a tracer for each of the tensors' arrays. Those that overlap share a buffer."""
        owners: Any = [(x, t) for t in tensors for x in (t._array, t._valid) if not is_all_true(x)]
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
            origin = self._tape.varying(root, "input")._origin
            self.fixed[origin.buffer] = root
            if len({id(tensor._storage) for x, tensor in members if x is tensor._array}) > 1:
                origin.refusal = "it writes to memory that tensors share through fg.asarray"
            found.update({id(array): self._tape.traced(array, origin) for array, _ in members})
        self._tape.of_tensors += found.values()
        return found

    def _first(self, tensor: Tensor, name: str, real: Any) -> Any:
        """Return what stands in for an attribute of a reached tensor."""
        if name == "_unwatched":
            return None
        if name == "_grad" and real is not None:
            if not isinstance(real, Tensor) or real._pattern is not None:
                self._tape.give_up("a tensor has a sparse gradient from before the call")
            describe_tensor(real, key := list[Any](), [])
            self.gradients.append((tensor, key))
            self._given = None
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
        if not self._tape.untraced(is_input, value):
            return value
        if id(value) in self._tape.shadows:
            self._tape.give_up("an argument is also reached in another way")
        if isinstance(value, Tensor):
            return self._standin(value)
        return self._input(np.asarray(value) if type(value) is np.memmap else value)

    def _input(self, value: Any) -> Any:
        slot = next(self._count)
        if value is None or (hasattr(value, "base") and is_all_true(value)):
            return value
        if type(value) is np.ndarray and not value.flags.aligned:
            self._tape.give_up("an argument is not aligned in memory")
        if self._given and id(value) in self._given:
            return self._given[id(value)][1]
        tracer = self._tape.varying(value, "input")
        self.slots[tracer._origin.buffer] = slot
        if self._given is not None and is_array(type(value)):
            self._given[id(value)] = value, tracer
        return tracer

    def _standin(self, real: Tensor) -> Tensor:
        slot = Slot(next(self._count))
        made = new_untracked(type(real), self._input(real._array), self._input(real._valid))
        made._pattern, made._layout, made._read_only = real._pattern, real._layout, real._read_only
        made._storage = Storage()
        self._tape.of_tensors.append(made._array)
        if self._given is not None:
            made = self._given.setdefault(id(real), (real, made))[1]
        if all(made is not other for other, _ in self._standins):
            self._standins.append((made, slot))
        return made

    def results(self, returned: Any) -> Results:
        """Return what a replay is to give back, and to do to the tensors."""
        tape, shadows = self._tape, list(self._tape.shadows.values())
        if any(x._node is not None or x._grad is not None for x, _ in self._standins):
            tape.give_up("it gives an argument a history or a gradient")
        if any(x._unrounded is not None for x, _ in self._standins):
            tape.give_up("it adds to a float16 gradient")
        owners: dict[int, Any] = {id(x._storage): slot for x, slot in self._standins}
        owners |= {id(storage): tensor for storage, tensor in self._storages.values()}
        for param in tape.stepped:
            param._shared_storage().version -= 1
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
