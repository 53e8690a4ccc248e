"""The part of a graph that all samples share, such as `w / w.norm()` or a second tower.

Sample ids end where such a branch begins. From there on each sample needs a backward pass of its
own, and that one pass serves all the parameters.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.autograd.graph import walk
from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.node import Node
from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device.choice import library
from fastgrad.ops.base import Op, Patch
from fastgrad.per_sample.forms import PerSampleGrad
from fastgrad.per_sample.uses import Use

MOST_HELD = 1 << 26
"""The most entries of other parameters' gradients that are kept when one is asked for."""

_Seed = tuple[Node, Array | Patch, Array | Patch | None]  # A gradient, and the entries read.


class Shared(NamedTuple):
    """A computed node that samples share, and the gradients that they give it by these `uses`."""

    node: Node
    uses: Sequence[Use]
    grad: PerSampleGrad


class _Seeding(Op):
    """The root of a pass that starts at several nodes. It hands each its gradient."""

    name, drops = "a shared branch", True

    def __init__(self, seeds: Sequence[_Seed]) -> None:
        self._seeds = seeds

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array | Patch, Array | Patch | None]:
        _, part, read = self._seeds[index]
        # The walk adds in place to what is not a view, and this may be needed again.
        return part if isinstance(part, Patch) else part[...], read


class Branch:
    """Takes the samples' gradients from the `shared` nodes on to `leaves`."""

    def __init__(self, shared: Sequence[Shared], leaves: Sequence[Node], since: int) -> None:
        self._shared, self._leaves, self._since = shared, leaves, since
        self.batch = shared[0].grad.batch
        self._size = sum(math.prod(leaf.shape) for leaf in leaves)
        self._held: tuple[range, dict[Node, Array]] = range(-1, 0), {}

    def gradients(self, leaf: Node, samples: slice) -> Array:
        """Return those samples' gradients, only to be read. The other leaves' are kept for them."""
        wanted, (span, held) = range(self.batch)[samples], self._held
        if wanted != span or leaf not in held:
            # One small parameter must not cost the memory of all. After a second, all will follow.
            is_alone = wanted != span and len(wanted) > 1 and len(wanted) * self._size > MOST_HELD
            self._held = range(-1, 0), {}
            del held
            held = self._passes(wanted, [leaf] if is_alone else self._leaves)
            self._held = wanted, held
        return held[leaf]

    def _passes(self, samples: range, leaves: Sequence[Node]) -> dict[Node, Array]:
        xp, count = library(), len(samples)
        out = {leaf: xp.empty((count, *leaf.shape), leaf.dtype) for leaf in leaves}
        step = max(sum(rows.size for rows in out.values()) // self._seed_size, 1)
        for start in range(0, count, step):  # The seeds take no more memory than the result.
            self._fill(
                {leaf: rows[start : start + step] for leaf, rows in out.items()},
                samples[start : start + step],
            )
        finite = [np.isfinite(rows.reshape(count, -1)).all(1) for rows in out.values() if rows.size]
        if not finite or (sound := np.stack(finite).all(0)).all():
            return out
        # A NaN may come from entries that its sample does not read, so redo it with masks.
        for row in np.flatnonzero(~sound).tolist():
            uses = [use for each in self._shared for use in each.uses]
            found = self._backward([(use.node, *use.gradient(samples[row])) for use in uses])
            for leaf, rows in out.items():
                rows[row] = found.get(leaf, 0)
        return out

    @cached_property
    def _seed_size(self) -> int:
        return sum(each.grad.size for each in self._shared)

    def _fill(self, out: dict[Node, Array], samples: range) -> None:
        part = slice(samples.start, samples.stop)
        seeds = {each.node: each.grad.form(part) for each in self._shared}
        if self._seed_size == len(seeds) < self.batch:  # Scalars, such as a penalty.
            for leaf, rows in out.items():
                rows[...] = 0
                for node, found in self._unit_gradients.items():
                    if leaf in found:
                        rows += seeds[node].reshape(-1, *[1] * len(leaf.shape)) * found[leaf]
            return
        for row in range(len(samples)):
            found = self._backward([(node, seed[row, ...], None) for node, seed in seeds.items()])
            for leaf, rows in out.items():
                rows[row] = found.get(leaf, 0)

    @cached_property
    def _unit_gradients(self) -> dict[Node, dict[Node, Array]]:
        nodes = (each.node for each in self._shared)
        return {node: self._backward([(node, library().ones(node.shape), None)]) for node in nodes}

    def _backward(self, seeds: Sequence[_Seed]) -> dict[Node, Array]:
        edges = [(index, seed[0], ()) for index, seed in enumerate(seeds)]
        one: Any = library().ones(())
        root, leaves = Node(self, one, _Seeding(seeds), edges), set(self._leaves)
        masks = GradMasks(root, None)
        return walk(root, one, masks, leaves.__contains__, free=False, since=self._since)


class Upstream(PerSampleGrad):
    """The gradients that reach `leaf` through a shared branch."""

    takes_passes = True

    def __init__(self, branch: Branch, leaf: Node) -> None:
        super().__init__(branch.batch, leaf.shape)
        self._branch, self._leaf = branch, leaf

    def form(self, samples: slice) -> Array:
        return self._branch.gradients(self._leaf, samples).copy()

    def rows(self, samples: slice) -> Array:
        held = self._branch.gradients(self._leaf, samples)
        return held.reshape(len(held), self.size)
