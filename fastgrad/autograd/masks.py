"""Tracks, during backward, which entries of each tensor affect the result.

Those are "kept". The others, which a mask, an index or a `where` left out, are "dropped": their
gradient is exactly 0, where the chain rule might give `0 * NaN`. Testing `grad == 0` instead would
not do, since `sqrt(x)**2` at 0 must show its NaN.
"""

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.backend import Array
from fastgrad.backend.layout.masks import SHORT, any_to, broadcast_mask, is_surely_full, mask_or
from fastgrad.ops.base import Op, Patch


class GradMasks(dict[Node, tuple[Array, bool]]):
    """Maps a node to its mask of kept entries, and whether that array may be overwritten.

    A node that is absent keeps all entries. A leaf has no inputs to protect, so it holds instead
    the mask for its `grad`: the union of its readers' `Op.cover`, provided that each has one.
    """

    def __init__(self, root: Node, valid: Array | None) -> None:
        self._partial: Array | None = None  # The last mask that was seen not to be full.
        if valid is not None:
            self[root] = valid, False

    def note(self, node: Node, reader: Op, read: Array | Patch | None, first: bool) -> None:
        """Add the entries that `reader` read to `node`'s mask. `first` marks its first reader."""
        if not first and node not in self:
            return
        if node.op is None:
            read = reader.cover
        if read is None or (not node.shape and node.op and _is_any_on_host(read)):
            self.pop(node, None)
        elif isinstance(read, Patch):
            buffer = node.zeros(np.bool_) if first else node.buffer(*self[node])
            read.places.mark(buffer, read.values)
            self[node] = buffer, True
        elif first:
            is_whole = read.shape == node.shape
            self[node] = (
                (read, reader.consumes_grad) if is_whole else (any_to(read, node.shape), False)
            )
        else:
            self[node] = mask_or(self[node][0], any_to(read, node.shape)), False

    def take(self, node: Node, op: Op) -> Array | None:
        """Remove and return the mask of a node that `op` made, once all its readers are noted."""
        mask, owned = self.pop(node, (None, False))
        if op.consumes_grad:
            if mask is None or mask.shape != node.shape:
                mask = broadcast_mask(mask, node.shape)
            return node.buffer(mask, owned)
        if 0 in node.shape:  # Nothing reads what was broadcast against it.
            return node.zeros(np.bool_)
        if mask is not None and (mask is self._partial or not is_surely_full(mask)):
            self._partial = None if owned else mask
            return mask
        return None

    def cover(self, leaf: Node) -> Array | None:
        """Return the mask that a leaf's gradient came through, if any."""
        return self[leaf][0] if leaf in self else None


def _is_any_on_host(read: Array | Patch) -> bool:
    return type(read) is np.ndarray and read.size <= SHORT and bool(np.count_nonzero(read))
