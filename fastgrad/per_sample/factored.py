"""Per-sample gradients kept as the two factors of a product.

Sample b's gradient is `left[b].T @ right[b]`, summed over T terms. Its squared norm is then the
inner product of two Gram matrices of T by T, and a weighted sum over the samples is one product.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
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
from fastgrad.per_sample import forms
from fastgrad.per_sample.factor_rules import Factors
from fastgrad.per_sample.forms import (
    Dense,
    Grouped,
    PerSampleGrad,
    ThroughView,
    joint_norm,
    zero_dropped,
)
from fastgrad.per_sample.outer_product import outer
from fastgrad.per_sample.sample_gather import SampleGather
from fastgrad.per_sample.sketch import Hash, Sketch, convolved

CANCELLING = 0.01
"""A squared norm below this fraction of its terms' squared norms has lost too many digits."""

_FEW_TERMS = 64
_WRITE = 64  # Multiplications in a product that take as long as writing or sketching one entry.
_TRANSFORM = 6  # Entries that are sketched in the time that a convolution takes for one bucket.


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
    length = by_sample.max_count if by_sample.is_even else by_sample.counts.sum() / max(batch, 1)
    if length > 1 and m * n <= length * (n + (1 if one_hot else m)):
        return Dense(Factored([source], (stack, m, n), shape).unpadded().form(slice(None)))
    return Factored([source._replace(terms=refetch)], (stack, m, n), shape)


def _fetching_terms_once(method: Callable[..., Array]) -> Callable[..., Array]:
    """Fetch the terms once for a method of `Factored`, and not once for each chunk."""

    @functools.wraps(method)
    def held(grad: "Factored", *args: Any) -> Array:
        return method(grad._fetched(), *args)

    return held


