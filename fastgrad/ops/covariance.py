"""Covariances and correlations of data with gaps: each pair over the places where both are valid.

Products of the centred data with its mask give every pair's sums. Where the places that a pair
shares lie far from the centre, those sums cancel, so such pairs are done again about their own
means. All is written in NumPy calls, which differentiate it when they are given tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import checked_dtype
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.gate import is_pandas, require_one_order
from fastgrad.backend.launch.reduce import reduce

_CANCELLED = 2.0**-16  # A spread below this share of its sum of squares has lost too many bits.
_TINY, _HUGE = 2.0**-800, 2.0**400  # Bounds on a sum of squares, and on an entry.
_BATCH = 1 << 20  # Entries of the pairs that are done again at once.


class Algebra(NamedTuple):
    """What differs between arrays and tensors."""

    bare: Callable[[Any], Array]
    select: Callable[..., Any]  # As in `launch/select.py`.
    matmul: Callable[[Any, Any], Any]


def checked_ddof(ddof: int | None, bias: bool) -> int:
    """Return NumPy's `ddof`, or the default that `bias` gives."""
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"ddof must be an integer, got {ddof}.")
    return int(not bias) if ddof is None else int(ddof)


def real_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """Return the dtype of a result: the float type that was asked for, or else float64."""
    found = checked_dtype(np.float64 if dtype is None else dtype)
    if found.kind != "f":
        raise TypeError(f"A covariance or a correlation is a float, but dtype is {found}.")
    return found


def require_paired(m: Any, y: Any, rowvar: bool, *weights: Any) -> None:
    """Refuse tables and weights of pandas that list their observations in different orders."""
    tables = (table if rowvar else table.T for table in (m, y) if is_pandas(table))
    require_one_order(*tables, *weights)


def as_variables(table: Any, rowvar: bool) -> Any:
    """Return an array or a tensor as a matrix with a row for each variable."""
    if table.ndim > 2:
        raise ValueError("cov needs vectors or matrices; reshape the data first.")
    return table.reshape(1, table.size) if table.ndim < 2 else table if rowvar else table.T


def check_weights(weights: Array, count: int, name: str) -> None:
    """Raise unless these can be the "fweights" or the "aweights" of `count` observations."""
    if weights.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), but has shape {weights.shape}.")

    def complain() -> None:
        raise ValueError(f"{name} cannot be negative.")

    checks.require(~(weights < 0).any(), complain)
    if name == "fweights":
        checks.require((np.floor(weights) == weights).all(), _fractional_repeats)


def unit_of(weights: Array) -> Array:
    """Return what to divide "aweights" by, since they get squared and only their ratios matter."""
    return reduce("max", weights, np.isfinite(weights) & (weights > 0), (0,), fill=1).values


def _fractional_repeats() -> None:
    raise TypeError("fweights counts observations, so it must hold integers; use aweights.")


def _endless_weights() -> None:
    raise ValueError("The weights must be finite; give an observation 0 to leave it out.")


@np.errstate(all="ignore")
def pairwise(
    algebra: Algebra, x: Any, valid: Array, ddof: int | None, repeats: Any = None, trust: Any = None
) -> tuple[Any, Array]:
    """Return the covariances of float64 rows, and which pairs share enough places to have one.

    With no `ddof`, they are correlations. The weights are NumPy's `fweights` and `aweights`.
    """
    bare, select, matmul = algebra
    weights = trust if repeats is None else repeats if trust is None else repeats * trust
    if weights is not None:
        checks.require(np.isfinite(bare(weights)).all(), _endless_weights)
    ordinary = valid & (bare(x) < _HUGE) & (bare(x) > -_HUGE)
    centre = reduce("mean", bare(x), ordinary, (1,), keepdims=True).values
    centred, shown = select(ordinary, x - centre), valid.astype(np.float64)

    def sums(left: Any, right: Any = shown) -> Any:
        return matmul(left if weights is None else weights * left, right.T)

    total = sums(shown)
    divisor = select(bare(total) > 0, total, 1)
    lost = ddof if trust is None else ddof * sums(trust * shown) / divisor
    freedom = total - (1 if ddof is None else lost)
    is_defined = (bare(freedom) > bare(total) * 2.0**-48) & (bare(total) > 0)
    is_defined = is_defined & is_defined.T  # Rounding need not be symmetric.
    drift, squares = sums(centred), sums(centred * centred)
    mean = drift / divisor
    spread, joint = squares - mean * drift, sums(centred, centred) - mean * drift.T

    is_sound = (bare(spread) > bare(squares) * _CANCELLED) & (bare(squares) > _TINY)
    is_sound = is_sound & (ordinary == valid).all(1, keepdims=True)
    is_sound = is_sound & is_sound.T
    if ddof is None:
        root = np.sqrt(select(is_sound, spread, 1))
        joint = joint / (root * root.T)
    joint = _redone(algebra, joint, is_defined & ~is_sound, x, valid, weights, ddof is None)
    result = np.clip(joint, -1, 1) if ddof is None else joint / select(is_defined, freedom, 1)
    return (result + result.T) / 2, is_defined


def _redone(
    algebra: Algebra, joint: Any, pairs: Array, x: Any, valid: Array, weights: Any, scaled: bool
) -> Any:
    """Replace some sums of products, or if `scaled` correlations, by ones from the definition."""
    bare, select, _ = algebra
    if not pairs.any():
        return joint
    firsts, seconds = np.nonzero(np.triu(pairs))

    def total(terms: Any) -> Any:
        return (terms if weights is None else weights * terms).sum(1, keepdims=True)

    def deviations(rows: Any, both: Array) -> Any:
        if scaled:  # Then no sum overflows. A power of two rounds nothing.
            peak = abs(select(both, bare(rows))).max(1, keepdims=True)
            rows = rows / select(peak > _HUGE, library_of(both).full(peak.shape, _HUGE), 1)
        # Starting from an entry makes them exactly 0 if all are equal.
        rows = select(both, rows - reduce("max", bare(rows), both, (1,), keepdims=True).values)
        rows = select(both, rows - total(rows) / total(both))
        if not scaled:
            return rows
        rows = rows / abs(bare(rows)).max(1, keepdims=True)  # Then no square leaves the range.
        return rows / np.sqrt(total(rows * rows))

    parts, step = [joint.reshape(-1)], max(_BATCH // valid.shape[1], 1)
    for start in range(0, len(firsts), step):
        i, j = firsts[start : start + step], seconds[start : start + step]
        both = valid[i] & valid[j]
        parts.append(total(deviations(x[i], both) * deviations(x[j], both))[:, 0])
    xp = library_of(valid)
    places = xp.arange(pairs.size).reshape(pairs.shape)
    places[firsts, seconds] = places[seconds, firsts] = pairs.size + xp.arange(len(firsts))
    return np.concatenate(parts)[places]
