"""What all products share: keeping dropped and hidden terms out of a sum."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import broadcast_mask, is_all_true, is_surely_full, mask_and
from fastgrad.ops.base import Op


class Product(Op):
    """An operation that is linear in each factor, as matmul is. A factor's vjp saves the others."""

    bias: int | None = None
    """The input, if any, that is added and not multiplied."""

    vjp: Callable[..., Array]

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None

    def cleaned(self, index: int, kept: Array | None, saved: Sequence[Array]) -> list[Array]:
        """Return the saved inputs with zeros where no kept output reads them, so NaN stays out."""
        inputs = zip(self.saves(index), saved, strict=True)
        return [_only(self.reads(i, kept, other.shape), other) for i, other in inputs]

    def paired(self, index: int, other: Array | None, shape: Shape) -> Array | None:
        """Return which entries of input `index` multiply a valid entry of the `other` mask."""
        return None

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        part = self.vjp(index, grad, shape, *self.cleaned(index, kept, saved))
        read = self.reads(index, kept, shape)
        return _only(read, part), read


def _only(mask: Array | None, values: Array) -> Array:
    return values if mask is None or is_surely_full(mask) else select(mask, values)


class Skipping(Product):
    """Wraps a product to skip terms that are hidden or dropped, where `0 * inf` would give NaN.

    `masks` are those of a product's two inputs, which must hold zeros in their hidden places.
    """

    drops = True

    def __init__(self, product: Product, masks: Sequence[Array | None] = ()) -> None:
        self.product, self.masks = product, dict(enumerate(masks))
        self.name, self.vjp = product.name, product.vjp

    def forward(self, a: Array, b: Array) -> Array:
        return _without_hidden_terms(self.product.forward, (a, b), list(self.masks.values()))

    def saves(self, index: int) -> tuple[int, ...]:
        return self.product.saves(index)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        paired = self.product.paired(index, self.masks.get(1 - index), shape)
        return mask_and(self.product.reads(index, kept, shape), paired)

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        part = _without_hidden_terms(
            lambda grad, *others: self.vjp(index, grad, shape, *others),
            (grad, *self.cleaned(index, kept, saved)),
            (kept, *map(self.masks.get, self.saves(index))),
        )
        return part, self.reads(index, kept, shape)


@np.errstate(all="ignore")
def _without_hidden_terms(
    product: Callable[..., Array], factors: Sequence[Array], masks: Sequence[Array | None]
) -> Array:
    out = product(*factors)
    if out.dtype.kind != "f" or all(map(is_all_true, masks)) or not np.isnan(out).any():
        return out

    # A hidden zero may have met a valid inf or NaN. So sum the finite terms, and count the others.
    def tally(flags: Iterable[Array]) -> Array:
        return product(*(flag.astype(np.float64) for flag in flags))

    valid = [broadcast_mask(mask, x.shape) for mask, x in zip(masks, factors, strict=True)]
    finite = [np.isfinite(x) & mask for mask, x in zip(valid, factors, strict=True)]
    signs = [(x > 0).astype(np.int8) - (x < 0) for x in factors]
    nonfinite = tally(valid) - tally(finite)
    net_sign = tally(signs) - tally(map(np.multiply, signs, finite))
    unbounded = np.where(np.abs(net_sign) == nonfinite, net_sign * math.inf, math.nan)
    of_finite = product(*map(select, finite, factors))
    return np.where(nonfinite == 0, of_finite, unbounded).astype(out.dtype)
