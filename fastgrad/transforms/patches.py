"""`differentiable_vjp` for views, indexing and writes, at the cost of only the entries they touch.

As in the walk on arrays, their gradients are updated in place. Each update is one node, so that a
loop which reads or fills n rows has second derivatives, and forward ones, in O(n).
"""

from typing import Any, NamedTuple, cast

from fastgrad.autograd.node import Node
from fastgrad.autograd.regions import Region
from fastgrad.autograd.writes import Overwrite, assign
from fastgrad.backend import Array, Shape
from fastgrad.ops.base import Op, Patch
from fastgrad.ops.indexing import Selection
from fastgrad.ops.sparse import Pick
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import recorded
from fastgrad.transforms.vjp import Step, differentiable_vjp, only


class TensorPatch(NamedTuple):
    """A `Patch` with a history: a gradient that is `values` where `reader` reads, and else zero."""

    reader: Op
    values: Tensor

    def added_to(self, node: Node, total: Tensor | None, owned: bool) -> Tensor:
        """Return the sum with `node`'s gradient so far, in whose memory if that is `owned`."""
        patch = self.reader.vjp(0, self.values._array, node.shape)
        data, _ = node.plus(None if total is None else (total._array, owned), patch)
        return recorded(AddPatch(self.reader), (self.values, total), data)


class AddPatch(Op):
    """Adds input 0 to the entries of input 1 that `reader` reads."""

    consumes_grad = drops = True

    def __init__(self, reader: Op) -> None:
        self.reader, self.name = reader, reader.name

    def vjp(self, index: int, grad: Array, shape: Shape) -> Array:
        return grad if index else self.reader.forward(grad).copy("K")

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array:
        return self.vjp(index, cast(Array, kept), shape)


class ReadWritten(Op):
    """Reads the entries that a write replaces. It is the `Scatterer` of its own gradient."""

    drops = True

    def __init__(self, write: Overwrite) -> None:
        self.write, self.name = write, write.name

    def forward(self, base: Array) -> Array:
        return self.write.vjp(1, base, ())

    def vjp(self, index: int, grad: Array, shape: Shape) -> Patch:
        return Patch(self, grad)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Patch:
        return Patch(self, cast(Array, kept))

    def add(self, array: Array, values: Any) -> None:
        assign(self.write.region.forward(array), self.write.entries, self.forward(array) + values)

    def mark(self, mask: Array, kept: Array | None) -> None:
        self.add(mask, True if kept is None else kept)


@differentiable_vjp.register
def _(op: Region, step: Step, grad: Tensor) -> Tensor | TensorPatch:
    grad = only(op.mask, grad)
    return grad if op.whole else TensorPatch(op, grad)


@differentiable_vjp.register(Selection | Pick | ReadWritten)
def _(op: Op, step: Step, grad: Tensor) -> TensorPatch:
    return TensorPatch(op, grad)


@differentiable_vjp.register
def _(op: AddPatch, step: Step, grad: Tensor) -> Tensor:
    return grad if step.position else recorded(op.reader, (grad,), op.vjp(0, grad._array, ()))


@differentiable_vjp.register
def _(op: Overwrite, step: Step, grad: Tensor) -> Tensor:
    # The base's gradient has the region erased, which is a write too.
    recorded_as = ReadWritten(op) if step.position else op
    return recorded(recorded_as, (grad,), op.vjp(step.position, grad._array, ()))
