"""One operation's use of one input, from which that input's gradients are worked out on demand."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.graph import walk
from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.node import Node
from fastgrad.autograd.storage import Saved, unpack
from fastgrad.backend import Array, cached_property
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.ops.base import Op, Patch, pull_back
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.per_sample.cells import SampleGather
from fastgrad.per_sample.factor_rules import Factors, factors
from fastgrad.per_sample.factored import factored
from fastgrad.per_sample.ownership import is_pointwise, looks_up, sample_ids
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds, fold, fold_to, nobody, tidy
from fastgrad.per_sample.shares import Dense, Owned, PerSampleGrad


class Cotangent:
    """A node's gradient, with the entries that were kept, and the samples that own them.

    Owners are `loose` if they came through a lookup in which no two samples happened to meet.
    """

    def __init__(self, grad: Array, kept: Array | None, owners: SampleIds, loose: bool) -> None:
        self.grad, self.kept, self.owners, self.loose = grad, kept, owners, loose


class Use:
    """`op`, whose result has `cotangent`, read `node` as its input `index`."""

    def __init__(
        self,
        node: Node,
        op: Op,
        index: int,
        saved: Sequence[Saved],
        cotangent: Cotangent,
        name: str,
    ) -> None:
        self.node, self.op, self.index, self.saved, self.cotangent = (
            node,
            op,
            index,
            saved,
            cotangent,
        )
        self.name = name

    @cached_property
    def owners(self) -> SampleIds | None:
        """Which sample reads each entry of the node this way, unless samples share one."""
        shape = self.node.shape
        return fold_to(sample_ids(self.op, self.index, self.cotangent.owners, shape), shape)

    @property
    def loose(self) -> bool:
        """Whether it may be mere chance that the entries have one owner each."""
        chance = looks_up(self.op) and self.owners is not None and NO_SAMPLE in self.owners
        return self.cotangent.loose or chance

    def gradient(self, sample: int | None = None) -> tuple[Array | Patch, Array | Patch | None]:
        """Return the gradient and the entries read, for all samples together or for one."""
        op, grad, kept, shape = self.op, self.cotangent.grad, self.cotangent.kept, self.node.shape
        saved = unpack(self.saved, op.name)
        if sample is not None:
            own = broadcast_mask(library().asarray(self.cotangent.owners == sample), grad.shape)
            grad, kept = select(own, grad), mask_and(kept, own)
        if kept is not None and saved and isinstance(op, Product) and type(op) is not Skipping:
            op = Skipping(op)  # Or a NaN that one sample reads would reach another.
        return pull_back(op, self.index, grad, kept, shape, *saved)

    def share(self, batch: int) -> PerSampleGrad:
        """Return the samples' gradients from this use, kept apart in the cheapest way."""
        values = unpack(self.saved, self.op.name)
        if (parts := self._factors(values)) is not None:
            return factored(parts, self._source(values, parts), self.node.shape, batch)
        if self.owners is not None:
            return Owned(self.node.plus(None, self.gradient()[0])[0], self.owners, batch)
        summed = self._summed(batch) if is_pointwise(self.op, self.index) else None
        return Replayed(self, batch) if summed is None else Dense(summed)

    def _factors(self, values: Sequence[Array]) -> Factors | None:
        cotangent, shape = self.cotangent, self.node.shape
        if isinstance(self.op, Product):
            values = self.op.cleaned(self.index, cotangent.kept, values)
        return factors(
            self.op, self.index, cotangent.owners, cotangent.grad, cotangent.kept, shape, *values
        )

    def _source(self, values: Sequence[Array], parts: Factors) -> Callable[[], Factors]:
        """Return a way to get the parts again.

        Those that outweigh what they come from, as a convolution's patches do, are not kept.
        """
        origins = self.cotangent.grad.size + sum(getattr(value, "size", 1) for value in values)
        known = parts if parts.left.size + parts.right.size <= origins else None

        def current() -> Factors:
            latest = unpack(self.saved, self.op.name)
            # A recorded write moves the saved values away from the memory that it changes.
            moved = any(map(operator.is_not, values, latest))
            found = self._factors(latest) if known is None or moved else known
            assert found is not None
            return found

        return current

    def _summed(self, batch: int) -> Array | None:
        """Undo the node's broadcast within each sample, if the samples lie along that alone."""
        part: Any = self.gradient()[0]
        lengths = (1,) * (part.ndim - len(self.node.shape)) + self.node.shape
        stretches = [axis for axis, n in enumerate(lengths) if n == 1]
        others = [axis for axis in range(part.ndim) if axis not in stretches]
        if (owners := fold(self.cotangent.owners, others)) is None:
            return None
        within = tuple(i for i in stretches if owners.shape[i] == 1 < part.shape[i])
        part = reduce_all("sum", part, within, keepdims=True) if within else part
        part, grid = part.transpose(stretches + others), tuple(owners.shape[i] for i in stretches)
        cells = SampleGather(owners.reshape(grid), grid, batch).gather(part, slice(None))
        sums = cells if cells.shape[1] == 1 else reduce_all("sum", cells, (1,))
        return sums.reshape(batch, *self.node.shape)


