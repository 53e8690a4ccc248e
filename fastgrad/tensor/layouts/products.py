"""Matrix products with a sparse operand or a sparse result. Absent entries make no terms."""

import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.groups.sparse import SparseGroups
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern, checked_shape
from fastgrad.ops.elementwise import cast
from fastgrad.ops.multilinear import Product, Skipping
from fastgrad.ops.sparse_products import SampledProduct, SparseProduct
from fastgrad.ops.ufuncs import multiply
from fastgrad.tensor.core import Tensor, with_layout
from fastgrad.tensor.dispatch import evaluate, is_masked, is_sparse, run, summarized, zero_filled
from fastgrad.tensor.layouts.lookup import pattern_of, picked
from fastgrad.tensor.layouts.movement import broadcast_to, entries_of


def skipping(product: Product, a: Tensor, b: Tensor) -> Tensor:
    """Return the values of a product, without the terms that have a hidden factor."""
    return evaluate(Skipping(product, (a._valid, b._valid)), zero_filled(a), zero_filled(b))


def has_terms(product: Product, a: Tensor, b: Tensor) -> Array:
    """Return which results of a product have a term whose factors are both valid."""
    ones = (broadcast_mask(x._valid, x._array.shape).astype(np.float32) for x in (a, b))
    return product.forward(*ones) > 0


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, for shapes that fit."""
    if a.ndim == 1:
        return matmul(a.reshape(1, len(a)), b).squeeze(-2 if b.ndim > 1 else -1).copy()
    if b.ndim == 1:
        return matmul(a, b.reshape(len(b), 1)).squeeze(-1).copy()
    if not is_sparse(a):
        return _times_dense(b, a.mT, transposed=True).mT.contiguous()
    if not is_sparse(b):
        return _times_dense(a, b, transposed=False)
    if is_masked(a) != is_masked(b):  # The plain one's zeros make valid terms.
        return matmul(a, b.to_dense()) if is_masked(a) else matmul(a.to_dense(), b)
    return _times_sparse(a, b)


def _times_dense(sparse: Tensor, dense: Tensor, transposed: bool) -> Tensor:
    stack = np.broadcast_shapes(sparse.shape[:-2], dense.shape[:-2])
    sparse = broadcast_to(sparse, stack + sparse.shape[-2:])
    pattern, (m, n) = pattern_of(sparse), sparse.shape[-2:]
    outer, inner = ((1, n), (m, 1)) if transposed else ((m, 1), (1, n))
    targets = pattern.by_operand(stack + outer)
    sources = pattern.by_operand(dense.shape[:-2] + inner)
    shape = (*stack, n if transposed else m, dense.shape[-1])
    product = SparseProduct(targets, sources, shape)
    if not (is_masked(sparse) or is_masked(dense)):
        return evaluate(product, sparse, dense)
    if not is_masked(sparse):
        valid = dense.count(-2, keepdims=True)._array > 0
    elif is_masked(dense):
        valid = has_terms(product, sparse, dense)
    else:
        valid = product.reached(sparse._valid)
    return with_layout(skipping(product, sparse, dense), broadcast_mask(valid, shape))


def _times_sparse(a: Tensor, b: Tensor) -> Tensor:
    """List every term, and add up those that fall on one place."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    left, right, n = pattern_of(a), pattern_of(b), b.shape[-1]
    shape, (*lead, row, column) = checked_shape((*a.shape[:-1], n)), range(a.ndim)
    firsts, seconds = entries_of(right.by((*lead, row)), left.by((*lead, column)).labels)
    terms = run(multiply, picked(a, firsts, unique=False), picked(b, seconds, unique=False))
    positions = left.by((*lead, row)).labels[firsts].astype(np.int64) * n
    places = Partition(math.prod(shape), positions + right.coordinates(column)[seconds])
    total, sums = summarized("sum", SparseGroups(places, terms._valid, shape, sparse=True), terms)
    values = evaluate(cast(terms.dtype, "C"), sums)
    layout = a.layout if a.ndim == 2 else "sparse_coo"
    return with_layout(values, total.valid if is_masked(a) else None, total.groups.pattern, layout)


def sampled(a: Any, b: Any, pattern: Pattern, valid: Array, layout: str) -> Tensor:
    """Return the product of strided operands at the places of `pattern`, which has its shape."""
    left = a.reshape(1, len(a)) if a.ndim == 1 else a
    right = b.reshape(1, len(b)) if b.ndim == 1 else b.mT
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape: Shape = (*stack, left.shape[-2], right.shape[-2])
    grid = pattern if shape == pattern.shape else Pattern.from_positions(shape, pattern.positions)
    product = SampledProduct(
        grid.by_operand((*left.shape[:-1], 1)), grid.by_operand((*right.shape[:-2], 1, shape[-1]))
    )
    if is_masked(a) or is_masked(b):
        valid = mask_and(valid, has_terms(product, left, right))
    return with_layout(skipping(product, left, right), valid, pattern, layout)
