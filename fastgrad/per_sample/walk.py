"""The backward walk with a label: which sample owns each entry.

While entries have one owner each, the ordinary gradient holds every sample's, side by side. At an
input that samples share, their contributions are kept apart where backward would sum them.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.node import Node
from fastgrad.autograd.regions import Region
from fastgrad.ops.base import Opaque, Patch
from fastgrad.ops.elementwise import Elementwise
from fastgrad.ops.ufuncs import positive
from fastgrad.per_sample.factored import Factored
from fastgrad.per_sample.ownership import mixes_entries, sample_ids
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds, merge
from fastgrad.per_sample.shares import PerSampleGrad, Total, Zeros
from fastgrad.per_sample.uses import Cotangent, OpaqueUse, Upstream, Use

# Passes on a gradient that a write has worked out, and that is the reader's to change.
_handed_over = Elementwise(np.positive, lambda g: g, name="an in-place write")
_handed_over.consumes_grad = True


@np.errstate(all="ignore")
def per_sample_walk(
    leaves: Sequence[Node], root: Node, cotangent: Cotangent, batch: int, since: int = 0
) -> list[PerSampleGrad]:
    """Return each leaf's per-sample gradients, given the cotangent at `root`. Frees nothing.

    Nodes older than `since` are left alone.
    """
    nodes = _leading_to(leaves, root, since)
    found: dict[Node, list[PerSampleGrad]] = defaultdict(list)
    waiting: dict[Node, list[Use]] = defaultdict(list)
    shared: dict[Node, str] = {}  # The nodes behind one that samples share, and what read them.

    def note(use: Use) -> None:
        if not use.cotangent.grad.size or 0 in use.node.shape:
            return
        if not _is_parameter(use.node):
            waiting[use.node].append(use)
            return
        node, share = use.node, use.share(batch)
        while isinstance(node.op, Region):
            region, node = node.op, node.live_edges()[0][1]
            share = share.through(region, node)
        found[node].append(share)

    if root in nodes:
        note(Use(root, positive, 0, (), cotangent, "the losses"))
    for node in nodes:
        uses = waiting.pop(node, [])
        if node.op is None or not (uses or node in shared):
            continue
        # An error names the operation that read a view, and not the view.
        reader = shared.get(node) or uses[0].name
        name = reader if isinstance(node.op, Region) else node.op.name
        owners = None if node in shared else functools.reduce(merge, (use.owners for use in uses))
        if owners is not None:
            for use in _uses_by(node, _joined(node, uses, owners), name, nodes):
                note(use)
            continue
        _refuse_mixing(uses, shared.get(node))
        shared.update((parent, name) for _, parent, _ in node.live_edges())
        if uses:
            share = _total([use.share(batch) for use in uses], node, batch)
            for i, leaf in enumerate(leaves):
                if nodes[node] >> i & 1:
                    found[leaf].append(Upstream(uses, share, leaf))
    return [_total(found[leaf], leaf, batch) for leaf in leaves]


def _leading_to(leaves: Sequence[Node], root: Node, since: int) -> dict[Node, int]:
    """Return the nodes on paths from `root` to `leaves`, newest first.

    With each goes a number whose bit i says whether it leads to `leaves[i]`.
    """
    seen, stack = {root}, [root]
    while stack:
        for _, parent, _ in stack.pop().live_edges():
            if parent not in seen and parent.time >= since:
                seen.add(parent)
                stack.append(parent)
    bits, useful = {leaf: 1 << i for i, leaf in enumerate(leaves)}, dict[Node, int]()
    for node in sorted(seen, key=lambda node: node.time):
        reached = bits.get(node, 0)
        for _, parent, _ in node.live_edges():
            reached |= useful.get(parent, 0)
        if reached:
            useful[node] = reached
    return dict(reversed(useful.items()))


def _is_parameter(node: Node) -> bool:
    """Return whether `node` is a leaf or a view of one. Their uses never conflict."""
    while isinstance(node.op, Region):
        node = node.live_edges()[0][1]
    return node.op is None


def _joined(node: Node, uses: list[Use], owners: SampleIds) -> Cotangent:
    """Return the cotangent at a computed node whose uses agree on its owners."""
    assert node.op is not None
    total, masks = None, GradMasks(node, None)
    for use in sorted(uses, key=lambda use: not use.op.consumes_grad):
        part, read = use.gradient()
        masks.note(node, use.op, read, total is None)
        total = node.plus(total, part, owned=use.op.consumes_grad)
    assert total is not None
    total = total[0].astype(node.dtype, copy=False), total[1]
    grad = node.buffer(*total) if node.op.consumes_grad else total[0]
    return Cotangent(grad, masks.take(node, node.op), owners, all(use.loose for use in uses))


def _uses_by(
    node: Node, cotangent: Cotangent, name: str, wanted: Collection[Node]
) -> Iterator[Use]:
    """Yield the uses that the operation behind `node` made of the `wanted` nodes."""
    op = node.op
    assert op is not None
    for index, parent, saved in node.live_edges():
        if parent not in wanted:
            continue
        use = (OpaqueUse if isinstance(op, Opaque) else Use)(
            parent, op, index, saved, cotangent, name
        )
        if op.consumes_grad:  # It changes the gradient, so it cannot wait until it is asked.
            part, read = use.gradient()
            assert not isinstance(part, Patch)
            assert not isinstance(read, Patch)
            if not part.size:
                continue
            owners = sample_ids(op, index, cotangent.owners, parent.shape)
            assert owners is not None
            use = Use(
                parent, _handed_over, 0, (), Cotangent(part, read, owners, cotangent.loose), name
            )
        yield use


def _refuse_mixing(uses: list[Use], sharer: str | None) -> None:
    """Raise if a node that samples share, or disagree about, is also used sample by sample."""
    firm = [use for use in uses if not use.loose and _is_by_sample(use)]
    if firm:
        culprit = next((use for use in uses if use.owners is None), uses[0])
        raise RuntimeError(
            f"{sharer or culprit.name} mixes samples: a computed tensor is used both sample by "
            "sample and across samples. Compute each loss from its own sample alone. Detaching "
            "the shared part would only hide that it depends on the batch."
        )


def _is_by_sample(use: Use) -> bool:
    if use.owners is None:
        return mixes_entries(use.op) and use.index == 0
    read = use.owners[use.owners != NO_SAMPLE]
    return bool((read != read[:1]).any())


def _total(shares: list[PerSampleGrad], node: Node, batch: int) -> PerSampleGrad:
    """Return the sum of a node's shares. Factors of one shape join, for their cross terms."""
    alike: dict[tuple[int, ...], list[Factored]] = defaultdict(list)
    for share in shares:
        if isinstance(share, Factored):
            alike[share.matrices].append(share)
    shares = [share for share in shares if not isinstance(share, Factored)]
    for matrices, group in alike.items():
        sources = [source for share in group for source in share.sources]
        shares.append(group[0] if len(group) == 1 else Factored(sources, matrices, node.shape))
    if len(shares) > 1:
        return Total(shares, node.dtype)
    return shares[0] if shares else Zeros(batch, node.shape)
