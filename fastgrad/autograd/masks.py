"""Which entries of each pending gradient were kept downstream.

An entry is dropped when no kept output reads it. Its gradient is then exactly 0, where the chain
rule might give `0 * NaN`. `grad == 0` cannot tell that: `sqrt(x)**2` at 0 must show its NaN.
"""

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.backend import Array
from fastgrad.backend.layout.masks import any_to, broadcast_mask, is_surely_full, mask_or
from fastgrad.ops.base import Op, Patch


class GradMasks(dict[Node, tuple[Array, bool]]):
    """A mask for each node, and whether it may be written to. A node with none is kept whole.

    A leaf passes nothing on. It has the union of the masks that were put straight on it instead,
    for as long as all of its gradient has come that way.
    """

    def __init__(self, root: Node, valid: Array | None) -> None:
        if valid is not None:
            self[root] = valid, False

    def note(self, node: Node, reader: Op, read: Array | Patch | None, first: bool) -> None:
        """Take in the entries that `reader` read, as the `first` use of `node` or a later one."""
        if not first and node not in self:
            return
        if node.op is None:
            read = reader.cover
        if read is None:
            self.pop(node, None)
        elif isinstance(read, Patch):
            buffer = node.zeros(np.bool_) if first else node.buffer(*self[node])
            read.places.mark(buffer, read.values)
            self[node] = buffer, True
        elif first:
            self[node] = any_to(read, node.shape), reader.consumes_grad and read.shape == node.shape
        else:
            self[node] = mask_or(self[node][0], any_to(read, node.shape)), False

    def take(self, node: Node, op: Op) -> Array | None:
        """Return the mask of a node that `op` made, once all of its uses are in."""
        mask, owned = self.pop(node, (None, False))
        if op.consumes_grad:
            return node.buffer(broadcast_mask(mask, node.shape), owned)
        if 0 in node.shape:  # Nothing reads what was broadcast against it.
            return node.zeros(np.bool_)
        return None if mask is None or is_surely_full(mask) else mask

    def cover(self, leaf: Node) -> Array | None:
        """Return the mask that a leaf's gradient came through, if any."""
        return self[leaf][0] if leaf in self else None
