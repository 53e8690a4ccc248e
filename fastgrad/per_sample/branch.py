"""The part of a graph that all samples share, such as `w / w.norm()` or a second tower.

Sample ids end where such a branch begins. From there on each sample needs a backward pass of its
own, and that one pass serves all the parameters.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fastgrad.autograd.graph import walk
from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.node import Node
from fastgrad.backend import Array, Shape, cached_property
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library
from fastgrad.ops.base import Op, Patch
from fastgrad.per_sample import forms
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
        # For a few scalars, such as a penalty, one pass from each serves all the samples.
        self._is_scalar = len(shared) < self.batch and all(each.grad.size == 1 for each in shared)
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
        passes = itertools.starmap(self._pass, self._seeds(samples))
        if len(samples) == 1:  # Large gradients come one at a time, and are not copied.
            return {leaf: grad[None] for leaf, grad in next(passes).items()}
        out = {
            leaf: pool.empty(library(), (len(samples), *leaf.shape), leaf.dtype) for leaf in leaves
        }
        for row, found in enumerate(passes):
            for leaf, rows in out.items():
                rows[row] = found[leaf]
        return out

    def _seeds(self, samples: range) -> Iterator[tuple[int, list[_Seed]]]:
        """Yield each sample, with its gradients at the shared nodes."""
        step = max(forms.CHUNK // sum(each.grad.size for each in self._shared), 1)
        for start in range(0, len(samples), step):
            chunk = samples[start : start + step]
            formed = {
                node: grad.form(slice(chunk.start, chunk.stop)) for node, _, grad in self._shared
            }
            for row, sample in enumerate(chunk):
                yield sample, [(node, rows[row, ...], None) for node, rows in formed.items()]

    def _pass(self, sample: int, seeds: list[_Seed]) -> dict[Node, Array]:
        found = self._from_scalars(seeds) if self._is_scalar else self._backward(seeds)
        if np.stack([np.isfinite(grad).all() for grad in found.values()]).all():
            return found
        # The NaN may come from entries that this sample does not read, so redo it with masks.
        uses = (use for each in self._shared for use in each.uses)
        return self._backward([(use.node, *use.gradient(sample)) for use in uses])

    def _from_scalars(self, seeds: list[_Seed]) -> dict[Node, Array]:
        found: dict[Node, Array] = {}
        for node, seed, _ in seeds:
            for leaf, unit in self._unit_gradients[node].items():
                part = unit * cast(Array, seed).reshape(())
                found[leaf] = library().asarray(found[leaf] + part if leaf in found else part)
        return found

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
