"""The part of a tensor that the graph sees: its history, its family of views, its writes.

Only a base has a history of its own. A view derives one from its base's newest whenever it is
used, and a write through any member of a family becomes a step in the base's.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np

from fastgrad.autograd.graph import Edge, Node, ViewNode, walk
from fastgrad.autograd.mode import mode
from fastgrad.autograd.regions import Entries, Overwrite, Region, assign
from fastgrad.autograd.storage import Saved, Storage
from fastgrad.backend import Array
from fastgrad.backend.memory import compact_copy, may_overlap, overlaps_itself
from fastgrad.ops.base import Op

V = TypeVar("V", bound="Variable")

_new = object.__new__


class Variable:
    # What every operation reads lives in slots. The rest defaults from the class.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_array",
        "_base",
        "_grad",
        "_node",
        "_storage",
        "_valid",
    )

    _array: Array
    _valid: Array | None  # A mask; `numpy.ma` would read `_mask` as its opposite.
    _node: Node | None
    _base: Self | None
    _storage: Storage | None
    _grad: Self | None
    _leaf: Node | None = None
    _accumulates = False  # The gradient adds up across passes, and never expires.
    _frozen = False  # A view that does not follow its base's history.
    _read_only = False  # CuPy has no such flag.

    def _family_base(self) -> Self:
        return self if self._base is None else self._base

    def _grad_holder(self) -> Self:
        """Return the variable on which this one's gradient is kept."""
        return self._family_base()

    def _shared_storage(self) -> Storage:
        if self._storage is None:
            made = Storage()
            self._storage = self._storage or made  # Another thread may have run during that call.
        return self._storage

    def _is_tracked(self) -> bool:
        return not self._frozen and self._family_base()._node is not None

    def _history(self) -> Node | None:
        """Return the node that stands for the current values, or None if untracked."""
        base, node = self._base, self._node
        if base is None:
            return node
        if self._frozen or base._node is None:
            return None
        if node is None or node.live_edges()[0][1] is not base._node:
            region = Region(self._array, base._array)
            node = self._node = ViewNode(self, self._array, region, base._node)
        return node

    def _required_history(self) -> Node:
        node = self._history()
        if node is None:
            raise RuntimeError(
                "element 0 of tensors does not require grad and does not have a grad_fn. "
                "Compute it, outside no_grad, from a tensor made with requires_grad=True."
            )
        return node

    def _enter(self) -> Node | None:
        """Return the history for a recorded computation, which ends a kept gradient's life."""
        holder: Variable | None = self._base
        if holder is None:
            holder, node = self, self._node
        else:
            node = self._history()
        if holder._grad is not None and node is not None and not holder._accumulates:
            holder._grad = None
        return node

    def _record(self, op: Op, operands: Sequence[Any]) -> None:
        """Make `op(*operands)` this new variable's history, if any operand is tracked."""
        edges: list[Edge] = []
        index = -1
        for operand in operands:
            index += 1
            if isinstance(operand, Variable) and (parent := operand._enter()) is not None:
                saved: tuple[Saved, ...] = ()
                for position in op.saves(index):
                    source = self if position < 0 else operands[position]
                    if isinstance(source, Variable):
                        storage = source._storage or source._shared_storage()
                        saved += (Saved(source._array, storage),)
                    else:  # Writes to a bare array cannot be counted.
                        saved += (Saved(source if np.isscalar(source) else compact_copy(source)),)
                edges.append((index, parent, saved))
        if edges:
            self._node = Node(self, self._array, op, edges)

    def _become_view_of(self, parent: Self) -> None:
        self._base = parent._family_base()
        self._storage = parent._shared_storage()
        self._frozen = parent._frozen or not mode.recording
        self._read_only = parent._read_only

    def _become_base_beside(self, other: Self) -> None:
        """Become a base of its own on `other`'s memory."""
        storage = self._storage = other._shared_storage()
        if storage.bases is None:
            storage.bases = weakref.WeakValueDictionary()
        storage.bases.update({id(base): base for base in (other._family_base(), self)})
        self._base, self._node, self._frozen = None, None, False
        self._read_only = other._read_only

    def _start_tracking(self) -> None:
        _require_float(self._array, "convert it with astype(float) first")
        if self._is_tracked():
            return
        if overlaps_itself(self._array):
            raise RuntimeError(
                "A tensor whose entries share memory, as a broadcast's do, cannot be a leaf; "
                "track a copy() of it, or track what it was broadcast from."
            )
        if self._base is not None:
            self._become_base_beside(self)
        # Graphs that were built before a pause in tracking still lead here.
        self._node = self._leaf = self._leaf or Node(self, self._array, None, ())
        self._accumulates = True

    def _stop_tracking(self) -> None:
        self._frozen = self._base is not None
        self._grad = self._grad if self._accumulates else None
        self._node, self._accumulates = None, False

    def _write(self, values: Array, source: Self | None, entries: Entries | None = None) -> None:
        """Assign `values`, which are `source`'s if they have a history, in place.

        They must have this variable's dtype, and broadcast to what they replace.
        """
        if self._read_only:
            raise ValueError("This tensor is read-only; write to a copy().")
        base, storage = self._family_base(), self._shared_storage()
        tracked = self._is_tracked() or (source is not None and source._is_tracked())
        recorded = tracked and mode.recording
        if recorded:
            self._check_recordable()
            parents = (1, None if source is None else source._enter()), (0, base._enter())
            storage.preserve()
        assign(self._array, entries, values.copy() if may_overlap(values, self._array) else values)
        storage.count_write()
        if recorded:
            edges = [(index, parent, ()) for index, parent in parents if parent is not None]
            op = Overwrite(Region(self._array, base._array), entries)
            base._node = Node(base, base._array, op, edges)

    def _check_recordable(self) -> None:
        _require_float(self._array, "write to a float tensor, or detach() the source")
        base, bases = self._family_base(), self._shared_storage().bases
        others = [other for other in bases.values() if other is not base] if bases else []
        if self._frozen and not base._is_tracked():
            raise RuntimeError(
                "This write cannot be recorded: the target is a view taken under no_grad, which "
                "stays untracked. Write through its base, or to a copy()."
            )
        if self._frozen or any(other._is_tracked() for other in others):
            raise RuntimeError(
                "This write cannot be recorded: the target comes from detach() or from a view "
                "taken under no_grad, or shares memory with one, and another tensor on that memory "
                "is tracked. Write through that tensor, or to a copy()."
            )
        if base._node is not None and base._node.op is None:
            raise RuntimeError(
                "A leaf that requires grad cannot be written to while gradients are recorded. "
                "Update it inside `with no_grad():`, or write to a copy()."
            )

    def _gradients(
        self, seed: Array, *, retain_graph: bool, keep_all: bool
    ) -> list[tuple[Self, Array]]:
        """Run a backward pass, and return each variable that keeps a gradient, with its share."""
        root, own_holder = self._required_history(), self._grad_holder()
        holders = {}

        def wanted(node: Node) -> bool:
            owner = node.owner()
            if owner is None or not (owner._accumulates or keep_all or owner is own_holder):
                return False
            holders[node] = owner
            return owner._node is node and owner._grad_holder() is owner

        found = walk(root, seed, wanted, free=not retain_graph)
        return [(holders[node], grad) for node, grad in found.items()]


def blank(kind: type[V], array: Array, valid: Array | None = None) -> V:
    """Return an untracked variable of that class on `array`."""
    made = _new(kind)
    made._array, made._valid = array, valid
    made._node = made._base = made._storage = made._grad = None
    return made


def _require_float(data: Array, advice: str) -> None:
    if data.dtype.kind != "f":
        raise RuntimeError(
            "Only Tensors of floating point and complex dtype can require gradients, and fastgrad "
            f"has no complex dtypes. This one is {data.dtype}: {advice}."
        )
