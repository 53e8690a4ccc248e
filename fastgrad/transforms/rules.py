"""The operations that can be differentiated again: those that need only be listed, and products."""

from typing import Any

from fastgrad.backend import Array, Shape
from fastgrad.ops.base import Op
from fastgrad.ops.convolution import Convolve
from fastgrad.ops.determinants import Cofactors, Determinant, LogDeterminant
from fastgrad.ops.elementwise import Elementwise
from fastgrad.ops.embedding import Embedding
from fastgrad.ops.linalg import Cholesky, Inverse, OfMatrices, Selective
from fastgrad.ops.movement import Concatenate, Movement, Stack
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.ops.products import Einsum, Linear, Matmul
from fastgrad.ops.rearranging import BinSums
from fastgrad.ops.series.base import Recurrence
from fastgrad.ops.singular import SingularValues
from fastgrad.ops.sparse import ZerosLeftOut
from fastgrad.ops.windows import Pool
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import evaluate
from fastgrad.transforms.vjp import Adjoint, Step, as_adjoint, as_written, differentiable_vjp, only

differentiable_vjp.register(
    Elementwise | Concatenate | Stack | Inverse | LogDeterminant | Determinant | Recurrence,
    as_written,
)
differentiable_vjp.register(
    Adjoint | Movement | BinSums | Embedding | Pool | ZerosLeftOut, as_adjoint
)


@differentiable_vjp.register
def _(op: Product, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    if step.position == op.bias:
        return grad
    others = zip(op.saves(step.position), saved, strict=True)
    cleaned = [only(op.reads(i, step.kept, other.shape), other) for i, other in others]
    op = op.product if isinstance(op, Skipping) else op
    takes_tensors = isinstance(op, Matmul | Linear | Einsum | Convolve)
    return (as_written if takes_tensors else as_adjoint)(op, step, grad, *cleaned)


@differentiable_vjp.register
def _(op: Selective, step: Step, grad: Tensor, *saved: Tensor) -> Tensor:
    return op.selective_vjp(step.position, grad, step.kept, *saved)


@differentiable_vjp.register
def _(op: Cholesky, step: Step, grad: Tensor, factor: Tensor) -> Tensor:
    return op.unblocked_vjp(grad, factor)


@differentiable_vjp.register
def _(op: SingularValues, step: Step, grad: Tensor, a: Any) -> Any:
    constant = None if grad.requires_grad else grad._array
    return op.selective_vjp(0, grad, step.kept, a, constant=constant)


class _DeterminantHessian(OfMatrices):
    """Multiplies input 0 by the Hessian of the determinant at input 1, which is symmetric."""

    name = "linalg.det"

    def forward(self, grad: Array, a: Array) -> Array:
        return Cofactors().vjp(0, grad, a.shape, a)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1,)

    def vjp(self, index: int, grad: Any, shape: Shape, a: Any) -> Any:
        if index:
            raise NotImplementedError("linalg.det can be differentiated only twice; use slogdet.")
        return evaluate(self, grad, a) if isinstance(grad, Tensor) else self.forward(grad, a)


@differentiable_vjp.register(Cofactors | _DeterminantHessian)
def _(op: Op, step: Step, grad: Tensor, a: Tensor) -> Tensor:
    return as_written(_DeterminantHessian(), step, grad, a)
