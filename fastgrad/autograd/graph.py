"""Nodes, and the backward walk over them."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import Any, TypeAlias

import numpy as np

from fastgrad.autograd.storage import Saved, unpack
from fastgrad.backend import Array
from fastgrad.backend.choice import library
from fastgrad.backend.memory import dense_strides, zeros_strided
from fastgrad.backend.reduce import sum_to
from fastgrad.ops.base import Op, Patch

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

    def free(self) -> None:
        """Let go of the inputs and the saved values."""
        self.edges = None

    def zeros(self) -> Array:
        """Return a gradient buffer laid out like the tensor, so that its views apply to it."""
        return zeros_strided(library(), self.shape, self.strides, self.dtype)

    def buffer(self, grad: Array, owned: bool) -> Array:
        """Return `grad` as such a buffer: itself if possible, else a copy."""
        if owned and grad.strides == self.strides:
            return grad
        buffer = self.zeros()
        buffer[...] = grad
        return buffer

    def fitted(self, grad: Array) -> Array:
        """Undo the broadcasting and promotion that the tensor went through."""
        if grad.shape != self.shape:
            grad = sum_to(grad, self.shape)
        return grad.astype(self.dtype, copy=False)


class ViewNode(Node):
    """Takes a view of its one input."""

    __slots__ = ()

    def __init__(self, owner: Any, data: Array, op: Op, base: Node) -> None:
        super().__init__(owner, data, op, [(0, base, ())])
        # Nothing is a view of this node, so its buffers need not copy gaps or broadcasts.
        if not data.flags.c_contiguous:
            self.strides = dense_strides(self.shape, data.itemsize)

    def free(self) -> None:
        """Do nothing: a view such as `w.T` may be kept, and used again in the next graph."""


@np.errstate(all="ignore")  # Rules compute both sides of a choice. A real NaN or inf still shows.
def walk(
    root: Node, seed: Array, wanted: Callable[[Node], bool], *, free: bool, since: int = 0
) -> dict[Node, Array]:
    """Return the gradients of the `wanted` nodes whose tensors live, each in a buffer of its own.

    Nodes are visited newest first, so each one's gradient is complete when its turn comes. Those
    older than `since` are left alone.
    """
    found = {}
    # With each gradient goes whether the walk owns it, and so may add to it in place.
    pending: dict[Node, tuple[Array, bool]] = {root: (seed, False)}
    queue = [(-root.time, root)]
    while queue:
        node = heappop(queue)[1]
        grad, owned = pending.pop(node)
        if node.owner() is not None and wanted(node):
            grad = found[node] = node.buffer(grad, owned)
            owned = False
        op = node.op
        if op is None:
            continue
        if op.consumes_grad:
            grad = node.buffer(grad, owned)
        for index, parent, saved in node.edges or node.live_edges():
            if parent.time < since:
                continue
            shape = parent.shape
            if not saved:
                part = op.gradient(index, grad, shape)
            elif len(saved) == 1:  # The usual case. A call with * is slow enough to show.
                part = op.gradient(index, grad, shape, saved[0].get(op.name))
            else:
                part = op.gradient(index, grad, shape, *unpack(saved, op.name))
            total = pending.get(parent)
            if total is None:
                heappush(queue, (-parent.time, parent))
            if isinstance(part, Patch):
                buffer = parent.zeros() if total is None else parent.buffer(*total)
                part.places.add(buffer, part.values)
                pending[parent] = buffer, True
                continue
            if part.shape != shape or part.dtype is not parent.dtype:
                part = parent.fitted(part)
            # What comes out 0-d may be an immutable NumPy scalar, so it is never owned.
            if total is None and part is grad:
                pending[parent] = part, op.consumes_grad
            elif total is None:
                pending[parent] = part, part.base is None and shape != ()
            elif total[1]:
                buffer = total[0]
                buffer += part
            else:
                pending[parent] = total[0] + part, shape != ()
        if free:
            node.free()
    return found
