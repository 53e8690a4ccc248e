"""Per-sample gradients kept as the two factors of a product.

Sample b's gradient is `left[b].T @ right[b]`, summed over T terms. Its squared norm is then the
inner product of two Gram matrices of T by T, and a weighted sum over the samples is one product.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.autograd.node import Node
from fastgrad.autograd.regions import Region
from fastgrad.backend import Array, Shape
from fastgrad.backend.device import pool
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.groups.rescaling import LEAST_ROOT, norms
from fastgrad.backend.launch.products import matmul
from fastgrad.backend.layout.memory import dense_strides
from fastgrad.backend.sparse.partition import Partition
from fastgrad.per_sample.factor_rules import Factors
from fastgrad.per_sample.forms import Dense, PerSampleGrad, joint_norm, zero_dropped
from fastgrad.per_sample.outer_product import outer
from fastgrad.per_sample.sample_gather import SampleGather

CANCELLING = 0.01
"""A squared norm below this fraction of its terms' squared norms has lost too many digits."""

_FEW_TERMS = 64


class Source(NamedTuple):
    """One use of a parameter. `terms` raises if the values behind them have been overwritten."""

    terms: Callable[[], Factors]
    by_sample: SampleGather
    one_hot: bool
    xp: Any


class Pair(NamedTuple):
    """Factors gathered by sample, of shapes (samples, stack, T, m) and (samples, stack, T, n).

    A one-hot `left` holds row numbers instead, and its last axis has length 1.
    """

    left: Array
    right: Array

    @property
    def one_hot(self) -> bool:
        return bool(self.left.dtype.kind != "f")

    def merged(self) -> "Pair":
        """Return all the samples' terms as those of one."""
        return Pair(*(x.swapaxes(0, 1).reshape(1, x.shape[1], -1, x.shape[3]) for x in self))


def factored(
    terms: Factors, refetch: Callable[[], Factors], shape: Shape, batch: int
) -> PerSampleGrad:
    """Return the gradients that `terms` make: `Dense` if that is smaller, or else `Factored`.

    The latter does not hold `terms`, but calls `refetch` when it needs them.
    """
    left, right, ids = terms
    (*grid, stack, n), one_hot = right.shape, left.ndim < right.ndim
    by_sample = SampleGather(ids, tuple(grid), batch)
    source = Source(constant(terms), by_sample, one_hot, library_of(right))
    m = math.prod(shape) // (stack * n)
    length = by_sample.max_count
    if length > 1 and m * n <= length * (n + (1 if one_hot else m)):
        return Dense(Factored([source], (stack, m, n), shape).form(slice(None)))
    return Factored([source._replace(terms=refetch)], (stack, m, n), shape)


def _fetching_terms_once(method: Callable[..., Array]) -> Callable[..., Array]:
    """Fetch the terms once for a method of `Factored`, and not once for each chunk."""

    @functools.wraps(method)
    def held(grad: "Factored", *args: Any) -> Array:
        twin = object.__new__(Factored)
        sources = [Source(constant(source.terms()), *source[1:]) for source in grad.sources]
        vars(twin).update(vars(grad), sources=sources)
        return method(twin, *args)

    return held


