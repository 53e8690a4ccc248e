"""The backward pass: a walk over the graph from a result to its leaves."""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import TypeAlias

import numpy as np

from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.node import Node, ViewNode
from fastgrad.autograd.storage import unpack
from fastgrad.backend import Array
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.masks import is_surely_empty
from fastgrad.ops.base import Patch
from fastgrad.ops.embedding import Rows
from fastgrad.ops.ufuncs import add

RowPatch: TypeAlias = tuple[Array, Array]
"""A row-sparse gradient: row indices, which may repeat, and the gradient of each of those rows."""


@np.errstate(all="ignore")  # A rule computes both branches of a `where`, even the unused one.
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
    skip_dropped: bool = False,
) -> dict[Node, Array]:
    """Backpropagate `seed` from `root`, and return the gradients of the `wanted` nodes.

    Each is in a buffer of its own; a node whose tensor has died gets none. Nodes are visited newest
    first, so each gradient is complete when its turn comes. Those older than `since` are skipped,
    and with `free` the others release their saved values. `seed` is zero outside the root's mask in
    `masks`, and may be overwritten if `owned`. Leaves' row-sparse gradients go to `rows`, if given.
    With `skip_dropped`, a node with no kept entry passes on no gradient, instead of zeros.
    """
    found, small = {}, slicing.SMALL if type(seed) is np.ndarray else -1
    part: Array | Patch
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
        consumes, size = op.consumes_grad, grad.size
        if consumes and not (owned and grad.strides == node.strides):
            grad, owned = node.buffer(grad, owned), True
        kept = masks.take(node, op) if consumes or not size or (masks and node in masks) else None
        if skip_dropped and kept is not None and not consumes and is_surely_empty(kept):
            continue
        selective = kept is not None or op.drops
        edges = node.edges or node.live_edges()
        rules = op.small_rules if size <= small and not selective and grad.itemsize > 2 else None
        for index, parent, saved in edges:
            if parent.time < since:
                continue
            shape, read = parent.shape, None
            if rules and len(saved) < 2:  # The usual case, in the fewest calls.
                part = rules[index](grad, saved[0].get(op.name)) if saved else rules[index](grad)
            elif selective:
                values = unpack(saved, op.name) if saved else ()
                part, read = op.masked_vjp(index, grad, kept, shape, *values)
                if (
                    rows is not None
                    and parent.op is None
                    and isinstance(part, Patch)
                    and isinstance(part.places, Rows)
                ):
                    rows.setdefault(parent, []).append((part.places.numbers, part.values))
                    continue
            else:
                part = op.vjp(index, grad, shape, *unpack(saved, op.name) if saved else ())
            total = pending.get(parent)
            if selective or (masks and parent in masks):
                masks.note(parent, op, read, total is None)
            if total is None:
                heappush(queue, (-parent.time, parent))
            if type(part) is Patch or (total is not None and parent.dtype.itemsize == 2):
                pending[parent] = parent.plus(total, part)
                continue
            if part.shape != shape or part.dtype is not parent.dtype:
                part = parent.unbroadcast(part)
            # What comes out 0-d may be an immutable NumPy scalar, so it is never owned.
            if total is None and part is grad:
                pending[parent] = part, owned and (consumes or len(edges) == 1)
            elif total is None:
                pending[parent] = part, (op.fresh or part.base is None) and shape != ()
            elif total[1]:
                buffer = total[0]
                buffer += part
            else:
                pending[parent] = (
                    (add.forward if part.size > small > 0 else np.add)(total[0], part),
                    shape != (),
                )
        if free and type(node) is not ViewNode:
            node.edges = None
    return found


def nodes_between(root: Node, leaves: Iterable[Node], since: int) -> dict[Node, int]:
    """Return the nodes on paths from `root` to `leaves`, newest first.

    With each goes a number whose bit i says whether it leads to `leaves[i]`.
    """
    seen, stack = {root}, [root]
    while stack:
        for _, parent, _ in stack.pop().live_edges():
            if parent not in seen and parent.time >= since:
                seen.add(parent)
                stack.append(parent)
    bits, leads_to = {leaf: 1 << i for i, leaf in enumerate(leaves)}, dict[Node, int]()
    for node in sorted(seen, key=lambda node: node.time):
        reached = bits.get(node, 0)
        for _, parent, _ in node.live_edges():
            reached |= leads_to.get(parent, 0)
        if reached:
            leads_to[node] = reached
    return dict(reversed(leads_to.items()))
