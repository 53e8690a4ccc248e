"""Nodes, and the backward walk over them."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.storage import Saved, unpack
from fastgrad.backend import Array
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.reduce import sum_to
from fastgrad.backend.launch.select import ordered_like
from fastgrad.backend.layout.memory import Strides, dense_strides, zeros_strided
from fastgrad.ops.base import Op, Patch, RowPatch

Edge: TypeAlias = tuple[int, "Node", Sequence[Saved]]
"""A tracked input: its position, its history, and the values saved for its gradient."""

tick = itertools.count().__next__


class Node:
    """How a tensor's values came to be. A leaf has no operation, and a freed node no edges.

    Nodes point to their inputs and only weakly to their tensor, so no graph holds a cycle.
    """

    __slots__ = ("dtype", "edges", "op", "owner", "shape", "strides", "time")

    def __init__(self, owner: Any, data: Array, op: Op | None, edges: Sequence[Edge]) -> None:
        self.owner = weakref.ref(owner)
        self.shape, self.strides, self.dtype = data.shape, data.strides, data.dtype
        self.op = op
        self.edges: Sequence[Edge] | None = edges
        self.time = tick()

    def live_edges(self) -> Sequence[Edge]:
        """Return the edges, unless the node has been freed."""
        if self.edges is None:
            raise RuntimeError(
                "This graph was freed by an earlier backward pass. Pass retain_graph=True to that "
                "pass, or compute the result again; detach() values that carry over between steps."
            )
        return self.edges

    def _strides_of(self, itemsize: int) -> Strides:
        own = self.dtype.itemsize
        return (
            self.strides if itemsize == own else tuple([s // own * itemsize for s in self.strides])
        )

    def zeros(self, dtype: DTypeLike | None = None) -> Array:
        """Return a gradient or a mask laid out like the tensor, so that its views apply to it."""
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        return zeros_strided(library(), self.shape, self._strides_of(dtype.itemsize), dtype)

    def buffer(self, array: Array, owned: bool) -> Array:
        """Return `array` as such a buffer: itself if possible, else a copy."""
        if owned and array.strides == self._strides_of(array.itemsize):
            return array
        buffer = self.zeros(array.dtype)
        buffer[...] = ordered_like(buffer, array)
        return buffer

    def unbroadcast(self, grad: Array) -> Array:
        """Undo the broadcasting and promotion that the tensor went through."""
        if grad.shape != self.shape:
            grad = sum_to(grad, self.shape)
        return grad.astype(self.dtype, copy=False)

    def plus(
        self, total: tuple[Array, bool] | None, part: Array | Patch, owned: bool = False
    ) -> tuple[Array, bool]:
        """Add a part to the gradient so far. With each goes whether it may be written to.

        A sum of float16 parts is float32, for the caller to round.
        """
        if total is not None and total[0].dtype == np.float16:
            total = library().asarray(total[0], np.float32), True
        if isinstance(part, Patch):
            wide = np.float32 if self.dtype == np.float16 else None
            buffer = self.zeros(wide) if total is None else self.buffer(*total)
            part.places.add(buffer, part.values)
            return buffer, True
        part = library().asarray(self.unbroadcast(part))
        if total is None:
            return part, owned
        return library().asarray(np.add(total[0], part, out=total[0] if total[1] else None)), True


class ViewNode(Node):
    """Takes a view of its one input. It is never freed: `w.T` may be kept for the next graph."""

    __slots__ = ()

    def __init__(self, owner: Any, data: Array, op: Op, base: Node, has_views: bool) -> None:
        super().__init__(owner, data, op, [(0, base, ())])
        if not has_views and not data.flags.c_contiguous:  # Then gaps need not be copied.
            self.strides = dense_strides(self.shape, data.itemsize)


@np.errstate(all="ignore")  # Rules compute both sides of a choice. A real NaN or inf still shows.
def walk(
    root: Node,
    seed: Array,
    masks: GradMasks,
    wanted: Callable[[Node], bool],
    *,
    free: bool,
    since: int = 0,
    owned: bool = False,
    rows: dict[Node, list[RowPatch]] | None = None,
) -> dict[Node, Array]:
    """Return the gradients of the `wanted` nodes whose tensors live, each in a buffer of its own.

    Nodes are visited newest first, so each one's gradient is complete when its turn comes. Those
    older than `since` are left alone. `seed` holds zeros outside the root's entry in `masks`,
    and may be written to if `owned`. If `rows` is given, leaves' row-sparse gradients go there.
    """
    found = {}
    # With each gradient goes whether the walk owns it, and so may add to it in place.
    pending: dict[Node, tuple[Array, bool]] = {root: (seed, owned)}
    queue = [(-root.time, root)]
    while queue:
        node = heappop(queue)[1]
        grad, owned = pending.pop(node)
        if grad.dtype is not node.dtype:
            grad = grad.astype(node.dtype, copy=False)
        if node.owner() is not None and wanted(node):
            grad = found[node] = node.buffer(grad, owned)
            owned = False
        op = node.op
        if op is None:
            continue
        if op.consumes_grad:
            grad, owned = node.buffer(grad, owned), True
        kept = masks.take(node, op) if masks or op.drops or not grad.size else None
        selective = kept is not None or op.drops
        edges, rules = node.edges or node.live_edges(), op.rules
        for index, parent, saved in edges:
            if parent.time < since:
                continue
            shape, read = parent.shape, None
            if selective:
                if rows is not None and parent.op is None and (patch := op.row_gradient(grad)):
                    rows.setdefault(parent, []).append(patch)
                    continue
                part, read = op.kept_gradient(index, grad, kept, shape, *unpack(saved, op.name))
            elif rules and len(saved) < 2:  # The usual case. A call with * is slow enough to show.
                part = rules[index](grad, saved[0].get(op.name)) if saved else rules[index](grad)
            else:
                part = op.gradient(index, grad, shape, *unpack(saved, op.name))
            total = pending.get(parent)
            if masks or selective:
                masks.note(parent, op, read, total is None)
            if total is None:
                heappush(queue, (-parent.time, parent))
            if isinstance(part, Patch) or (total is not None and parent.dtype.itemsize == 2):
                pending[parent] = parent.plus(total, part)
                continue
            if part.shape != shape or part.dtype is not parent.dtype:
                part = parent.unbroadcast(part)
            # What comes out 0-d may be an immutable NumPy scalar, so it is never owned.
            if total is None and part is grad:
                pending[parent] = part, owned and (len(edges) == 1 or op.consumes_grad)
            elif total is None:
                pending[parent] = part, (part.base is None or op.fresh) and shape != ()
            elif total[1]:
                buffer = total[0]
                buffer += part
            else:
                pending[parent] = total[0] + part, shape != ()
        if free and type(node) is not ViewNode:
            node.edges = None
    return found
