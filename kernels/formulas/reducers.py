"""The reducers: each kind of state, followed by the statistics and gradients that it gives."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ..expression import Expr, as_expr, call, fence, larger, where
from .elementary import scaled, split
from .folds import Block, Reduction, State

DType = np.dtype[Any]


class Statistic(NamedTuple):
    """A reduction that the kernels know by name."""

    value: Reduction
    vjp: Reduction | None
    dtype: Callable[[DType], DType]  # Of the result, given that of the entries.
    identity: float | None  # The result for no entries at all, if there is one.
    of_integers: Reduction | None  # Takes the place of `value` where the result is an integer.

    def reduction(self, result: DType) -> Reduction:
        """Return what computes the statistic in that dtype."""
        return self.of_integers if self.of_integers and result.kind != "f" else self.value


STATISTICS: dict[str, Statistic] = {}


def _real_dtype(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


def _wide_dtype(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def statistic(
    name: str,
    summarize: Callable[[Block], State],
    result: Callable[..., Expr],
    vjp: Callable[..., Expr] | None = None,
    *,
    dtype: Callable[[DType], DType] | type = _real_dtype,
    identity: float | None = None,
    of_integers: Reduction | None = None,
    degree: int | None = None,
    cost: int = 1,
) -> None:
    """Define a statistic on every backend and layout, by the parts that `Reduction` describes.

    `result(state, ddof)` is its value, and `vjp(state, ddof, grad, x)` is an entry's gradient.
    `dtype` is that of the result, or a function of the entries'; by default their float type.
    """
    STATISTICS[name] = Statistic(
        Reduction(name, summarize, result, degree=degree, cost=cost),
        vjp
        and Reduction(f"{name}_vjp", summarize, None, vjp, False, degree and degree - 1, cost + 2),
        (lambda _: np.dtype(dtype)) if isinstance(dtype, type) else dtype,
        identity,
        of_integers,
    )


def _real(x: Expr) -> Expr:
    return x.astype(_real_dtype(x.dtype))


def add_exactly(a: Any, b: Any) -> tuple[Any, Any]:
    """Return `a + b` and its rounding error (Knuth's two-sum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


class Sum(State):
    """A float64 sum that keeps the rounding errors of its merges."""

    total: Expr
    error: Expr

    degrees = 0, 2, 2  # It needs rescaling only as a sum of squares.

    @classmethod
    def of(cls, term: Callable[[Block], Expr]) -> Callable[[Block], Self]:
        return lambda block: cls(block.size(), block.sum(term(block)), as_expr(0, np.float64))

    def merge(self, other: Self) -> "Sum":
        total, error = add_exactly(self.total, other.total)
        return Sum(self.count + other.count, total, self.error + other.error + error)

    def value(self) -> Expr:
        """The error of an infinite total is NaN, and is left out."""
        return where(self.error == self.error, self.total + self.error, self.total)


def _exact(combine: str, identity: int) -> Reduction:
    """Return the sum or the product of integers, in int64, which wraps."""

    class Exact(State):
        total: Expr

        def merge(self, other: "Exact") -> "Exact":
            return Exact(self.count + other.count, getattr(np, combine)(self.total, other.total))

    def summarize(block: Block) -> Exact:
        term = where(block.valid, block.x, identity).astype(np.int64)
        return Exact(block.size(), block.fold(combine, term, identity))

    return Reduction(f"integer_{combine}", summarize, lambda s, _: s.total, cost=1 + identity)


def _norm_vjp(s: Sum, ddof: Expr, grad: Expr, x: Expr) -> Expr:
    return where(s.value() != 0, (x * (grad / np.sqrt(s.value()))).astype(x.dtype), 0)


_entries, _squares = Sum.of(lambda b: b.x), Sum.of(lambda b: b.x.astype(np.float64) ** 2)

# The gradients of the sum and the mean do not read the entries, and so need no reduction.
statistic(
    "sum",
    _entries,
    lambda s, _: s.value(),
    dtype=_wide_dtype,
    identity=0,
    of_integers=_exact("add", 0),
)
statistic("mean", _entries, lambda s, _: s.value() / s.count)
statistic("sum_squares", _squares, lambda s, _: s.value(), dtype=np.float64, identity=0, degree=2)
statistic("norm", _squares, lambda s, _: np.sqrt(s.value()), _norm_vjp, identity=0, degree=1)


def _is_far(x: Expr) -> Expr:
    size = abs(x.astype(np.float64))
    return ((size > 2.0**300) & (size < math.inf)) | ((size < 2.0**-190) & (size > 0))


# The finite entries that are so large or small that a sweep's squares may leave the range.
statistic(
    "count_far",
    Sum.of(lambda block: where(_is_far(block.x), np.float64(1), 0)),
    lambda state, ddof: state.value(),
    identity=0,
)


class Moments(State):
    """Sums of deviations from a centre near the mean, so that data far from zero loses nothing.

    The sums hold for any centre, so rough arithmetic is enough to place it. It has the entries'
    dtype, which makes every step exact if they are all equal, and their variance exactly 0.
    """

    centre: Expr
    drift: Expr  # The sum of the deviations.
    squares: Expr  # The sum of their squares,
    error: Expr  # and its rounding error.

    degrees = 0, 1, 1, 2, 2

    @classmethod
    def of(cls, block: Block) -> Self:
        x, count = _real(block.x), block.size()
        rough = block.fold("add", where(block.valid, x, 0) * 2.0**-10, 0)  # It cannot overflow.
        centre = rough / larger(count, 1).astype(x.dtype) * 2.0**10
        deviation = where(block.valid, x, centre).astype(np.float64) - centre
        drift, squares = (block.fold("add", term, 0) for term in (deviation, deviation**2))
        return cls(count, centre, drift, squares, as_expr(0, np.float64))

    def merge(self, other: Self) -> "Moments":
        count = self.count + other.count
        share = other.count.astype(np.float32) / larger(count, 1).astype(np.float32)
        gap = other.centre.astype(np.float64) - self.centre
        centre = (self.centre + gap * share).astype(self.centre.dtype)
        (drift, gain), (other_drift, other_gain) = self._about(centre), other._about(centre)
        squares, error = add_exactly(self.squares, other.squares + (gain + other_gain))
        return Moments(
            count, centre, drift + other_drift, squares, self.error + other.error + error
        )

    def _about(self, centre: Expr) -> tuple[Expr, Expr]:
        """Return the drift about another centre, and what the move adds to the squares."""
        move = centre.astype(np.float64) - self.centre
        drift = self.drift - self.count * move
        return drift, -move * (self.drift + drift)

    def spread(self) -> Expr:
        """Return the sum of squared deviations from the mean."""
        squares = Sum(self.count, self.squares, self.error).value()
        return larger(squares - self.drift * (self.drift / self.count), 0)

    def variance(self, ddof: Expr) -> Expr:
        return self.spread() / (self.count - ddof)

    def deviation(self, x: Expr, scale: Expr, defined: Expr) -> Expr:
        """Return `(x - mean) * scale` where that is `defined`, and else 0."""
        offset, is_wide = self.drift / self.count, x.dtype == np.float64
        deviation = x - self.centre - offset if is_wide else x - (self.centre + offset)
        return where(defined, (deviation * scale).astype(x.dtype), 0)


def _var_vjp(s: Moments, ddof: Expr, grad: Expr, x: Expr) -> Expr:
    return s.deviation(x, 2 * grad / (s.count - ddof), s.count > ddof)


def _std_vjp(s: Moments, ddof: Expr, grad: Expr, x: Expr) -> Expr:
    scale = grad / (np.sqrt(s.spread()) * np.sqrt(s.count - ddof))
    return s.deviation(x, scale, (s.count > ddof) & (s.spread() != 0))


statistic("var", Moments.of, lambda s, ddof: s.variance(ddof), _var_vjp, degree=2, cost=2)
statistic("std", Moments.of, lambda s, ddof: np.sqrt(s.variance(ddof)), _std_vjp, degree=1, cost=2)


def _beats(a: Expr, b: Expr, largest: bool) -> Expr:
    """Return whether `a` is more extreme than `b`. NaN is the most extreme of all."""
    return (b == b) & ~(a <= b if largest else a >= b)


def _holds(x: Expr, extreme: Expr) -> Expr:
    return (x == extreme) | (x != x)


def _extreme(block: Block, x: Expr, largest: bool) -> tuple[Expr, Expr]:
    """Return the extreme of the valid `x`, and each entry with the worst value for a hidden one."""
    is_float = x.dtype.kind == "f"
    ends = (-math.inf, math.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    x = fence(where(block.valid, x, ends[not largest]))
    best = block.fold("max" if largest else "min", x, ends[not largest])
    return where(block.tally(x != x) > 0, math.nan, best) if is_float else best, x


def _define_extreme(name: str, largest: bool) -> None:
    """Define the largest or the smallest entry, its gradient and its position."""

    class Extreme(State):
        best: Expr

        @classmethod
        def of(cls, block: Block) -> Self:
            return cls(block.size(), _extreme(block, block.x, largest)[0])

        def merge(self, other: Self) -> "Extreme":
            later = _beats(other.best, self.best, largest)
            return Extreme(self.count + other.count, where(later, other.best, self.best))

    class Ties(Extreme):
        ties: Expr  # How many entries hold it.

        @classmethod
        def of(cls, block: Block) -> Self:
            (best, x), count = _extreme(block, block.x, largest), block.size()
            is_worst = best == (-math.inf if largest else math.inf)  # Hidden entries hold it too.
            return cls(count, best, where(is_worst, count, block.tally(_holds(x, best))))

        def merge(self, other: Self) -> "Ties":
            pairs = (self, other), (other, self)
            own, others = (where(_beats(b.best, a.best, largest), 0, a.ties) for a, b in pairs)
            return Ties(**vars(super().merge(other)), ties=own + others)

    class First(Extreme):
        position: Expr  # Of the first entry that holds it.

        @classmethod
        def of(cls, block: Block) -> Self:
            best, count, far = _extreme(block, block.x, largest)[0], block.size(), 2**31 - 1
            # Two choices are quicker than one, whose conditions would have to be merged.
            ranks = where(block.valid, where(_holds(block.x, best), block.rank, far - 1), far)
            position = block.position(block.fold("min", ranks, far))
            return cls(count, best, where(count > 0, position, 2**63 - 1))

        def merge(self, other: Self) -> "First":
            earlier = ~_beats(self.best, other.best, largest) & (other.position < self.position)
            wins = _beats(other.best, self.best, largest) | earlier
            position = where(wins, other.position, self.position)
            return First(**vars(super().merge(other)), position=position)

    def vjp(s: Ties, ddof: Expr, grad: Expr, x: Expr) -> Expr:
        return where(_holds(x, s.best), (grad / s.ties).astype(x.dtype), 0)

    value = Reduction(name, Extreme.of, lambda s, _: s.best)
    gradient = Reduction(f"{name}_vjp", Ties.of, entries=vjp, cost=3)
    STATISTICS[name] = Statistic(value, gradient, lambda dtype: dtype, None, None)
    statistic(f"arg{name}", First.of, lambda s, _: s.position, dtype=np.int64, cost=2)


_define_extreme("max", largest=True)
_define_extreme("min", largest=False)


def _define_end(name: str, is_last: bool) -> None:
    """Define the position of the first or the last valid entry."""

    class End(State):
        position: Expr

        @classmethod
        def of(cls, block: Block) -> Self:
            way, far = ("max", -1) if is_last else ("min", 2**31 - 1)
            rank = block.fold(way, where(block.valid, block.rank, far), far)
            return cls(block.size(), block.position(rank))

        def merge(self, other: Self) -> "End":
            is_nearer = _beats(other.position, self.position, is_last)
            wins = (other.count > 0) & (is_nearer | (self.count == 0))
            return End(self.count + other.count, where(wins, other.position, self.position))

    statistic(name, End.of, lambda s, _: s.position, dtype=np.int64)


_define_end("argfirst", is_last=False)
_define_end("arglast", is_last=True)


class Nonzeros(State):
    nonzeros: Expr

    @classmethod
    def of(cls, block: Block) -> Self:
        return cls(block.size(), block.tally(fence(where(block.valid, block.x, 0)) != 0))

    def merge(self, other: Self) -> "Nonzeros":
        return Nonzeros(self.count + other.count, self.nonzeros + other.nonzeros)


statistic("all", Nonzeros.of, lambda s, _: s.nonzeros == s.count, dtype=bool, identity=True)
statistic("any", Nonzeros.of, lambda s, _: s.nonzeros > 0, dtype=bool, identity=False)


def _decay(x: Expr, peak: Expr) -> Expr:
    return call("decay", x - where(peak == -math.inf, 0, peak))


class Exponentials(State):
    peak: Expr  # The largest entry.
    total: Expr  # The sum of `exp(x - peak)`.

    @classmethod
    def of(cls, block: Block) -> Self:
        peak = _extreme(block, x := _real(block.x), largest=True)[0]
        return cls(block.size(), peak, block.sum(_decay(x, peak)))

    def merge(self, other: Self) -> "Exponentials":
        later = _beats(other.peak, self.peak, largest=True)
        peak, lower = where(later, other.peak, self.peak), where(later, self.peak, other.peak)
        scale = _decay(lower.astype(np.float64), peak)
        total = where(later, self.total * scale + other.total, self.total + other.total * scale)
        return Exponentials(self.count + other.count, peak, total)

    def logsumexp(self, ddof: Expr) -> Expr:
        return where(np.isfinite(self.peak), self.peak + np.log(self.total), self.peak)

    def softmax(self, x: Expr, scale: Any = 1) -> Expr:
        return call("decay", x - self.peak) * (scale / self.total).astype(x.dtype)


statistic(
    "logsumexp",
    Exponentials.of,
    Exponentials.logsumexp,
    lambda s, _, grad, x: where(x == -math.inf, 0, s.softmax(x, grad)),
    identity=-math.inf,
    cost=4,
)

softmax = Reduction("softmax", Exponentials.of, entries=lambda s, _, g, x: s.softmax(x), cost=6)
log_softmax = Reduction(
    "log_softmax",
    Exponentials.of,
    entries=lambda s, _, g, x: x - s.peak - np.log(s.total).astype(x.dtype),
    cost=5,
)
# The entries of these two are the result, y.
softmax_vjp = Reduction(
    "softmax_vjp",
    Sum.of(lambda block: block.grad * block.x),
    entries=lambda s, _, g, y: y * (g - s.value().astype(y.dtype)),
    entry_grads=True,
    cost=3,
)
log_softmax_vjp = Reduction(
    "log_softmax_vjp",
    Sum.of(lambda block: block.grad),
    entries=lambda s, _, g, y: g - call("decay", y) * s.value().astype(y.dtype),
    entry_grads=True,
    cost=4,
)
copy = Reduction("copy", None, entries=lambda s, _, g, x: x, cost=2)


class Factors(State):
    """A product in parts, so that no order of the factors overflows, and one can be taken out.

    Zeros and infinities give the fraction only their sign. A NaN counts as one of each.
    """

    fraction: Expr
    exponent: Expr
    zeros: Expr
    infinities: Expr

    @classmethod
    def of_entry(cls, x: Expr) -> Self:
        specials = ~(abs(x) > 0), ~(abs(x) < math.inf)
        return cls(np.ones_like(x), *split(x.astype(np.float64)), *specials)

    @classmethod
    def of(cls, block: Block) -> Self:
        own = cls.of_entry(fence(where(block.valid, block.x, 1)))
        fraction, carry = split(block.fold("multiply", own.fraction, 1))
        exponent = (block.fold("add", own.exponent, 0) + carry).astype(np.int64)
        return cls(block.size(), fraction, exponent, *map(block.tally, (own.zeros, own.infinities)))

    def merge(self, other: Self) -> "Factors":
        fraction, carry = split(self.fraction * other.fraction)
        count, _, exponent, *specials = map(np.add, self.fields(), other.fields())
        return Factors(count, fraction, exponent + carry, *specials)

    def value(self) -> Expr:
        size = where(self.zeros > 0, 0.0, 1.0) * where(self.infinities > 0, math.inf, 1.0)
        ordinary = scaled(self.fraction, np.clip(self.exponent, -2000, 2000))
        return where(self.zeros + self.infinities > 0, self.fraction * size, ordinary)

    def vjp(self, ddof: Expr, grad: Expr, x: Expr) -> Expr:
        own = self.of_entry(x)
        count, _, *parts = map(np.subtract, self.fields(), own.fields())
        return grad * Factors(count, self.fraction / own.fraction, *parts).value()


statistic(
    "prod",
    Factors.of,
    lambda s, _: s.value(),
    Factors.vjp,
    dtype=_wide_dtype,
    identity=1,
    of_integers=_exact("multiply", 1),
    cost=6,
)
