"""The forms in which one parameter's per-sample gradients are kept until they are asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.graph import Node
from fastgrad.autograd.regions import Region
from fastgrad.backend import Array
from fastgrad.backend.choice import library
from fastgrad.backend.memory import Shape
from fastgrad.backend.outer import outer
from fastgrad.backend.reduce import reduce_all

_CHUNK = 1 << 22  # The most entries that are formed at once for a norm or a sum.


class Share:
    """B gradients of one shape.

    Norms and sums form them a few samples at a time, which is always right. A subclass that knows
    a shortcut takes it for both, so that a clipped sum is made of what was measured.
    """

    def __init__(self, batch: int, shape: Shape) -> None:
        self.batch, self.shape = batch, shape

    def form(self, samples: slice) -> Array:
        """Return those samples' gradients, in new memory."""
        raise NotImplementedError

    def squares(self) -> Array:
        """Return each sample's squared norm, in float64."""
        return np.concatenate([_row_squares(self.form(samples)) for samples in self._chunks()])

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        """Return the sum over the samples, or over the `kept` ones, with float64 `weights`."""
        total = 0
        for samples in self._chunks():
            formed = _select(self.form(samples), None if kept is None else kept[samples])
            total += weights[samples] @ formed.reshape(len(formed), math.prod(self.shape))
        return np.reshape(total, self.shape)

    def _chunks(self) -> Iterator[slice]:
        size = max(_CHUNK // max(math.prod(self.shape), 1), 1)
        return (slice(start, start + size) for start in range(0, max(self.batch, 1), size))


class Dense(Share):
    """The gradients themselves."""

    def __init__(self, values: Array) -> None:
        super().__init__(len(values), values.shape[1:])
        self._values = values

    def form(self, samples: slice) -> Array:
        return self._values[samples].copy()


class Factored(Share):
    """Sample b's gradient is `left[b].T @ right[b]`. `factors` raises if they were overwritten."""

    def __init__(self, factors: Callable[[], tuple[Array, Array]], shape: Shape) -> None:
        left, _ = factors()
        super().__init__(len(left), shape)
        self._factors = factors
        # A sum of several outer products can cancel, which the factors' norms do not show.
        self._rank_one = left.shape[1] == 1

    def form(self, samples: slice) -> Array:
        left, right = (factor[samples] for factor in self._factors())
        return outer(left, right).reshape(len(left), *self.shape)

    def squares(self) -> Array:
        if not self._rank_one:
            return super().squares()
        left, right = self._factors()
        return _row_squares(left) * _row_squares(right)

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        if not self._rank_one:
            return super().weighted_sum(weights, kept)
        left, right = (_select(factor[:, 0], kept) for factor in self._factors())
        # The weights stay in float64, as the one for a huge gradient may be below float32's range.
        scaled = library().empty(left.shape, np.promote_types(left.dtype, np.float32))
        return (np.multiply(left, weights[:, None], out=scaled).T @ right).reshape(self.shape)


class OwnSlices(Share):
    """Each sample reads only its own position along `axis`, so one gradient holds them all."""

    def __init__(self, grad: Array, axis: int) -> None:
        super().__init__(grad.shape[axis], grad.shape)
        self._grad = grad
        self._owners = library().arange(self.batch).reshape(-1, *[1] * (grad.ndim - axis - 1))

    def form(self, samples: slice) -> Array:
        wanted = library().arange(self.batch)[samples].reshape(-1, *[1] * len(self.shape))
        return np.where(self._owners == wanted, self._grad, 0)


class ThroughView(Share):
    """The gradients of a view, as gradients of its base."""

    def __init__(self, share: Share, region: Region, base: Node) -> None:
        super().__init__(share.batch, base.shape)
        self._share, self._region, self._base = share, region, base
        self._one_to_one = region.distinct_shape == region.shape

    def _placed(self, grad: Array) -> Array:
        whole = self._base.zeros()
        self._region.add(whole, grad)
        return whole

    def form(self, samples: slice) -> Array:
        return np.stack([self._placed(grad) for grad in self._share.form(samples)])

    def squares(self) -> Array:
        return self._share.squares() if self._one_to_one else super().squares()

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        if not self._one_to_one:
            return super().weighted_sum(weights, kept)
        return self._placed(self._share.weighted_sum(weights, kept))


class OnlyValid(Share):
    """Zero for the samples whose loss is hidden, even where their gradient is not finite."""

    def __init__(self, share: Share, valid: Array) -> None:
        super().__init__(share.batch, share.shape)
        self._share, self._valid = share, valid

    def form(self, samples: slice) -> Array:
        return _select(self._share.form(samples), self._valid[samples])

    def squares(self) -> Array:
        return _select(self._share.squares(), self._valid)

    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        return self._share.weighted_sum(
            weights, self._valid if kept is None else kept & self._valid
        )


class Total(Share):
    """The sum over a parameter's uses, of which there may be none."""

    def __init__(
        self, uses: Sequence[Share], batch: int, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(batch, shape)
        self._uses, self._dtype = uses, dtype

    def form(self, samples: slice) -> Array:
        total = library().zeros((len(range(self.batch)[samples]), *self.shape), self._dtype)
        for use in self._uses:
            total += use.form(samples)
        return total


def _row_squares(rows: Array) -> Array:
    return reduce_all("sum_squares", rows, tuple(range(1, rows.ndim)))


def _select(rows: Array, kept: Array | None) -> Array:
    """Zero the dropped samples by selection, since a zero weight would let their NaN through."""
    return rows if kept is None else np.where(kept.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
