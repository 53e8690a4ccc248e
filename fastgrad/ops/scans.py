"""Softmax and running sums and products: operations within groups that keep shape and mask."""

from typing import Literal

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device import portable
from fastgrad.backend.groups.dense import Groups
from fastgrad.backend.launch.scan import cumsum
from fastgrad.backend.layout.masks import mask_and
from fastgrad.kernels.reference.statistics import running_product
from fastgrad.ops.base import OUT
from fastgrad.ops.reductions import OverGroups


class Scan(OverGroups):
    """An operation with one output for each entry, which depends on other entries of its group."""

    def reach(self, kept: Array) -> Array:
        """Return the entries that some `kept` output depends on, ignoring the mask."""
        raise NotImplementedError

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        valid = self.groups.valid
        return valid if kept is None or kept is valid else mask_and(valid, self.reach(kept))


class Softmax(Scan):
    fresh = True

    def __init__(self, log: bool, groups: Groups) -> None:
        super().__init__(groups)
        self.log, self.name = log, "log_softmax" if log else "softmax"

    def forward(self, x: Array) -> Array:
        return self.groups.softmax(x, self.log, 0)

    def saves(self, index: int) -> tuple[int, ...]:
        return (OUT,)

    def reach(self, kept: Array) -> Array:
        return self.groups.spread(self.groups.under(None).reduce("any", kept).values)

    def group_vjp(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        return groups.softmax_gradient(saved[0], grad, self.log)


class Cumulative(Scan):
    """The running sum or product."""

    def __init__(self, name: Literal["cumsum", "cumprod"], groups: Groups) -> None:
        super().__init__(groups)
        self.name, self.identity = name, int(name == "cumprod")

    def forward(self, x: Array) -> Array:
        def accumulate(rows: Array) -> Array:
            if rows.dtype == np.float16:
                return accumulate(rows.astype(np.float64)).astype(rows.dtype)
            return cumsum(rows) if self.name == "cumsum" else portable.cumprod(rows)

        values = self.groups.filled(x, self.identity)
        return self.groups.rowwise(accumulate, values, pad=self.identity)

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,) if self.name == "cumprod" else ()

    def reach(self, kept: Array) -> Array:
        return self.groups.rowwise(_sum_from_end, kept) > 0

    def group_vjp(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        grad = grad.astype(np.promote_types(grad.dtype, np.float32), copy=False)
        if not saved:
            return groups.filled(groups.rowwise(_sum_from_end, grad), 0)
        factors = groups.filled(saved[0], 1).astype(grad.dtype, copy=False)
        return groups.filled(groups.rowwise(cumprod_gradient, grad, factors), 0)


def _sum_from_end(rows: Array) -> Array:
    return cumsum(rows, reverse=True)


def _product_before(rows: Array) -> Array:
    return portable.cumprod(np.concatenate([np.ones_like(rows[..., :1]), rows[..., :-1]], -1))


def product_of_others(rows: Array, values: Array | None = None) -> Array:
    """Return the gradient of the product along the last axis, with no division.

    For a tensor, `values` is its bare array. The factors are scaled so that no part overflows.
    """
    powers = running_product(rows if values is None else values)[1].astype(np.int64)
    steps = powers - np.concatenate([np.zeros_like(powers[..., :1]), powers[..., :-1]], -1)
    dtype, rows = rows.dtype, _scaled(rows.astype(np.float64), -steps)
    others = _product_before(rows) * _product_before(rows[..., ::-1])[..., ::-1]
    return _scaled(others, powers[..., -1:] - steps).astype(dtype, copy=False)


def _scaled(x: Array, powers: Array) -> Array:
    """Return `x * 2**powers`, by two factors that are each in range."""
    powers = np.clip(powers, -2044, 2046).astype(np.int32)
    one, half = np.ones_like(powers, np.float64), powers // 2
    return x * np.ldexp(one, half) * np.ldexp(one, powers - half)


def cumprod_gradient(grad: Array, x: Array) -> Array:
    """Return the gradient of the running product along the last axis."""
    # Entry i gets prod(x[:i]) * s[i], where s[i] = grad[i] + x[i + 1] * s[i + 1]. Solving that by
    # doubling takes log(n) passes and no division, so zeros and underflow do no harm.
    x, total = x.T.astype(np.float64), grad.T.astype(np.float64)
    link, reach = x[1:], 1
    while reach < len(x):
        total = np.concatenate([total[:-reach] + _times(link, total[reach:]), total[-reach:]])
        link, reach = _times(link[:-reach], link[reach:]), 2 * reach
    return _times(_product_before(x.T), total.T)


def _times(a: Array, b: Array) -> Array:
    """Multiply, with `0 * inf` as 0: the infinity is a partial product that overflowed."""
    return np.where(((a == 0) & np.isinf(b)) | (np.isinf(a) & (b == 0)), 0, a * b)
