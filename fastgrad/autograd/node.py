"""The nodes of the graph: how each tensor came to be."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.autograd.regions import Region
from fastgrad.autograd.storage import Saved
from fastgrad.backend import Array
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.reduce import sum_to
from fastgrad.backend.launch.select import copied, copy_to, is_worth_sharing, ordered_like
from fastgrad.backend.layout.memory import dense_strides, resized, zeros_strided
from fastgrad.ops.base import Op, Patch
from fastgrad.ops.ufuncs import add

Edge: TypeAlias = tuple[int, "Node", Sequence[Saved]]
"""A tracked input: its position among the inputs, its node, and the values saved for its vjp."""

tick = itertools.count().__next__


class Node:
    """One operation in the graph. A leaf's `op` is None, and so are a freed node's `edges`.

    Nodes point to their inputs and only weakly to their tensor, `owner`, so no graph holds a cycle.
    """

    __slots__ = ("dtype", "edges", "op", "owner", "shape", "strides", "time")

    def __init__(self, owner: Any, data: Array, op: Op | None, edges: Sequence[Edge]) -> None:
        self.owner = weakref.ref(owner)
        self.shape, self.strides, self.dtype = data.shape, data.strides, data.dtype
        self.op = op
        self.edges: Sequence[Edge] | None = edges
        self.time = tick()

    def live_edges(self) -> Sequence[Edge]:
        """Return the edges, unless the node has been freed."""
        if self.edges is None:
            raise RuntimeError(
                "This graph was freed by an earlier backward pass. Pass retain_graph=True to that "
                "pass, or compute the result again; detach() values that carry over between steps."
            )
        return self.edges

    def zeros(self, dtype: DTypeLike | None = None) -> Array:
        """Return a gradient or a mask laid out like the tensor, so that its views apply to it."""
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        return zeros_strided(
            library(), self.shape, resized(self.strides, self.dtype.itemsize, dtype.itemsize), dtype
        )

    def buffer(self, array: Array, owned: bool) -> Array:
        """Return `array` with the tensor's strides: itself if it has them and is `owned`."""
        strides, own = self.strides, self.dtype.itemsize
        if array.strides == (
            strides if array.itemsize == own else resized(strides, own, array.itemsize)
        ):
            if owned:
                return array
            if (
                type(array) is np.ndarray
                and array.shape == self.shape
                and (copy := copied(array)).strides == array.strides
            ):
                return copy
        buffer = self.zeros(array.dtype)
        buffer[...] = ordered_like(buffer, array)
        return buffer

    def unbroadcast(self, grad: Array) -> Array:
        """Undo the broadcasting and promotion that the tensor went through."""
        if grad.shape != self.shape:
            grad = sum_to(grad, self.shape)
        return grad.astype(self.dtype, copy=False)

    def plus(
        self, total: tuple[Array, bool] | None, part: Array | Patch, owned: bool = False
    ) -> tuple[Array, bool]:
        """Return `total + part`. Totals are pairs of an array and whether it may be overwritten.

        A sum of float16 parts is float32, for the caller to round.
        """
        if total is not None and total[0].itemsize == 2:
            total = library().asarray(total[0], np.float32), True
        if isinstance(part, Patch):
            if total is None and (whole := self._rearranged(part)) is not None:
                return whole, True
            if total is None:
                total = self.zeros(np.float32 if self.dtype == np.float16 else None), True
            elif not (
                total[1] and total[0].strides == self.strides and total[0].dtype is self.dtype
            ):
                total = self.buffer(*total), True
            part.places.add(total[0], part.values)
            return total
        part = library().asarray(self.unbroadcast(part))
        if total is None:
            return part, owned
        if not total[1] and is_worth_sharing(part):
            return add.forward(total[0], part), True
        return library().asarray(np.add(total[0], part, out=total[0] if total[1] else None)), True

    def _rearranged(self, part: Patch) -> Array | None:
        """Return a large gradient from a view that shows each entry once, which needs no sum."""
        view, values = part
        if not (is_worth_sharing(values) and isinstance(view, Region)) or view.drops:
            return None
        if values.dtype != self.dtype or self.strides != dense_strides(self.shape, values.itemsize):
            return None
        whole = pool.empty(np, self.shape, self.dtype)
        copy_to(view.forward(whole), values)
        return whole


class ViewNode(Node):
    """The node of a view. It is never freed, since `w.T` may be reused in the next graph."""

    __slots__ = ()

    def __init__(self, owner: Any, data: Array, op: Op, base: Node, has_views: bool) -> None:
        Node.__init__(self, owner, data, op, ((0, base, ()),))
        if not has_views and not data.flags.c_contiguous:  # Then gaps need not be copied.
            self.strides = dense_strides(self.shape, data.itemsize)