class OpaqueUse(Use):
    """A use whose owners are observed: an entry is the sample's whose gradient is not 0 there."""

    @cached_property
    def owners(self) -> SampleIds | None:
        # The samples' gradients are added up here, as a user's rule need not be linear.
        found, self._total = nobody(self.node.shape), self.node.zeros()
        for sample in np.unique(self.cotangent.owners[self.cotangent.owners != NO_SAMPLE]):
            part: Any = self.gradient(sample)[0]
            reached = to_host(part) != 0
            if (found[reached] != NO_SAMPLE).any():
                return None
            found[reached] = sample
            self._total += part.astype(self.node.dtype, copy=False)
        return tidy(found)

    def gradient(self, sample: int | None = None) -> tuple[Array | Patch, Array | Patch | None]:
        return (self._total, None) if sample is None else super().gradient(sample)


class Replayed(PerSampleGrad):
    """One call of the operation's gradient for each sample."""

    def __init__(self, use: Use, batch: int) -> None:
        super().__init__(batch, use.node.shape)
        self._use = use

    def form(self, samples: slice) -> Array:
        parts = (self._use.gradient(i)[0] for i in range(self.batch)[samples])
        return np.stack([self._use.node.plus(None, part)[0] for part in parts])


class Upstream(PerSampleGrad):
    """What a computed node that samples share passes on to `leaf`: a backward pass for each."""

    def __init__(self, uses: Sequence[Use], share: PerSampleGrad, leaf: Node) -> None:
        super().__init__(share.batch, leaf.shape)
        self._uses, self._share, self._leaf, self._node = uses, share, leaf, uses[0].node

    def form(self, samples: slice) -> Array:
        return np.stack([self._gradient(i) for i in range(self.batch)[samples]])

    @cached_property
    def _direction(self) -> Array:
        return self._pass(self.xp.ones(self._node.shape), GradMasks(self._node, None))

    def _gradient(self, sample: int) -> Array:
        node, seed = self._node, self._share.form(slice(sample, sample + 1))[0, ...]
        if seed.size == 1:  # Such as a penalty: one pass serves all the samples.
            grad = self._direction * seed.reshape(())
        else:
            grad = self._pass(seed, GradMasks(node, None))
        if np.isfinite(grad).all():
            return self.xp.asarray(grad)
        # The entries that this sample does not read must be dropped, which takes longer.
        total, masks = None, GradMasks(node, None)
        for use in self._uses:
            part, read = use.gradient(sample)
            masks.note(node, use.op, read, total is None)
            total = node.plus(total, part)
        assert total is not None
        return self._pass(total[0], masks)

    def _pass(self, seed: Array, masks: GradMasks) -> Array:
        leaf, seed = self._leaf, seed.astype(self._node.dtype, copy=False)
        return walk(self._node, seed, masks, lambda node: node is leaf, free=False)[leaf]
