"""What is known of each group after one chunk of an array, and how such states merge.

States are host arrays of records, which Dask can join and send. A state's `value` is a statistic
of its `count` entries, so that merging states is one more reduction by the same kernels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.groups.dense import AxisGroups, Groups
from fastgrad.backend.groups.rescaling import reduce_in_range
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.masked.arguments import check_fill, needs_fill

_SPREADS = "var", "std"
_ROUNDED = "sum", "mean", "prod", "norm", "logsumexp", *_SPREADS
_SHRINK = 2.0**-80  # Leaves room to add up the largest floats.
_EXTREMES = {"argmax": "max", "argmin": "min"}
_ENDS = {"first": "min", "last": "max"}  # Which position holds each.


def _records(**fields: Array) -> Array:
    """Join arrays of one shape. Floats widen, so that merging adds no rounding of note."""
    arrays = {name: np.asarray(to_host(field)) for name, field in fields.items()}
    kinds = [(name, float if x.dtype.kind == "f" else x.dtype) for name, x in arrays.items()]
    out = np.empty(arrays["count"].shape, np.dtype(kinds, align=True))
    for name, array in arrays.items():
        out[name] = array
    return out


def _reduced(name: str, groups: Groups, values: Array) -> Array:
    return reduce_in_range(name, groups, values, 0, 0, False).values


@np.errstate(all="ignore")
def ends(name: str, groups: Groups, x: Array) -> tuple[Array, Array, Array]:
    """Return each group's "first" or "last" valid entry, its row, and the group's count."""
    rows, count = groups.reduce(f"arg{name}", x, count=True)
    return np.take_along_axis(x, rows, 0) if x.size else rows.astype(x.dtype), rows, count


def summarize(name: str, groups: Groups, x: Array, locate: Callable[[Array], Array]) -> Array:
    """Return each group's state. `locate` turns a position in the chunk into one in the whole."""
    if name == "count":
        return _records(count=(count := groups.counts(x)), value=count)
    if name in _ENDS:  # Only labels ask for these, and they group the first axis.
        value, rows, count = ends(name, groups, x)
        return _records(count=count, value=value, position=locate(to_host(rows)))
    if x.dtype.kind == "f" and name in _ROUNDED:
        x = x.astype(np.float64, copy=False)  # The whole may need more range or digits of a chunk.
    value, count, _ = reduce_in_range(
        "std" if name in _SPREADS else _EXTREMES.get(name, name), groups, x, 0, 0, True
    )
    count = np.broadcast_to(count if isinstance(count, int) else to_host(count), value.shape)
    if name in _SPREADS:
        # The mean is `centre + drift`, in two parts so that data far from zero loses nothing.
        centre = _reduced("mean", groups, x)
        drift = _reduced("mean", groups, x - groups.spread(centre))
        if not (is_sound := np.isfinite(drift)).all():  # A sum may have overflowed.
            small = x * _SHRINK
            middle = _reduced("mean", groups, small)
            rest = _reduced("mean", groups, small - groups.spread(middle))
            centre = np.where(is_sound, centre, middle / _SHRINK)
            drift = np.where(is_sound, drift, rest / _SHRINK)
        return _records(count=count, value=value, centre=centre, drift=drift)
    if name == "prod" and x.dtype.kind == "f":
        return _product(groups, x, value, count, 0)
    if name in _EXTREMES:
        position = locate(to_host(_reduced(name, groups, x)))
        return _records(count=count, value=value, position=position)
    return _records(count=count, value=to_host(value) * count if name == "mean" else value)


@np.errstate(all="ignore")
def merge(name: str, states: Array, axis: Shape, keepdims: bool) -> Array:
    """Merge states over `axis`, as Dask's tree reduction asks."""
    counts, values = states["count"], states["value"]
    groups = AxisGroups(states.shape, axis, keepdims, np.asarray(counts > 0))
    count = counts.sum(axis, keepdims=keepdims)
    if name in _SPREADS:
        peaks = _reduced("max", groups, np.maximum(abs(states["centre"]), values))
        scale = np.where(peaks > 2.0**900, _SHRINK, 1.0)
        values, centres, drifts = (
            states[field] * groups.spread(scale) for field in ("value", "centre", "drift")
        )
        centre = (_reduced("max", groups, centres) + _reduced("min", groups, centres)) / 2
        means = centres - groups.spread(centre) + drifts
        drift = _reduced("sum", groups, means * counts) / np.maximum(count, 1)
        # The variance is the mean of those within the chunks and of that between them.
        spreads = np.hypot(values, means - groups.spread(drift))
        value = _reduced("norm", groups, spreads * np.sqrt(counts / groups.spread(count)))
        return _records(
            count=count, value=value / scale, centre=centre / scale, drift=drift / scale
        )
    if name in _EXTREMES:
        value = _reduced(_EXTREMES[name], groups, values)
        holders = groups.under(groups.matches(values, value)[0])
        position = _reduced("min", holders, states["position"])
        return _records(count=count, value=value, position=position)
    if name in _ENDS:
        position = _reduced(_ENDS[name], groups, states["position"])
        holders = groups.under(groups.matches(states["position"], position)[0])
        return _records(count=count, value=_reduced("max", holders, values), position=position)
    value = _reduced("sum" if name in ("mean", "count") else name, groups, values)
    if name == "prod" and values.dtype.kind == "f":
        return _product(groups, values, value, count, _reduced("sum", groups, states["exponent"]))
    return _records(count=count, value=value)


def _product(groups: Groups, x: Array, product: Array, count: Array, exponent: Any) -> Array:
    """Return the states of `product * 2**exponent`, as a mantissa and an exponent."""
    value, power = np.frexp(product)
    lost = ~(np.isfinite(product) & (abs(product) >= np.finfo(float).tiny))
    if lost.any():  # Logarithms stay in range. A zero, an infinity or a NaN goes with the signs.
        is_usual = np.isfinite(x) & (x != 0)
        mantissas, powers = np.frexp(np.where(is_usual, abs(x), 1))
        logs = _reduced("sum", groups, np.where(x == x, np.log2(mantissas), x))
        whole = np.where(logs == logs, np.floor(logs), 0)
        signs = _reduced("prod", groups, np.where(is_usual, np.sign(x), x))
        value = np.where(lost, signs * np.exp2(logs - whole), value)
        powers = _reduced("sum", groups, np.where(x == x, powers, x))
        power = np.where(lost, whole + powers, power)
    return _records(count=count, value=value, exponent=to_host(power.astype(float)) + exponent)


def final_dtype(name: str, entries: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of a statistic of such entries."""
    if name == "count":
        return np.dtype(np.int64)
    return entries if name in _ENDS else result_dtype(name, entries)


@np.errstate(all="ignore")
def finish(name: str, dtype: np.dtype[Any], fill: Any, ddof: float, states: Array) -> Array:
    """Return the statistic of each state, or `fill` if it has no more than `ddof` entries."""
    count, result = states["count"], states["position" if name in _EXTREMES else "value"]
    if name in _SPREADS:
        result = (result * np.sqrt(count / (count - ddof))) ** (2 if name == "var" else 1)
    if name == "prod" and dtype.kind == "f":
        result = np.ldexp(result, np.nan_to_num(states["exponent"]).clip(-4096, 4096).astype("i"))
    result = np.array(result / count if name == "mean" else result, dtype)
    if (too_few := count <= ddof).any():
        if not check_fill(fill, dtype):
            needs_fill()
        result[too_few] = fill
    return result
