"""A backward pass: from a tensor's seed to the `.grad` of its leaves."""

import weakref
from typing import Any

from fastgrad.autograd.graph import RowPatch, walk
from fastgrad.autograd.node import Node
from fastgrad.autograd.variable import Variable
from fastgrad.backend import Array


class Pass:
    """A backward pass from a variable, which it does not keep alive. It never writes to `seed`."""

    def __init__(self, root: Variable, seed: Array, known: Array | None) -> None:
        seed = seed.view()  # Operations take the same object for the same values.
        self._start = root._seeded(seed, known, borrow=True)
        self._owned, self._holder = self._start[1] is not seed, weakref.ref(root._grad_holder())

    def run(
        self, retain_graph: bool, keep_all: bool
    ) -> tuple[list[tuple[Any, Array, Array | None]], list[tuple[Any, list[RowPatch]]]]:
        """Return the dense gradients and the row-sparse ones, each after its variable.

        A dense one is followed by the mask that it came through. The others may lie in the seed.
        """
        own_holder, holders = self._holder(), {}

        def wanted(node: Node) -> bool:
            owner = node.owner()
            if owner is None or not (owner._accumulates or keep_all or owner is own_holder):
                return False
            holders[node] = owner
            return owner._holds_gradient_of(node)

        root, seed, masks = self._start
        rows: dict[Node, list[RowPatch]] = {}
        found = walk(root, seed, masks, wanted, free=not retain_graph, owned=self._owned, rows=rows)
        dense = [(holders[node], grad, masks.cover(node)) for node, grad in found.items()]
        return dense, [(holders[node], parts) for node, parts in rows.items() if wanted(node)]
