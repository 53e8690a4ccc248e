"""The backward walk for per-sample gradients, which carries sample ids beside each gradient.

While every entry of a node is read by one sample at most, as for activations, the ordinary gradient
holds all the samples' gradients side by side, and the ids say which is whose. At a node that
samples share, such as a weight, backward would sum them. There they are kept apart instead, as a
`PerSampleGrad`.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fastgrad.autograd.graph import nodes_between
from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.node import Node
from fastgrad.autograd.regions import Region
from fastgrad.ops.base import Opaque, Patch
from fastgrad.ops.elementwise import Elementwise
from fastgrad.ops.ufuncs import positive
from fastgrad.per_sample.branch import Branch, Shared, Upstream
from fastgrad.per_sample.factored import Factored
from fastgrad.per_sample.forms import Patched, Patchwork, PerSampleGrad, SumOfUses, Zeros
from fastgrad.per_sample.opaque import OpaqueUse
from fastgrad.per_sample.sample_id_rules import input_sample_ids, mixes_along_axis
from fastgrad.per_sample.sample_ids import NO_SAMPLE, Cotangent, SampleIds, merge
from fastgrad.per_sample.uses import Use

# Stands in for an in-place write whose gradient is computed already, and may be overwritten.
_pass_through = Elementwise(np.positive, lambda g: g, name="an in-place write")
_pass_through.consumes_grad = True


@np.errstate(all="ignore")
def per_sample_walk(
    leaves: Sequence[Node], root: Node, cotangent: Cotangent, batch: int, since: int = 0
) -> list[PerSampleGrad]:
    """Return each leaf's per-sample gradients, given the cotangent at `root`. Frees nothing.

    Nodes older than `since` are left alone.
    """
    nodes = nodes_between(root, leaves, since)
    found: dict[Node, list[PerSampleGrad]] = defaultdict(list)
    waiting: dict[Node, list[Use]] = defaultdict(list)
    shared: dict[Node, str] = {}  # Ancestors of a shared node, and the operation to blame.
    starts: list[Shared] = []

    def note(use: Use) -> None:
        if not use.cotangent.grad.size or 0 in use.node.shape:
            return
        if not _is_parameter(use.node):
            waiting[use.node].append(use)
            return
        node, grad = use.node, use.per_sample_grad(batch)
        while isinstance(node.op, Region):
            region, node = node.op, node.live_edges()[0][1]
            grad = grad.for_base(region, node)
        found[node].append(grad)

    if root in nodes:
        note(Use(root, positive, 0, (), cotangent, "the losses"))
    for node in nodes:
        uses = waiting.pop(node, [])
        if node.op is None or not (uses or node in shared):
            continue
        # An error names the operation that read a view, and not the view.
        reader = shared.get(node) or uses[0].name
        name = reader if isinstance(node.op, Region) else node.op.name
        ids = None if node in shared else functools.reduce(merge, (use.sample_ids for use in uses))
        if ids is not None:
            for use in _uses_by(node, _summed_cotangent(node, uses, ids), name, nodes):
                note(use)
            continue
        # Samples share this computed node, so the ids end here.
        _refuse_mixing(uses, shared.get(node))
        shared.update((parent, name) for _, parent, _ in node.live_edges())
        if uses:
            grad = _total([use.per_sample_grad(batch) for use in uses], node, batch)
            starts.append(Shared(node, uses, grad))
    if starts:
        reached = functools.reduce(operator.or_, (nodes[start.node] for start in starts))
        beyond = [leaf for i, leaf in enumerate(leaves) if reached >> i & 1]
        branch = Branch(starts, beyond, since)
        for leaf in beyond:
            found[leaf].append(Upstream(branch, leaf))
    return [_total(found[leaf], leaf, batch) for leaf in leaves]


def _is_parameter(node: Node) -> bool:
    """Return whether `node` is a leaf or a view of one, whose uses need not agree on ids."""
    while isinstance(node.op, Region):
        node = node.live_edges()[0][1]
    return node.op is None


def _summed_cotangent(node: Node, uses: list[Use], ids: SampleIds) -> Cotangent:
    """Return the cotangent at a computed node, whose uses all agree with `ids`."""
    assert node.op is not None
    total, masks = None, GradMasks(node, None)
    for use in sorted(uses, key=lambda use: not use.op.consumes_grad):
        part, read = use.gradient()
        masks.note(node, use.op, read, total is None)
        total = node.plus(total, part, owned=use.op.consumes_grad)
    assert total is not None
    total = total[0].astype(node.dtype, copy=False), total[1]
    grad = node.buffer(*total) if node.op.consumes_grad else total[0]
    return Cotangent(grad, masks.take(node, node.op), ids, all(use.by_chance for use in uses))


def _uses_by(
    node: Node, cotangent: Cotangent, name: str, wanted: Collection[Node]
) -> Iterator[Use]:
    """Yield the uses that the operation behind `node` made of the `wanted` nodes."""
    op = node.op
    assert op is not None
    for index, parent, saved in node.live_edges():
        if parent not in wanted:
            continue
        kind = OpaqueUse if isinstance(op, Opaque) else Use
        use = kind(parent, op, index, saved, cotangent, name)
        if op.consumes_grad:  # It overwrites the cotangent, so it must run once, and at once.
            part, read = use.gradient()
            assert not isinstance(part, Patch)
            assert not isinstance(read, Patch)
            if not part.size:
                continue
            ids = input_sample_ids(op, index, cotangent.sample_ids, parent.shape)
            assert ids is not None
            computed = Cotangent(part, read, ids, cotangent.by_chance)
            use = Use(parent, _pass_through, 0, (), computed, name)
        yield use


def _refuse_mixing(uses: list[Use], shared_by: str | None) -> None:
    """Raise if a shared node also holds the samples' own data, as `x` does in `x - x.mean(0)`."""
    by_sample = [use for use in uses if not use.by_chance and _is_by_sample(use)]
    if by_sample:
        culprit = next((use for use in uses if use.sample_ids is None), uses[0])
        raise RuntimeError(
            f"{shared_by or culprit.name} mixes samples: a computed tensor is used both sample by "
            "sample and across samples. Compute each loss from its own sample alone. Detaching "
            "the shared part would only hide that it depends on the batch."
        )


def _is_by_sample(use: Use) -> bool:
    """Return whether `use` treats its node as a batch, with other entries for each sample."""
    if use.sample_ids is None:
        return mixes_along_axis(use.op) and use.index == 0
    read = use.sample_ids[use.sample_ids != NO_SAMPLE]
    return bool((read != read[:1]).any())


def _total(grads: list[PerSampleGrad], node: Node, batch: int) -> PerSampleGrad:
    """Return the sum of `grads`, in which those of one kind become one of that kind."""
    alike: dict[tuple[int, ...], list[Factored]] = defaultdict(list)
    patched: list[Patched] = []
    others: list[PerSampleGrad] = []
    for grad in grads:
        if isinstance(grad, Factored):
            alike[grad.matrices].append(grad)
        elif isinstance(grad, Patched):
            patched.append(grad)
        elif others and (both := others[-1].merged(grad)) is not None:
            others[-1] = both
        else:
            others.append(grad)
    parts: list[PerSampleGrad] = [Patchwork(patched)] if len(patched) > 1 else [*patched]
    for matrices, group in alike.items():
        sources = [source for grad in group for source in grad.sources]
        whole = group[0] if len(group) == 1 else Factored(sources, matrices, node.shape)
        parts.append(whole.unpadded())
    parts += others
    if len(parts) > 1:
        return SumOfUses(parts, node.dtype)
    return parts[0] if parts else Zeros(batch, node.shape)
