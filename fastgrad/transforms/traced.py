"""The backward walk on tensors, so that a gradient has a history of its own."""

from collections.abc import Collection, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.node import Node
from fastgrad.autograd.storage import Saved
from fastgrad.backend import Array
from fastgrad.backend.device.choice import library
from fastgrad.backend.layout.axes import broadcast_axes
from fastgrad.backend.layout.masks import mask_and
from fastgrad.ops.base import OUT, Op, Patch
from fastgrad.ops.elementwise import Where
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.transforms import layer_rules  # noqa: F401 - It registers them.
from fastgrad.transforms.rules import Step, differentiable_vjp, only


@np.errstate(all="ignore")
def traced_walk(
    root: Node, seed: Array, masks: GradMasks, wanted: Collection[Node], since: int
) -> dict[Node, Tensor]:
    """Like `graph.walk`, but recorded. Gradients have no mask; a sparse one is a flat vector."""
    found, pending, queue = {}, {root: wrap(seed)}, [(-root.time, root)]
    while queue:
        node = heappop(queue)[1]
        grad, op = pending.pop(node).astype(node.dtype, copy=False), node.op
        if node in wanted:
            found[node] = grad
        if op is None:
            continue
        kept = masks.take(node, op)
        for index, parent, saved in node.live_edges():
            if parent.time < since:
                continue
            read = _read(node, op, index, parent, saved, kept)
            step = Step(node, index, parent, kept, read)
            part = differentiable_vjp(op, step, grad, *_as_tensors(node, op, index, saved, grad))
            part = _unbroadcast(only(read, part) if saved else part, parent)
            masks.note(parent, op, read, parent not in pending)
            if parent not in pending:
                heappush(queue, (-parent.time, parent))
            else:
                wide = np.promote_types(part.dtype, np.float32)
                part = pending[parent].astype(wide, copy=False) + part
            pending[parent] = part
    return found


def _read(
    node: Node, op: Op, index: int, parent: Node, saved: Sequence[Saved], kept: Array | None
) -> Array | Patch | None:
    """Return the entries of `parent` that the node's kept outputs read. None means all."""
    if isinstance(op, Where):  # What it reads depends on a saved value: its condition.
        return mask_and(kept, op.chosen(index, saved[0].get(op.name), node.shape))
    return op.reads(index, kept, parent.shape) if kept is not None or op.drops else None


def _as_tensors(node: Node, op: Op, index: int, saved: Sequence[Saved], grad: Tensor) -> list[Any]:
    """Return the saved values, each with the history that it had when it was saved."""
    histories = {OUT: node} | {position: parent for position, parent, _ in node.live_edges()}
    tensors = []
    for position, value in zip(op.saves(index), saved, strict=True):
        array = value.get(op.name)
        tensor = wrap(library().asarray(array, grad.dtype) if np.isscalar(array) else array)
        tensor._node, tensor._storage = histories.get(position), value.shared_storage()
        # A view finds its part of a gradient by strides, so they must match those of the node.
        moved = tensor._node is not None and tensor._node.strides != array.strides
        tensors.append(tensor.copy() if moved else tensor)
    return tensors


def _unbroadcast(part: Tensor, node: Node) -> Tensor:
    """Undo the broadcasting and promotion that the node's tensor went through."""
    if part.shape != node.shape:
        part = part.sum(broadcast_axes(node.shape, part.shape)).reshape(node.shape)
    return part.astype(node.dtype, copy=False)