class Factored(PerSampleGrad):
    """The sum over `sources`, whose products all have the shape `matrices`: (stack, m, n)."""

    def __init__(self, sources: Sequence[Source], matrices: Shape, shape: Shape) -> None:
        super().__init__(sources[0].by_sample.batch, shape, sources[0].xp)
        self.sources, self.matrices = sources, matrices
        self._length = length = sum(source.by_sample.max_count for source in sources)
        stack, m, n = matrices
        widest = 1 if all(source.one_hot for source in sources) else m
        self._cost = stack * length * (widest + n + 2 * length)
        self._by_gram = length <= 1 or 2 * length**2 <= m * n
        self._cancelling: list[int] = []  # Samples whose terms cancel, so are formed in full.

    def for_base(self, region: Region, base: Node) -> PerSampleGrad:
        # A reshape or a transpose of the whole base stays factored.
        flat = region.mask is None and not region.offset and self.size == math.prod(base.shape)
        flat = flat and base.strides == dense_strides(base.shape, region.itemsize)
        if flat and region.strides == dense_strides(self.shape, region.itemsize):
            return Factored(self.sources, self.matrices, base.shape)
        transposed = region.strides == base.strides[::-1] and self.shape == base.shape[::-1]
        if flat and transposed and (1, *self.shape) == self.matrices and not self._has_one_hot():
            return Factored(list(map(_swapped, self.sources)), (1, *base.shape), base.shape)
        return super().for_base(region, base)

    def _has_one_hot(self) -> bool:
        return any(source.one_hot for source in self.sources)

    def _pairs(self, samples: slice) -> list[Pair]:
        """Return those samples' terms: at most one pair that is one-hot, and one that is not."""
        kinds: dict[bool, list[Pair]] = {}
        for terms, by_sample, one_hot, _ in self.sources:
            left, right = (by_sample.gather(x, samples) for x in terms()[:2])
            left = left[..., None, None] if one_hot else _wide(left)
            pair = Pair(left.swapaxes(1, 2), _wide(right).swapaxes(1, 2))
            kinds.setdefault(one_hot, []).append(pair)
        return [_concatenated(pairs) for pairs in kinds.values()]

    def _product(self, pair: Pair) -> Array:
        (count, stack, length, n), m = pair.right.shape, self.matrices[1]
        if pair.one_hot:
            rows = pair.left.reshape(count, length) + m * self.xp.arange(count)[:, None]
            groups = LabelGroups(Partition(count * m, rows.reshape(-1)), rest=(n,))
            out = groups.reduce("sum", pair.right.reshape(count * length, n)).values
        else:
            out = outer(*(x.reshape(count * stack, length, x.shape[3]) for x in pair))
        return out.reshape(count, *self.shape)

    def form(self, samples: slice) -> Array:
        first, *others = map(self._product, self._pairs(samples))
        return sum(others, first)

    @_fetching_terms_once
    def norms(self) -> Array:
        if not self._by_gram:
            return super().norms()
        sizes = self.joined(lambda samples: self._norms(self._pairs(samples)), self._cost)
        if self._length > 1:
            self._cancelling[:] = np.flatnonzero(to_host(np.isnan(sizes))).tolist()
        for i in self._cancelling:
            sizes[i] = norms(self.rows(slice(i, i + 1)), (0, 1))
        return sizes

    def _norms(self, pairs: list[Pair]) -> Array:
        """Return the norms by Gram matrices, and NaN where those cannot be trusted."""
        root = joint_norm([_orthogonal_norms(pair) for pair in pairs])
        if self._length <= 1:
            return root
        own = root * root
        total, trace = np.zeros_like(own), np.zeros_like(own)
        for a, b in itertools.combinations_with_replacement(pairs, 2):
            products = _inner(a, b)
            total += products.sum((1, 2, 3)) * (1 if a is b else 2)
            trace += products.diagonal(0, 2, 3).sum((1, 2)) if a is b else 0
        # The trace shows whether the factors' own dtype had the range for their squares.
        slack = 1e-10 if all(x.dtype != np.float32 for pair in pairs for x in pair) else 1e-4
        sound = (total >= CANCELLING * own) & (np.abs(trace - own) <= slack * own)
        sound &= np.isfinite(total) & ((root > LEAST_ROOT) | (root == 0))
        return np.where(sound, np.sqrt(total), math.nan)

    @_fetching_terms_once
    def weighted_sum(self, weights: Array, kept: Array | None) -> Array:
        if not self._by_gram:
            return super().weighted_sum(weights, kept)
        rest = kept
        if self._cancelling:
            rest = self.xp.ones(self.batch, bool) if kept is None else kept.copy()
            rest[self.xp.asarray(self._cancelling)] = False
        total: Any = None
        for samples in self.chunks(self._cost // 4):
            for pair in self._pairs(samples):
                merged = _weighted(pair, weights[samples], rest, samples).merged()
                part = self._product(merged)[0, ...]
                total = part if total is None else total + part
        for one in (slice(i, i + 1) for i in self._cancelling):
            part = weights[one] @ zero_dropped(kept, one, self.rows(one))
            total = total + part.reshape(self.shape)
        return total

    @_fetching_terms_once
    def gram(self) -> Array:
        if not self._by_gram:
            return super().gram()
        out = self.xp.zeros((self.batch, self.batch))
        chunks = list(self.chunks(max(self._cost, 1024 * self._length)))
        for first, second in itertools.product(chunks, repeat=2):
            for a, b in itertools.product(self._pairs(first), self._pairs(second)):
                products = _inner(_double(a).merged(), _double(b).merged()).sum((0, 1))
                (rows, _, steps, _), (columns, _, others, _) = a.right.shape, b.right.shape
                out[first, second] += products.reshape(rows, steps, columns, others).sum((1, 3))
        return out

    @_fetching_terms_once
    def variance(self) -> Array:
        if all(source.one_hot for source in self.sources):
            return self._variance_of_rows_read()
        if self._length != 1 or len(self.sources) > 1:
            return super().variance()
        (pair,) = self._pairs(slice(None))
        if any(x.dtype == np.float64 for x in pair):  # The moments below need bits to spare.
            return super().variance()
        pair = _double(pair).merged()
        mean = self._product(pair)[0] / self.batch
        square = self._product(Pair(*map(np.square, pair)))[0] / self.batch
        return np.maximum(square - mean**2, 0)

    def _variance_of_rows_read(self) -> Array:
        """Return the variance for an embedding table, computing only the rows that were read."""
        (_, m, n), every = self.matrices, [source.terms() for source in self.sources]
        rows = np.unique(np.concatenate([terms.left.reshape(-1) for terms in every]))
        renumbered = [terms._replace(left=np.searchsorted(rows, terms.left)) for terms in every]
        pairs = zip(self.sources, renumbered, strict=True)
        sources = [source._replace(terms=constant(terms)) for source, terms in pairs]
        out = self.xp.zeros((m, n))
        out[rows] = PerSampleGrad.variance(Factored(sources, (1, len(rows), n), (len(rows), n)))
        return out.reshape(self.shape)


def constant(terms: Factors) -> Callable[[], Factors]:
    """Return a `Source.terms` that always gives these, with no check for overwritten values."""
    return lambda: terms


def _swapped(source: Source) -> Source:
    def terms() -> Factors:
        left, right, ids = source.terms()
        return Factors(right, left, ids)

    return source._replace(terms=terms)


def _concatenated(pairs: list[Pair]) -> Pair:
    if len(pairs) == 1:
        return pairs[0]
    return Pair(*(np.concatenate(x, 2) for x in zip(*pairs, strict=True)))


def _wide(x: Array) -> Array:
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)


