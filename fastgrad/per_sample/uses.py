"""One operation's use of one input, from which that input's gradients are worked out on demand."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.autograd.storage import Saved, unpack
from fastgrad.backend import Array, cached_property
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.ops.base import Op, Patch, pull_back
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.per_sample.factor_rules import Factors, factors
from fastgrad.per_sample.factored import factored
from fastgrad.per_sample.forms import Dense, Disjoint, PerSampleGrad
from fastgrad.per_sample.sample_gather import SampleGather
from fastgrad.per_sample.sample_id_rules import input_sample_ids, is_pointwise, looks_up
from fastgrad.per_sample.sample_ids import (
    NO_SAMPLE,
    Cotangent,
    SampleIds,
    collapse,
    unbroadcast_ids,
)


class Use:
    """An edge of the graph: `op`, whose result has `cotangent`, read `node` as its input `index`.

    `name` is what an error message calls the operation.
    """

    def __init__(
        self,
        node: Node,
        op: Op,
        index: int,
        saved: Sequence[Saved],
        cotangent: Cotangent,
        name: str,
    ) -> None:
        self.node, self.op, self.index = node, op, index
        self.saved, self.cotangent, self.name = saved, cotangent, name

    @cached_property
    def sample_ids(self) -> SampleIds | None:
        """Which sample reads each entry of the node in this use, or None if they share one."""
        ids = input_sample_ids(self.op, self.index, self.cotangent.sample_ids, self.node.shape)
        return unbroadcast_ids(ids, self.node.shape)

    @property
    def by_chance(self) -> bool:
        """Whether the samples may be apart only because their lookups hit different entries."""
        chance = looks_up(self.op) and self.sample_ids is not None and NO_SAMPLE in self.sample_ids
        return self.cotangent.by_chance or chance

    def gradient(self, sample: int | None = None) -> tuple[Array | Patch, Array | Patch | None]:
        """Return the gradient and the entries read, for all samples together or for one."""
        op, grad, kept, shape = self.op, self.cotangent.grad, self.cotangent.kept, self.node.shape
        saved = unpack(self.saved, op.name)
        if sample is not None:
            own = broadcast_mask(library().asarray(self.cotangent.sample_ids == sample), grad.shape)
            grad, kept = select(own, grad), mask_and(kept, own)
        if kept is not None and saved and isinstance(op, Product) and type(op) is not Skipping:
            op = Skipping(op)  # Or a NaN that one sample reads would reach another.
        return pull_back(op, self.index, grad, kept, shape, *saved)

    def per_sample_grad(self, batch: int) -> PerSampleGrad:
        """Return the samples' gradients from this use, kept apart in the cheapest way."""
        values = unpack(self.saved, self.op.name)
        if (parts := self._factors(values)) is not None:
            return factored(parts, self._refetcher(values, parts), self.node.shape, batch)
        if self.sample_ids is not None:
            return Disjoint(self.node.plus(None, self.gradient()[0])[0], self.sample_ids, batch)
        summed = self._summed(batch) if is_pointwise(self.op, self.index) else None
        return Replayed(self, batch) if summed is None else Dense(summed)

    def _factors(self, values: Sequence[Array]) -> Factors | None:
        if isinstance(self.op, Product):
            values = self.op.cleaned(self.index, self.cotangent.kept, values)
        return factors(self.op, self.index, self.cotangent, self.node.shape, *values)

    def _refetcher(self, values: Sequence[Array], parts: Factors) -> Callable[[], Factors]:
        """Return a function that gives the factors `parts` again, or raises if `values` are stale.

        Factors larger than their inputs, such as a convolution's patches, are recomputed each time.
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
        """Return the (B, *shape) gradients of a broadcast input, such as a bias, by summing.

        This gives None if the sample ids change along an axis that was not broadcast.
        """
        part: Any = self.gradient()[0]
        lengths = (1,) * (part.ndim - len(self.node.shape)) + self.node.shape
        broadcast = [axis for axis, n in enumerate(lengths) if n == 1]
        others = [axis for axis in range(part.ndim) if axis not in broadcast]
        if (ids := collapse(self.cotangent.sample_ids, others)) is None:
            return None
        within = tuple(i for i in broadcast if ids.shape[i] == 1 < part.shape[i])
        part = reduce_all("sum", part, within, keepdims=True) if within else part
        part, grid = part.transpose(broadcast + others), tuple(ids.shape[i] for i in broadcast)
        sums = SampleGather(ids.reshape(grid), grid, batch).sums(part)
        return sums.reshape(batch, *self.node.shape)


class Replayed(PerSampleGrad):
    """The fallback for any operation: its `vjp` is called once for each sample."""

    takes_passes = True

    def __init__(self, use: Use, batch: int) -> None:
        super().__init__(batch, use.node.shape)
        self._use = use

    def form(self, samples: slice) -> Array:
        parts = (self._use.gradient(i)[0] for i in range(self.batch)[samples])
        return np.stack([self._use.node.plus(None, part)[0] for part in parts])
