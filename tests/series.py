"""What `rolling`, `ewm` and `fill_gaps` should give, by their definitions, one entry at a time."""

import numpy as np

STATISTICS = "sum", "mean", "var", "std", "min", "max", "median", "count"


def _by_lines(one, x, valid, axis):
    """Return `one(values, valid, i)` for each entry, in long double. None becomes NaN."""
    valid = np.moveaxis(np.broadcast_to(valid, x.shape), axis, -1)
    x = np.moveaxis(x, axis, -1).astype(np.longdouble)
    out = np.full(x.shape, np.nan)
    with np.errstate(all="ignore"):
        for *line, i in np.ndindex(x.shape):
            if (result := one(x[*line], valid[*line], i)) is not None:
                out[*line, i] = result
    return np.moveaxis(out, -1, axis)


def rolling(x, window, op, *, axis=-1, min_count=None, center=False, ddof=0, where=True):
    def one(values, valid, i):
        stop = i + 1 + center * ((window - 1) // 2)
        held = slice(max(stop - window, 0), stop)
        values = values[held][valid[held]]
        if len(values) < (window if min_count is None else min_count):
            return None
        if op in ("sum", "count"):
            return values.sum() if op == "sum" else len(values)
        if len(values) <= ddof:
            return None
        return getattr(np, op)(values, **({"ddof": ddof} if ddof else {}))

    return _by_lines(one, x, where, axis)


def ewm(x, alpha, op="mean", *, axis=-1, where=True):
    def one(values, valid, i):
        places = np.flatnonzero(valid[: i + 1])[-1 if alpha == 1 else 0 :]
        if len(places) <= (op != "mean"):
            return None
        values, weights = values[places], np.longdouble(1 - alpha) ** (places[-1] - places)
        if op == "mean":
            return weights @ values / weights.sum()
        pairs = np.triu(np.outer(weights, weights), 1)
        variance = (pairs * np.subtract.outer(values, values) ** 2).sum() / (2 * pairs.sum())
        return variance if op == "var" else np.sqrt(variance)

    return _by_lines(one, x, where, axis)


def fill_gaps(x, method, *, axis=-1, limit=None, where=None):
    def one(values, valid, i):
        places, most = np.flatnonzero(valid), limit or len(values)
        before = places[(i - most <= places) & (places <= i)]
        after = places[places >= i]
        if valid[i]:
            return values[i]
        if method == "backward":
            return values[after[0]] if len(after) and after[0] - i <= most else None
        if method == "forward":
            return values[before[-1]] if len(before) else None
        if not len(before) or not len(after):
            return None
        a, b = before[-1], after[0]
        return (values[a] * (b - i) + values[b] * (i - a)) / (b - a)

    return _by_lines(one, x, x == x if where is None else where, axis)
