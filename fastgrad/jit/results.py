"""What a replay leaves: the function's result, and tensors' gradients and versions."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.autograd.variable import new_untracked
from fastgrad.backend.layout.masks import is_all_true
from fastgrad.jit.recorder import Recorder
from fastgrad.jit.steps import Ref
from fastgrad.jit.templates import HOLDERS, Builder, Shell, Slot, builder, leaves, mapped
from fastgrad.jit.tracers import Traced, TracedArray, is_array
from fastgrad.ops.ufuncs import positive
from fastgrad.tensor.core import Tensor

_IMMUTABLE = int, float, complex, str, bytes, type(None), np.generic, np.dtype, enum.Enum, range
_ATTRIBUTES = "_layout _read_only _frozen _through _own_grad _covers _unrounded _pattern _grad"


class _NewTensor(NamedTuple):
    """A tensor that the function has made. `beside` is its source, or another on its memory."""

    kind: type[Tensor]
    array: Any
    valid: Any
    attributes: dict[str, Any]
    beside: Any
    is_view: bool
    is_tracked: bool  # It has a history, which a backward pass has freed.
    version: int


class Results:
    """Templates for all that outlives a call.

    `known` has, by id, what stands for each tensor that was there before the call, and `owners`
    likewise one tensor for each storage. New tensors get the slots from `first` on.
    """

    def __init__(
        self, tape: Recorder, known: dict[int, Any], owners: dict[int, Any], first: int
    ) -> None:
        self._tape, self._known, self._owners, self.first = tape, known, owners, first
        self.tensors: list[_NewTensor] = []

    def add(
        self, returned: Any, gradients: Sequence[tuple[Tensor, Any]], writes: list[tuple[Any, int]]
    ) -> None:
        """Take the result, the tensors' new gradients, and how often each storage was written."""
        if self._tape.has_printed and any(isinstance(leaf, str) for leaf in leaves(returned)):
            self._tape.give_up("it returns text, which may show values")
        on_tensors = {x._origin for x in self._tape.of_tensors}
        if any(isinstance(x, Traced) and x._origin in on_tensors for x in leaves(returned)):
            self._tape.give_up("it returns a plain array on the memory of a tensor")
        self.returned = mapped(self._template, returned)
        self.gradients = [(holder, self._template(grad)) for holder, grad in gradients]
        self.writes = writes
        del self._tape, self._known, self._owners

    def refs(self) -> list[Ref]:
        """Return the views that outlive the call."""
        return [leaf for leaf in leaves((self.returned, self.tensors)) if type(leaf) is Ref]

    def _template(self, leaf: Any) -> Any:
        tape = self._tape
        if isinstance(leaf, Tensor):
            return self._known.get(id(leaf)) if id(leaf) in self._known else self._tensor(leaf)
        if is_array(type(leaf)):
            leaf = leaf if is_all_true(leaf) else tape.traced(leaf.copy("K"))
        if isinstance(leaf, Traced):
            if type(leaf) is TracedArray and not tape.varies(leaf):  # The caller gets a copy.
                if is_all_true(leaf._value):
                    return leaf._value
                leaf = leaf.copy("K") if leaf._origin.refusal else leaf
                tape.materialize(leaf)
            return tape.ref(leaf)
        if isinstance(leaf, HOLDERS) and type(tape.template(leaf)) is Shell:
            return Shell(type(leaf), mapped(self._template, vars(leaf)))
        if not isinstance(leaf, (*_IMMUTABLE, *HOLDERS)) and not is_array(type(leaf)):
            tape.give_up(f"it returns a {type(leaf).__name__}")
        return leaf

    def _tensor(self, tensor: Tensor) -> Slot:
        node, storage, is_view = tensor._node, tensor._storage, tensor._base is not None
        if tensor._is_tracked() and (is_view or node is None or node.edges is not None):
            self._tape.give_up("it returns a tracked tensor, which must stay differentiable")
        beside = self._template(tensor._source) if is_view else self._owners.get(id(storage))
        array: Any = tensor._array
        if beside is None and isinstance(array, Traced) and self._tape.is_given(array):
            self._tape.give_up("it returns a tensor on the memory of a plain argument")
        attributes = {
            name: self._template(value)
            for name in _ATTRIBUTES.split()
            if (value := getattr(tensor, name)) is not None and value is not getattr(Tensor, name)
        }
        if tensor._name is not None and not tensor._name.startswith("tensor_"):
            attributes["_name"] = tensor._name
        arrays = self._template(tensor._array), self._template(tensor._valid)
        version = storage.version if storage and beside is None else 0
        is_tracked = tensor._is_tracked()
        made = _NewTensor(type(tensor), *arrays, attributes, beside, is_view, is_tracked, version)
        slot = self._known[id(tensor)] = Slot(self.first + len(self.tensors))
        self.tensors.append(made)
        if storage is not None:
            self._owners.setdefault(id(storage), slot)
        return slot

    def builder(self, leaf: Callable[[Ref | Slot], Builder]) -> Builder:
        """Return the function that makes the result, and updates the tensors, after a replay."""
        tensors = [(self.first + i, _maker(x, leaf)) for i, x in enumerate(self.tensors)]
        gradients = [(holder, builder(grad, leaf)) for holder, grad in self.gradients]
        writes = [(builder(owner, leaf), range(count)) for owner, count in self.writes]
        returned = builder(self.returned, leaf)
        if not (tensors or gradients or writes):
            return returned

        def finish(memory: list[Any]) -> Any:
            for slot, make in tensors:
                memory[slot] = make(memory)
            for holder, grad in gradients:
                holder._grad = grad(memory)
            for owner, times in writes:
                storage = owner(memory)._shared_storage()
                for _ in times:
                    storage.count_write()
            return returned(memory)

        return finish


def _maker(template: _NewTensor, leaf: Callable[[Ref | Slot], Builder]) -> Builder:
    kind, _, _, _, other, is_view, is_tracked, version = template
    array, valid, attributes, beside = (builder(part, leaf) for part in template[1:5])
    if template.valid is other is None and not (template.attributes or is_tracked or version):
        return lambda memory: new_untracked(kind, array(memory))

    def make(memory: list[Any]) -> Tensor:
        made = new_untracked(kind, array(memory), valid(memory))
        if is_view:
            made._become_view_of(beside(memory))
        elif other is not None:
            made._become_base_beside(beside(memory))
        elif version:
            made._shared_storage().version = version
        for name, value in attributes(memory).items():
            setattr(made, name, value)
        if is_tracked:
            made._node = Node(made, made._array, positive, ())
            made._node.edges = None
        return made

    return make
