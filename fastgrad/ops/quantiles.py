"""Quantiles by each of NumPy's methods, from the one or two entries that each lies between."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgrad.backend import Array, Hidden
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import WEAK_TYPES, as_array, to_host
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.groups.dense import AxisGroups, Groups
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.layout.axes import Axis
from fastgrad.backend.layout.memory import inverse_order
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.reductions import GroupReduction


def _continuous(alpha: float, beta: float) -> Callable[[Array, float], Array]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _closest(n: Array, q: float) -> Array:
    place = n * q - 1 - 0.5
    return np.where(place == 2 * np.floor(place / 2) + 1, place, np.floor(place) + 1)


# Where the quantile `q` lies among `n` sorted entries, rounded exactly as in NumPy. Most are the
# definitions of Hyndman and Fan. The first few always pick one entry.
_PICKING: dict[str, Callable[[Array, float], Array]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": _closest,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_PLACES = _PICKING | {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q - 1) + 1) / 2,
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(0.5, 0.5),
    "weibull": _continuous(0, 0),
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
}


class Levels:
    """The checked quantiles `q / whole`, and their method. For percentiles, `whole` is 100."""

    def __init__(self, q: Any, method: str = "linear", whole: float = 1) -> None:
        if getattr(q, "requires_grad", False):
            raise TypeError("quantile has no gradient with respect to q; pass q.detach().")
        if method not in _PLACES:
            raise ValueError(f"method must be one of {', '.join(_PLACES)}, got {method!r}.")
        given = to_host(as_array(q, np.float64))
        if not ((given >= 0) & (given <= whole)).all():
            raise ValueError(f"Quantiles must be in the range [0, {whole}], got {given}.")
        self._q, self._whole, self.method, self.shape = q, whole, method, given.shape
        self.flat: list[float] = (given / whole).reshape(-1).tolist()

    def dtype(self, entries: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of NumPy's result. Integers stay so if nothing is interpolated."""
        q = self._q
        if self.method in _PICKING:
            return entries
        if entries.kind == "b" or (type(q) in WEAK_TYPES and isinstance(q, float)):
            return result_dtype("mean", entries)
        q = q if type(q) is int else to_host(as_array(q))
        found = (np.quantile if self._whole == 1 else np.percentile)(np.zeros(1, entries), q).dtype
        return found if self.method == "linear" else result_dtype("mean", found)


class Bracket(NamedTuple):
    """For each group, the entries on either side of a quantile, and the upper one's share in it."""

    low: Array
    high: Array
    share: Array
    counts: Array  # Of the valid entries.


def brackets(
    levels: Levels, groups: Groups, values: Array, weights: Array | None = None
) -> list[Bracket]:
    """Return a bracket for each level. `weights` broadcast to the values."""
    xp, rising = library_of(values), sorted(set(levels.flat))
    largest, counts = groups.reduce("max", values, count=True)
    counts = np.broadcast_to(xp.asarray(counts), largest.shape)
    if not rising:
        return []
    if weights is None:
        n = counts.astype(np.float64)
        last = np.maximum(n - 1, 0)
        places = [np.minimum(np.maximum(_PLACES[levels.method](n, q), 0), last) for q in rising]
    else:
        places = _weighted_places(levels.method, rising, groups, values, weights, counts)
    sides = (np.floor,) if levels.method in _PICKING else (np.floor, np.ceil)
    ranks = np.stack([xp.asarray(side(place), np.int64) for place in places for side in sides])
    ends = groups.order_statistics(values, ranks)
    if values.dtype.kind == "f" and groups.mask is not Hidden.NAN:
        ends = np.where(largest == largest, ends, largest)  # A NaN spoils every quantile.
    ends = ends.astype(levels.dtype(values.dtype), copy=False)
    ends = ends.reshape(len(rising), len(sides), *counts.shape)
    found = {
        q: Bracket(ends[i, 0, ...], ends[i, -1, ...], place - np.floor(place), counts)
        for i, (q, place) in enumerate(zip(rising, places, strict=True))
    }
    return [found[q] for q in levels.flat]


def aligned_weights(weights: Any, shape: tuple[int, ...], axis: Axis) -> Any:
    """Return an array or a tensor of weights with an axis for each of `shape`."""
    if weights.shape == shape:
        return weights
    if axis is None:
        raise TypeError(f"Weights of shape {weights.shape} for data of shape {shape} need an axis.")
    axes = normalize_axis_tuple(axis, len(shape))
    if weights.shape != (wanted := tuple(shape[i] for i in axes)):
        raise ValueError(f"weights must have shape {shape} or {wanted}, but has {weights.shape}.")
    lengths = [n if i in axes else 1 for i, n in enumerate(shape)]
    return weights.transpose(inverse_order(axes)).reshape(lengths)


@np.errstate(invalid="ignore", over="ignore")
def _weighted_places(
    method: str, levels: list[float], groups: Groups, values: Array, weights: Array, counts: Array
) -> list[Array]:
    """Return the ranks at which the running share of the weights reaches each level."""
    if method != "inverted_cdf":
        raise ValueError(f'As in NumPy, weights need method="inverted_cdf", but it is {method!r}.')
    if not isinstance(groups, AxisGroups):
        raise takes_no_sparse("A weighted quantile")
    groups = groups.under(values == values) if groups.mask is Hidden.NAN else groups
    weights = groups.filled(np.broadcast_to(weights.astype(np.float64), values.shape), 0)
    every = groups.under(None)
    totals = every.reduce("sum", weights).values
    is_usable = ((totals > 0) & (totals < math.inf)) | (counts == 0)
    checks.require(is_usable.all() & (weights >= 0).all(), _bad_weights)

    def shares(keys: Array, weights: Array) -> Array:
        running = np.cumsum(np.take_along_axis(weights, np.argsort(keys, -1), -1), -1)
        return running / running[..., -1:]

    # Hidden entries sort last. Where they tie with valid ones, either rank gives that value.
    kind = values.dtype.kind
    top = math.inf if kind == "f" else 1 if kind == "b" else np.iinfo(values.dtype).max
    reached = every.rowwise(shares, groups.filled(values, top), weights)
    below = (every.reduce("sum", (reached < q) | (reached == 0)).values for q in levels)
    return [np.minimum(rank, np.maximum(counts - 1, 0)).astype(np.float64) for rank in below]


def _bad_weights() -> None:
    raise ValueError(
        "The weights of valid entries must be finite and not negative, and not all 0 in a slice."
    )


class Quantile(GroupReduction):
    """One quantile of each group. Equal entries share their gradient."""

    name = "quantile"

    def __init__(self, bracket: Bracket, groups: Groups, fill: Any = 0) -> None:
        super().__init__(groups, bracket.counts, fill, 0)
        self.ends, self.weights = bracket[:2], (1 - bracket.share, bracket.share)

    @np.errstate(invalid="ignore")
    def forward(self, x: Array) -> Array:
        result, high = low, _ = self.ends
        if low.dtype.kind == "f":
            result = np.where(low == high, low, self.weights[0] * low + self.weights[1] * high)
        return np.where(self.valid, result.astype(low.dtype), low.dtype.type(self.fill))

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def group_vjp(self, groups: Groups, grad: Array, *saved: Array) -> Array:
        total: Any = 0
        for end, weight in zip(self.ends, self.weights, strict=True):
            found, ties = groups.matches(saved[0], end)
            per_tie = np.where(weight > 0, grad * weight / ties, 0)
            total = total + np.where(found, groups.spread(per_tie), 0)
        return total
