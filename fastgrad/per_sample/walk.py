"""The backward walk with a label: the axis along which position i belongs to sample i.

While a gradient has such an axis, the ordinary one holds every sample's, side by side. At an input
that all samples share, their contributions are kept apart where backward would sum them.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from fastgrad.autograd.graph import Node, walk
from fastgrad.autograd.regions import Region
from fastgrad.autograd.storage import Saved, unpack
from fastgrad.backend import Array
from fastgrad.backend.choice import library
from fastgrad.backend.memory import Shape
from fastgrad.backend.reduce import sum_to
from fastgrad.ops.base import Op, Patch, mixes_samples, no_sample_rule
from fastgrad.per_sample.shares import Dense, Factored, OwnSlices, Share, ThroughView


@np.errstate(all="ignore")
def uses_of(leaves: Collection[Node], losses: Node) -> dict[Node, list[Share]]:
    """Return, for each leaf, the per-sample gradients from each of its uses. Frees nothing."""
    uses: dict[Node, list[Share]] = defaultdict(list)
    seed = library().ones(losses.shape, losses.dtype)
    if len(seed) == 0:
        return uses
    if len(seed) == 1:  # An axis of length 1 cannot be told from a broadcast, and need not be.
        for leaf, grad in walk(losses, seed, leaves.__contains__, free=False).items():
            uses[leaf].append(Dense(grad[None]))
        return uses

    labelled = {losses: (0, seed)}
    shared: dict[Node, str] = {}  # Computed nodes that all samples read, and by which operation.
    readers: dict[Node, str] = {}  # An error names the operation that read a view, not the view.
    nodes = _leading_to(leaves, losses)
    for node in nodes:
        op = node.op
        if op is None or _is_parameter(node):
            if node is losses:
                _add_use(uses, node, OwnSlices(seed, 0))
            continue
        if node in shared and node in labelled:
            raise mixes_samples(shared[node])
        name = readers.get(node, op.name) if isinstance(op, Region) else op.name
        edges = [edge for edge in node.live_edges() if edge[1] in nodes]
        if node in shared:  # Walk on only to tell a mix from a missing rule.
            for _, parent, _ in edges:
                shared[parent] = readers[parent] = name
            continue
        axis, grad = labelled.pop(node)
        for index, parent, saved in edges:
            own = op.sample_axis(index, axis, parent.shape, node.shape)
            readers[parent] = name
            if own is None and _is_parameter(parent):
                _add_use(uses, parent, _share(op, index, axis, grad, parent.shape, saved))
            elif own is None:
                shared[parent] = name
            else:
                part = _whole(
                    parent, op.gradient(index, grad, parent.shape, *unpack(saved, op.name))
                )
                if _is_parameter(parent):
                    _add_use(uses, parent, OwnSlices(part, own))
                elif parent not in labelled:
                    labelled[parent] = own, part
                elif labelled[parent][0] == own:
                    labelled[parent] = own, labelled[parent][1] + part
                else:
                    raise mixes_samples(name)
    if shared:
        reader = next(iter(shared.values()))
        raise no_sample_rule(f"a computed tensor that all samples share in {reader}")
    return uses


def _leading_to(leaves: Collection[Node], root: Node) -> dict[Node, None]:
    """Return the nodes on paths from `root` to `leaves`, newest first."""
    seen, stack = {root}, [root]
    while stack:
        for _, parent, _ in stack.pop().live_edges():
            if parent not in seen:
                seen.add(parent)
                stack.append(parent)
    useful: dict[Node, None] = {}
    for node in sorted(seen, key=lambda node: node.time):
        if node in leaves or any(parent in useful for _, parent, _ in node.live_edges()):
            useful[node] = None
    return dict.fromkeys(reversed(useful))


def _is_parameter(node: Node) -> bool:
    """Return whether `node` is a leaf or a view of one. Their uses never conflict."""
    return (node.live_edges()[0][1] if isinstance(node.op, Region) else node).op is None


def _add_use(uses: dict[Node, list[Share]], node: Node, share: Share) -> None:
    if isinstance(node.op, Region):
        base = node.live_edges()[0][1]
        share = ThroughView(share, node.op, base)
        node = base
    uses[node].append(share)


def _whole(node: Node, part: Array | Patch) -> Array:
    if not isinstance(part, Patch):
        return node.fitted(part)
    grad = node.zeros()
    part.places.add(grad, part.values)
    return grad


def _share(
    op: Op, index: int, axis: int, grad: Array, shape: Shape, saved: Sequence[Saved]
) -> Share:
    if index in op.factored:
        return Factored(
            lambda: op.factors(index, axis, grad, shape, *unpack(saved, op.name)), shape
        )
    part: Array = op.gradient(index, grad, shape, *unpack(saved, op.name))
    batch = grad.shape[axis]
    unsummed = [1] * (part.ndim - len(shape)) + list(shape)
    unsummed[axis] = batch
    return Dense(np.moveaxis(sum_to(part, tuple(unsummed)), axis, 0).reshape(batch, *shape))
