"""Forward mode, as the transpose of the backward pass.

The backward pass is a linear function of its seed. Recording it once on a stand-in for that seed
gives a graph whose own backward pass takes the inputs' tangents to those of the results. Its masks
of kept entries then say which entries move at all, so the others add an exact 0 beside an infinity.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fastgrad.autograd.graph import nodes_between, walk
from fastgrad.autograd.masks import GradMasks
from fastgrad.autograd.mode import switched
from fastgrad.autograd.node import Node, tick
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.ops.base import Op
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.transforms.traced import traced_walk
from fastgrad.transforms.vjp import Step, differentiable_vjp, has_rule, only


class Seed(NamedTuple):
    """Stored values for a walk to start from, which are zero where the mask `kept` is False."""

    values: Tensor
    kept: Array | None


class Linearization:
    """The derivative of `results` in the nodes `inputs`, none of which is older than `since`.

    With `recording`, the tangents that it gives have a history.
    """

    def __init__(
        self, results: Sequence[Tensor], inputs: set[Node], since: int, recording: bool
    ) -> None:
        self._recording, self._since = recording, tick()
        with switched(recording=True, differentiating=True):
            self._standins = list(map(_standin, results))
            seeds = [
                (result._history(), Seed(only(result._valid, standin), result._valid))
                for result, standin in zip(results, self._standins, strict=True)
            ]
            root, seed, masks = _start(seeds)
            nodes = nodes_between(root, inputs, since)
            _require_rules(nodes)
            found = traced_walk(root, seed, masks, inputs, nodes, seed_only=not recording)
        self._gradients = {node: gradient._history() for node, gradient in found.items()}

    def __call__(self, tangents: Mapping[Node, Seed]) -> list[Tensor]:
        """Return each result's tangent, as its stored values. Inputs left out do not move."""
        start = _start([(self._gradients.get(node), seed) for node, seed in tangents.items()])
        leaves = [standin._required_history() for standin in self._standins]
        wanted = set(leaves)
        if self._recording:
            with switched(recording=True, differentiating=True):
                traced = traced_walk(*start, wanted, nodes_between(start[0], wanted, self._since))
                return [traced[x].copy() if x in traced else wrap(x.zeros()) for x in leaves]
        found = walk(*start, wanted.__contains__, free=False, since=self._since, skip_dropped=True)
        return [wrap(found[x] if x in found else x.zeros()) for x in leaves]


def _standin(result: Tensor) -> Tensor:
    """Return a tracked seed. It is NaN, which no rule can take for a zero that may be left out."""
    dtype = result.dtype if result.dtype.kind == "f" else float
    return wrap(library().full(result._array.shape, math.nan, dtype)).requires_grad_()


def _require_rules(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.op is not None and not has_rule(node.op):
            raise NotImplementedError(
                f"jvp cannot pass through {node.op.name}, whose gradient can be called but not "
                "transposed. Write that step with other functions, or use grad or jacobian."
            )


class _Seeds(Op):
    """The root of a walk that starts from several nodes. It hands each its own seed."""

    name, drops = "a seed", True

    def __init__(self, seeds: Sequence[Seed]) -> None:
        self.seeds = seeds

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return self.seeds[index].values._array.view()  # The walk never writes to a view.

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return self.seeds[index].kept


@differentiable_vjp.register
def _(op: _Seeds, step: Step, grad: Tensor) -> Tensor:
    return op.seeds[step.position].values


def _start(seeds: Sequence[tuple[Node | None, Seed]]) -> tuple[Node, Array, GradMasks]:
    """Return the first arguments of a walk from those nodes. None stands for a constant."""
    edges: Any = [(i, node, ()) for i, (node, _) in enumerate(seeds) if node is not None]
    unused = wrap(library().zeros(()))
    root = Node(unused, unused._array, _Seeds([seed for _, seed in seeds]), edges)
    return root, unused._array, GradMasks(root, None)