class Factored(PerSampleGrad):
    """The sum over `sources`, whose products all have the shape `matrices`: (stack, m, n)."""

    def __init__(self, sources: Sequence[Source], matrices: Shape, shape: Shape) -> None:
        super().__init__(sources[0].by_sample.batch, shape, sources[0].xp)
        self.sources, self.matrices = sources, matrices
        self._length = length = sum(source.by_sample.max_count for source in sources)
        stack, m, n = matrices
        widest = 1 if all(source.one_hot for source in sources) else m
        self._width = stack * (widest + n)  # Of one term.
        self._cost = length * (self._width + 2 * stack * length)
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
        return ThroughView(self.unpadded(), region, base)

    def unpadded(self) -> PerSampleGrad:
        """Return the same gradients, in groups of like length if padding would cost much.

        Samples are gathered as one array, so the longest would set the cost of all the others.
        """
        if self._length <= 1 or all(source.by_sample.is_even for source in self.sources):
            return self
        counts: Any = sum(source.by_sample.counts for source in self.sources)

        def is_wasteful(samples: Array, length: int) -> bool:
            terms = int(counts[samples].sum())
            padding = len(samples) * length - terms
            return 2 * padding > terms and padding * self._width > forms.CHUNK // 16

        rest, groups = np.arange(self.batch), []
        if not is_wasteful(rest, self._length):
            return self
        kinds = ([s for s in self.sources if s.one_hot == one_hot] for one_hot in (False, True))
        sources = [_joined(kind) for kind in kinds if kind]
        while len(rest):
            longest = int(counts[rest].max())
            is_taken = 2 * counts[rest] > (longest if is_wasteful(rest, longest) else -1)
            samples, rest = rest[is_taken], rest[~is_taken]
            own = [source._replace(by_sample=source.by_sample.only(samples)) for source in sources]
            groups.append((samples, Factored(own, self.matrices, self.shape)))
        return Grouped(groups)

    def _fetched(self) -> "Factored":
        """Return a twin that holds the terms."""
        twin = object.__new__(Factored)
        sources = [Source(constant(source.terms()), *source[1:]) for source in self.sources]
        vars(twin).update(vars(self), sources=sources)
        return twin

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
        return _summed(map(self._product, self._pairs(samples)))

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

    def gram(self, other: PerSampleGrad) -> Array:
        ours = self._fetched()
        if not isinstance(other, Factored):
            return PerSampleGrad.gram(ours, other)
        theirs = ours if other is self else other._fetched()
        by_terms = other.matrices == self.matrices and self._is_gram_quicker_by_terms(other)
        return ours._gram_by_terms(theirs) if by_terms else PerSampleGrad.gram(ours, theirs)

    def _gram_by_terms(self, other: "Factored") -> Array:
        out = self.xp.zeros((self.batch, other.batch))
        chunks = (grad.chunks(max(grad._cost, 1024 * grad._length)) for grad in (self, other))
        for first, second in itertools.product(*chunks):
            for a, b in itertools.product(self._pairs(first), other._pairs(second)):
                products = _inner(_double(a).merged(), _double(b).merged())[0]
                (rows, stack, steps, _), (columns, _, others, _) = a.right.shape, b.right.shape
                products = products.reshape(stack, rows, steps, columns, others)
                out[first, second] += products.sum((0, 2, 4))
        return out

    def _is_gram_quicker_by_terms(self, other: "Factored") -> bool:
        """Compare the products of all pairs of terms with those of the formed gradients."""
        ours, theirs = self.batch * self._length, other.batch * other._length
        by_terms = ours * theirs * (min(self._width, other._width) + _WRITE * self.matrices[0])
        forming = ours + theirs + _WRITE * (self.batch + other.batch)
        return by_terms <= (forming + self.batch * other.batch) * self.size

    @_fetching_terms_once
    def project(self, sketch: Sketch) -> Array:
        (stack, m, n), dim = self.matrices, sketch.dim
        if (split := sketch.split(n)) is None:
            return super().project(sketch)
        rows, columns = split
        # For long samples or small matrices, forming each takes less than the transforms.
        transforms = _TRANSFORM * self._length * stack * dim
        by_terms = transforms <= self.size * (1 + self._length / _WRITE)

        def of_pair(pair: Pair) -> Array:
            count, _, length, _ = pair.right.shape
            if not length:
                return self.xp.zeros((count, dim), pair.right.dtype)
            if pair.one_hot:
                ids = self.xp.arange(count).repeat(length * n)
                hashed = rows.at(pair.left.reshape(-1)).outer(columns)
                return hashed.of_entries(pair.right.reshape(-1), ids, count)
            if not by_terms:
                return sketch.entries.of_rows(self._product(pair).reshape(count, self.size))
            return _summed(
                convolved(
                    _sketched(pair.left[:, i], rows.at(slice(i * m, (i + 1) * m))),
                    _sketched(pair.right[:, i], columns),
                )
                for i in range(stack)
            )

        cost = self._length * (self._width + dim if by_terms else self._width) + dim
        cost += 0 if by_terms or all(source.one_hot for source in self.sources) else self.size
        return self.joined(lambda samples: _summed(map(of_pair, self._pairs(samples))), cost)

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


def _joined(sources: list[Source]) -> Source:
    """Return one source with the terms of all of these, of which all or none are one-hot."""
    if len(sources) == 1:
        return sources[0]
    grids = [source.by_sample.grid for source in sources]
    ids = np.concatenate([np.broadcast_to(s.by_sample.ids, s.by_sample.grid).flat for s in sources])

    def terms() -> Factors:
        flat = [
            [x.reshape(math.prod(grid), *x.shape[len(grid) :]) for x in source.terms()[:2]]
            for source, grid in zip(sources, grids, strict=True)
        ]
        left, right = map(np.concatenate, zip(*flat, strict=True))
        return Factors(left, right, ids)

    by_sample = SampleGather(ids, ids.shape, sources[0].by_sample.batch)
    return sources[0]._replace(terms=terms, by_sample=by_sample)


def _summed(parts: Iterable[Array]) -> Array:
    """Return the sum of new arrays, which it may overwrite."""
    return functools.reduce(lambda a, b: np.add(a, b, out=a if a.dtype == b.dtype else None), parts)


def _sketched(factor: Array, hashed: Hash) -> Array:
    """Return the sketch of each term of a factor of shape (samples, T, n)."""
    count, length, n = factor.shape
    return hashed.of_rows(factor.reshape(count * length, n)).reshape(count, length, hashed.dim)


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
