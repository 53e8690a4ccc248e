"""The base class of tensors: their place in the graph, their views and their in-place writes.

A tensor's "history" is the node for its current values. A base (a tensor that is no view) and its
views are a "family". Only the base has a history of its own: a view derives one from it whenever it
is used, and a write through any member adds a node to the base's. A view that changes the mask has
a gradient of its own, so views of that view derive their history from it instead.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from fastgrad.autograd import sharing
from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.mode import mode, require_outside_private_step
from fastgrad.autograd.node import Edge, Node, ViewNode
from fastgrad.autograd.regions import Region, gradient_strides
from fastgrad.autograd.storage import Saved, Storage
from fastgrad.autograd.writes import Indexer, Overwrite, assign
from fastgrad.backend import Array
from fastgrad.backend.device.arrays import SCALAR_TYPES, is_writable
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import mask_and
from fastgrad.backend.layout.memory import compact_copy, may_overlap, overlaps_itself
from fastgrad.backend.sparse.pattern import Pattern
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
        "_pattern",
        "_source",
        "_storage",
        "_unwatched",
        "_valid",
    )

    _array: Array
    _valid: Array | None  # A mask; `numpy.ma` would read `_mask` as its opposite.
    _pattern: Pattern | None  # If there is one, the array and the mask list its entries.
    _node: Node | None
    _base: Self | None
    _storage: Storage | None
    _unwatched: Saved | None  # Its saved value, while there is no storage.
    _grad: Self | None
    _source: Self  # What a view derives its history from.
    _leaf: Node | None = None
    _through: Array | None = None  # The mask that a view's gradient passes through.
    _covers = False  # That mask was put directly on a base, whose gradient may be masked by it.
    _own_grad = False  # A view whose gradient is not a view of its source's.
    _accumulates = False  # The gradient adds up across passes, and never expires.
    _frozen = False  # A view that does not follow its base's history.
    _read_only = False  # CuPy has no such flag.
    _is_state = False  # It is a parameter or a buffer of a module.

    def _holds_state(self) -> bool:
        others = self._storage.bases.values() if self._storage and self._storage.bases else ()
        return any(base._is_state for base in (self._family_base(), *others))

    def _family_base(self) -> Self:
        return self if self._base is None else self._base

    def _grad_holder(self) -> Self:
        """Return the variable on which this one's gradient is kept."""
        return self if self._base is None or self._own_grad else self._source

    def _holds_gradient_of(self, node: Node) -> bool:
        return self._node is node and self._grad_holder() is self

    # Most variables are never viewed or written, and so need no storage to watch their saved value.
    # Threads may switch at any call, so these two build the object first, then test and assign.

    def _shared_storage(self) -> Storage:
        if self._storage is None:
            made = Storage()
            self._storage = self._storage or made
        if self._unwatched is not None:
            self._storage.watch(self._unwatched)
            self._unwatched = None
        return self._storage

    def _save(self) -> Saved:
        saved = Saved(self._array, weakref.ref(self))
        if self._storage is None:
            saved = self._unwatched = self._unwatched or saved
        else:
            self._storage.watch(saved)
        return saved

    def _is_tracked(self) -> bool:
        base = self._base
        return not self._frozen and (self if base is None else base)._node is not None

    def _history(self) -> Node | None:
        """Return the node that stands for the current values, or None if untracked."""
        base = self._base
        if base is None:
            return self._node
        if self._frozen or (node := base._node) is None:
            return None
        views = [self]
        while (source := views[-1]._source) is not base:
            views.append(source)
        while views:
            view = views.pop()
            if view._node is None or view._node.live_edges()[0][1] is not node:
                region = Region(view._array, view._source._array, view._through, view._covers)
                view._node = ViewNode(view, view._array, region, node, view._own_grad)
            node = view._node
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
        """Return the node to record as an input, and clear a `grad` that does not accumulate."""
        holder: Variable
        if self._base is None:
            holder, node = self, self._node
        else:
            holder, node = self if self._own_grad else self._source, self._history()
            if holder is not self._base and node is not None and not self._base._accumulates:
                self._base._grad = None
        if holder._grad is not None and node is not None and not holder._accumulates:
            holder._grad = None
        return node

    def _record(self, op: Op, operands: Sequence[Any]) -> None:
        """Make `op(*operands)` this new variable's history, if any operand is tracked."""
        edges: list[Edge] = []
        index = -1
        for operand in operands:
            index += 1
            if not isinstance(operand, Variable):
                continue
            is_simple = operand._base is operand._grad is None and operand._pattern is None
            if (parent := operand._node if is_simple else operand._enter()) is not None:
                saved: tuple[Saved, ...] = ()
                for position in op.saves(index):
                    source = self if position < 0 else operands[position]
                    if isinstance(source, Variable):
                        saved += (source._unwatched or source._save(),)
                    else:  # Writes to a bare array cannot be counted.
                        is_number = type(source) in SCALAR_TYPES
                        saved += (Saved(source if is_number else compact_copy(source)),)
                edges.append((index, parent, saved))
        if edges:
            self._node = Node(self, self._array, op, edges)

    def _become_view_of(self, parent: Self, through: Array | None = None) -> None:
        if parent._base is None:
            self._base = self._source = parent
        else:
            self._base, self._source = parent._base, parent._grad_holder()
        if through is not None:  # Geometry cannot find a part of what overlaps itself.
            self._through, self._own_grad = through, not overlaps_itself(self._array)
        is_watched = parent._storage is not None and parent._unwatched is None
        self._storage = parent._storage if is_watched else parent._shared_storage()
        if parent._frozen or not mode.recording:
            self._frozen = True
        if parent._read_only:
            self._read_only = True

    def _become_base_beside(self, other: Self) -> None:
        """Become a base of its own on `other`'s memory."""
        storage = self._storage = other._shared_storage()
        if storage.bases is None:
            storage.bases = weakref.WeakValueDictionary()
        storage.bases.update({id(base): base for base in (other._family_base(), self)})
        if self._base is not None:
            del self._source
        self._base, self._node, self._frozen = None, None, False
        self._read_only = other._read_only

    def _share_memory(self) -> None:
        """Take note that this new variable lies in another library's array."""
        storage = self._storage = sharing.register(self._array)
        self._array = sharing.exposed(self._array, storage)
        self._read_only = not is_writable(self._array) or overlaps_itself(self._array)
        storage.bases = storage.bases or weakref.WeakValueDictionary()
        storage.bases[id(self)] = self

    def _registered(self) -> Storage:
        """Return the storage, which any other tensor on this memory will now find."""
        return sharing.register(self._family_base()._array, self._shared_storage())

    def _loses_gradient(self) -> bool:
        """Return whether backward could reach a leaf from here, so that converting cuts it off."""
        root = self._history() if mode.recording else None
        pending, seen = [] if root is None else [root], set[Node]()
        while pending:
            if (edges := pending.pop().edges) is not None and not edges:
                return True
            parents = {parent for _, parent, _ in edges or ()} - seen
            pending += parents
            seen |= parents
        return False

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
        self._node.strides = gradient_strides(self._array)
        self._accumulates = True

    def _stop_tracking(self) -> None:
        self._frozen = self._base is not None
        self._grad = self._grad if self._accumulates else None
        self._node, self._accumulates = None, False

    def _write(self, values: Array, source: Self | None, entries: Indexer | None = None) -> None:
        """Assign `values`, which are `source`'s if they have a history, in place.

        They must have this variable's dtype, and broadcast to what they replace.
        """
        if self._read_only:
            raise ValueError("This tensor is read-only; write to a copy().")
        if mode.private and self._holds_state():
            require_outside_private_step()
        base, storage = self if self._base is None else self._base, self._shared_storage()
        tracked = (source is not None and source._is_tracked()) or self._is_tracked()
        recorded = tracked and mode.recording
        if recorded:
            self._check_recordable(base, storage)
            new, old = None if source is None else source._enter(), base._enter()
            if storage.saved or storage.joined:
                storage.preserve()
        assign(self._array, entries, values.copy() if may_overlap(values, self._array) else values)
        storage.count_write()
        if recorded:
            edges: list[Edge] = [] if new is None else [(1, new, ())]
            edges += [] if old is None else [(0, old, ())]
            op = Overwrite(self._array, base._array, entries)
            base._node = Node(base, base._array, op, edges)

    def _check_recordable(self, base: Self, storage: Storage) -> None:
        _require_float(self._array, "write to a float tensor, or detach() the source")
        bases = storage.bases
        others = [other for other in bases.values() if other is not base] if bases else []
        if self._frozen and not base._is_tracked():
            raise RuntimeError(
                "This write cannot be recorded: the target is a view taken under no_grad, which "
                "stays untracked. Write through its base, or to a copy()."
            )
        if self._frozen or (others and any(other._is_tracked() for other in others)):
            raise RuntimeError(
                "This write cannot be recorded: the target comes from detach() or from a view "
                "taken under no_grad, or shares memory with one, and another tensor on that memory "
                "is tracked. Write through that tensor, or to a copy()."
            )
        if self._valid is None and base._valid is None and self._passes_a_mask():
            raise RuntimeError(
                "This write cannot be recorded: get_data() and values() pass no gradient to hidden "
                "places, which the tensor behind the mask needs. Write to either of those two."
            )
        if base._node is not None and base._node.op is None:
            raise RuntimeError(
                "A leaf that requires grad cannot be written to while gradients are recorded. "
                "Update it inside `with no_grad():`, or write to a copy()."
            )

    def _passes_a_mask(self) -> bool:
        view = self
        while view._base is not None and view._through is None:
            view = view._source
        return view._base is not None

    def _seeded(
        self, seed: Array, known: Array | None = None, *, borrow: bool = False
    ) -> tuple[Node, Array, GradMasks]:
        """Return the root, seed and masks for `walk`, given this variable's gradient `seed`.

        The seed is broadcast, and counts only where the mask `known` holds. It is copied, unless
        `borrow` is set and it will do as it is.
        """
        root, valid = self._required_history(), mask_and(self._valid, known)
        seed, borrow = seed.astype(root.dtype, copy=False), borrow and seed.shape == root.shape
        seed = root.buffer(seed, borrow) if valid is None else select(valid, seed)
        return root, seed, GradMasks(root, valid)


def new_untracked(kind: type[V], array: Array, valid: Array | None = None) -> V:
    """Return an untracked variable of that class on `array`. `dispatch.apply` spells this out."""
    made = _new(kind)
    made._array, made._valid = array, valid
    made._pattern = made._node = made._base = made._storage = made._unwatched = made._grad = None
    return made


def _require_float(data: Array, advice: str) -> None:
    if data.dtype.kind != "f":
        raise RuntimeError(
            "Only Tensors of floating point and complex dtype can require gradients, and fastgrad "
            f"has no complex dtypes. This one is {data.dtype}: {advice}."
        )
