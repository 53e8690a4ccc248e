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
from fastgrad.ops.ufuncs import positive
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import recorded
from fastgrad.transforms import layer_rules, reduction_rules, rules  # noqa: F401 - Registered.
from fastgrad.transforms.patches import TensorPatch
from fastgrad.transforms.vjp import Step, differentiable_vjp, only


@np.errstate(all="ignore")
def traced_walk(
    root: Node,
    seed: Array,
    masks: GradMasks,
    wanted: Collection[Node],
    nodes: Collection[Node],
    *,
    seed_only: bool = False,
) -> dict[Node, Tensor]:
    """Like `graph.walk` over `nodes`, but recorded. Gradients have no mask; a sparse one is flat.

    With `seed_only`, saved values are constants, so gradients have a history in the seed alone.
    """
    # With each gradient goes whether the walk owns it, and so may update it in place.
    found, pending, queue = {}, {root: (wrap(seed), False)}, [(-root.time, root)]
    while queue:
        node = heappop(queue)[1]
        (grad, owned), op = pending.pop(node), node.op
        grad = _in_dtype(grad, node.dtype)
        if node in wanted:
            found[node], owned = grad, False
        if op is None:
            continue
        if op.consumes_grad and (data := node.buffer(grad._array, owned)) is not grad._array:
            grad = recorded(positive, (grad,), data)
        kept, edges = masks.take(node, op), node.live_edges()
        histories = {} if seed_only else {OUT: node} | {i: parent for i, parent, _ in edges}
        for index, parent, saved in edges:
            if parent not in nodes:
                continue
            read = _read(node, op, index, parent, saved, kept)
            step = Step(node, index, parent, kept, read)
            tensors = _as_tensors(op, index, saved, histories, grad)
            part = differentiable_vjp(op, step, grad, *tensors)
            total = pending.get(parent)
            masks.note(parent, op, read, total is None)
            if total is None:
                heappush(queue, (-parent.time, parent))
            if isinstance(part, TensorPatch):
                pending[parent] = part.added_to(parent, *total or (None, False)), True
                continue
            part = _unbroadcast(only(read, part) if saved else part, parent)
            if total is not None:
                part = _in_dtype(total[0], np.promote_types(part.dtype, np.float32)) + part
            pending[parent] = part, op.consumes_grad
    return found


def _read(
    node: Node, op: Op, index: int, parent: Node, saved: Sequence[Saved], kept: Array | None
) -> Array | Patch | None:
    """Return the entries of `parent` that the node's kept outputs read. None means all."""
    if isinstance(op, Where):  # What it reads depends on a saved value: its condition.
        return mask_and(kept, op.chosen(index, saved[0].get(op.name), node.shape))
    return op.reads(index, kept, parent.shape) if kept is not None or op.drops else None


def _as_tensors(
    op: Op, index: int, saved: Sequence[Saved], histories: dict[int, Node], grad: Tensor
) -> list[Any]:
    """Return the saved values, each with the history that it had when it was saved."""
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
    return _in_dtype(part, node.dtype)


def _in_dtype(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return x if x._array.dtype == dtype else x.astype(dtype)  # Quicker than `copy=False`.
