"""Elementwise operations on sparse tensors: choose a pattern, and look the operands up on it.

The result's pattern is the union of those of some sparse operands, its "hosts".
"""

import functools
import itertools
from typing import Any

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.backend import Array, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import SCALAR_TYPES
from fastgrad.backend.device.choice import library
from fastgrad.backend.layout.memory import compact
from fastgrad.backend.sparse.pattern import Pattern
from fastgrad.ops import ufuncs as ops
from fastgrad.ops.elementwise import Elementwise, where
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import (
    apply,
    is_masked,
    is_recorded,
    is_sparse,
    masks_differ,
    own_tensor,
    require_equal_masks,
    run,
)
from fastgrad.tensor.layouts.lookup import at, pattern_of, placed, to_dense
from fastgrad.tensor.layouts.movement import broadcast_to

_PRODUCTS = (ops.multiply, ops.logical_and, ops.bitwise_and)

# Where these keep a sparse operand's zeros, they give the other operand no gradient there.
_SCALINGS = (*_PRODUCTS, ops.divide, ops.power)


def elementwise(op: Elementwise, operands: list[Any]) -> Tensor:
    """Apply `op` to operands of which at least one is sparse."""
    operands = [x if type(x) in SCALAR_TYPES else own_tensor(x) for x in operands]
    tensors = [x for x in operands if type(x) not in SCALAR_TYPES]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    masked = list(filter(is_masked, tensors))
    if op.needs_equal_masks and not mode.intersecting:
        for a, b in itertools.combinations(masked, 2):
            if a.shape == b.shape:
                _require_equal_masks(a, b)
    if masked:
        hosts = _hosts(op, operands, shape)
    else:
        hosts = _plain_hosts(op, tensors, shape) if _stays_sparse(op, operands, shape) else []
    if not hosts:
        return apply(op, *(to_dense(x) if is_sparse(x) else x for x in operands))
    patterns = (pattern_of(broadcast_to(host, shape)) for host in hosts)
    pattern = functools.reduce(Pattern.union, patterns)
    listed = (x if type(x) in SCALAR_TYPES else at(x, pattern) for x in operands)
    return placed(run(op, *listed), pattern, hosts[0].layout)


def _hosts(op: Elementwise, operands: list[Any], shape: Shape) -> list[Tensor]:
    """Return the hosts of a masked result, which is hidden elsewhere; none if it must be dense."""
    bounding = [is_masked(x) and is_sparse(x) for x in operands]
    if op is where and not bounding[0]:
        return operands[1:] if all(bounding[1:]) else []
    candidates = operands[:1] if op is where else list(itertools.compress(operands, bounding))
    return sorted(candidates, key=lambda x: x.shape != shape)[:1]


def _plain_hosts(op: Elementwise, tensors: list[Tensor], shape: Shape) -> list[Tensor]:
    """Return an unmasked result's hosts: the sparse operands, except a finite broadcast factor."""
    hosts = sorted(filter(is_sparse, tensors), key=lambda x: x.shape != shape)
    stretches = len(hosts) == 2 and hosts[0].shape == shape != hosts[1].shape
    if stretches and op in _PRODUCTS and np.isfinite(hosts[1]._array).all():
        return hosts[:1]
    return hosts


def _stays_sparse(op: Elementwise, operands: list[Any], shape: Shape) -> bool:
    """Return whether an unmasked result is sparse, which needs `op` to keep absent entries at 0.

    If it does not, this raises, unless a dense operand already has the result's shape.
    """
    dense = [x for x in operands if type(x) not in SCALAR_TYPES and not is_sparse(x)]
    may_be_dense = any(x.shape == shape for x in dense)
    tracked = is_recorded(*dense)
    if op not in _SCALINGS and may_be_dense:
        return False

    def refuse() -> None:
        raise TypeError(
            f"{op.name} would give the entries that this sparse tensor leaves out a value other "
            "than 0, or a gradient. Use to_dense(), or masked_tensor(sparse) to hide them."
        )

    with np.errstate(all="ignore"):
        background = op.forward(*map(_background, operands))
    keeps_zeros = (background == 0).all()
    if may_be_dense:
        return bool(keeps_zeros)
    if tracked and op not in _SCALINGS and background.dtype.kind == "f":
        refuse()
    checks.require(keeps_zeros, refuse)
    return True


def _background(x: Any) -> Array:
    """Return what an operand holds where no sparse one stores anything."""
    if type(x) in SCALAR_TYPES:
        return x
    return library().zeros(1, x.dtype) if is_sparse(x) else compact(x._array)


def _require_equal_masks(a: Any, b: Any) -> None:
    a, b = (a, b) if is_sparse(a) else (b, a)
    if a._pattern is b._pattern:
        require_equal_masks(a._valid, b._valid)
        return
    own, listed = a._valid, at(b.get_mask(), a._pattern)._array
    once = compact(b._valid)
    theirs = np.count_nonzero(once) * (b._valid.size // max(once.size, 1))
    alike = (own == listed).all() & (np.count_nonzero(own) == theirs)
    checks.require(alike, masks_differ)