def _double(pair: Pair) -> Pair:
    return Pair(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in pair))


def _orthogonal_norms(pair: Pair) -> Array:
    """Return the norm that each sample would have if its terms were orthogonal, in float64."""
    sizes = norms(pair.right, (3,))
    sizes = sizes if pair.one_hot else sizes * norms(pair.left, (3,))
    if sizes.size == len(sizes):
        return sizes.reshape(-1)
    if any(x.dtype == np.float64 for x in pair):
        return norms(sizes, (1, 2))
    return np.sqrt(np.square(sizes).sum((1, 2)))


def _inner(a: Pair, b: Pair) -> Array:
    """Return the inner products of each sample's terms in `a` with those in `b`, in float64."""
    if a.one_hot and b.one_hot:
        left = a.left == b.left.swapaxes(2, 3)
    elif a.one_hot:
        return _inner(b, a).swapaxes(2, 3)
    elif b.one_hot:
        left = np.take_along_axis(a.left, b.left.swapaxes(2, 3), 3)
    else:
        left = _dots(a.left, b.left)
    return np.multiply(left, _dots(a.right, b.right), dtype=np.float64)


def _dots(a: Array, b: Array) -> Array:
    """Return the inner products between the terms of two factors."""
    if a is not b or a.shape[2] > _FEW_TERMS or on_device(a):
        return matmul(a, b.swapaxes(2, 3))
    # NumPy would call BLAS's symmetric product, which takes twice as long on so few rows.
    return np.concatenate([matmul(half, b.swapaxes(2, 3)) for half in np.array_split(a, 2, 2)], 2)


def _weighted(pair: Pair, weights: Array, kept: Array | None, samples: slice) -> Pair:
    """Scale the narrower factor. A weight keeps its dtype, as it may be below float32's range."""
    factors = [zero_dropped(kept, samples, x) for x in pair]
    i = int(pair.one_hot or pair.right.shape[3] < pair.left.shape[3])
    scaled = pool.empty(library_of(weights), factors[i].shape, factors[i].dtype)
    factors[i] = np.multiply(factors[i], weights[:, None, None, None], out=scaled)
    return Pair(*factors)
