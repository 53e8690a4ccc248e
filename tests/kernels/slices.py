"""Inputs that take the kernels over slices through each of their loops."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.support import get, put

# Along a slice, across neighbouring slices, and short rows.
LOOPS = [((9, 203), (1,)), ((43, 37), (0,)), ((37, 11), (1,))]

# Those again with one block and several, one piece and several, and more axes.
SHAPES = [
    *LOOPS,
    ((1, 1), (1,)),
    ((70, 3), (1,)),
    ((3, 4500), (1,)),
    ((11, 4300), (0,)),
    ((600, 250), (0,)),
    ((300, 500), (0, 1)),
    ((50_001, 3), (0,)),
    ((3, 17, 40), (1,)),
    ((6, 5, 300), (0, 2)),
    ((4, 9, 3, 20), (0, 2)),
    ((5, 7), ()),
]


def sample(rng, statistic, shape, dtype):
    """Return values that suit the statistic, with NaN in the hidden places, and their mask."""
    valid = rng.random(shape) < 0.6
    if statistic == "prod":
        values = rng.choice([-1, 1], shape) * np.exp(rng.normal(size=shape) / 100)
    elif statistic in ("all", "any"):
        values = (rng.random(shape) < 1 / max(shape)) ^ (statistic == "all")
    else:
        values = rng.normal(3, size=shape).round(1 if statistic[-3:] in ("max", "min") else 9)
    return np.where(valid, values, np.nan).astype(dtype), valid


def special_rows(rng, axis, choices=(np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2, 0.25)):
    """Return slices along `axis` with few valid entries, in which every pair of choices meets."""
    choices = np.asarray(choices)
    pairs = np.stack(np.meshgrid(choices, choices), -1).reshape(-1, 2).repeat(2, 0)
    values = rng.choice(choices, (len(pairs), 70))
    valid = np.zeros(values.shape, bool)
    for row, (pair, count) in enumerate(zip(pairs, rng.integers(0, 6, len(pairs)), strict=True)):
        places = rng.choice(70, count if row % 2 else 2, replace=False)
        valid[row, places] = True
        values[row, places[:2]] = pair[: len(places)]
    return (values, valid) if axis else (values.T.copy(), valid.T.copy())


@st.composite
def layouts(draw):
    """Draw axes to reduce, and a maker of arrays of one shape with any order, gaps and repeats."""
    shape = draw(st.lists(st.integers(0, 11), max_size=4).map(tuple))
    axes = tuple(axis for axis in range(len(shape)) if draw(st.booleans()))
    rng = np.random.default_rng(draw(st.integers(0, 99)))

    def scattered(make):
        order = rng.permutation(len(shape))
        steps = rng.choice([1, 1, 1, -1, 2, 0], len(shape)).tolist()
        sizes = [n * abs(step) if step else 1 for n, step in zip(shape, steps, strict=True)]
        whole = put(make(rng, [sizes[i] for i in order])).transpose(np.argsort(order).tolist())
        return np.broadcast_to(whole[(*(slice(None, None, s or 1) for s in steps), ...)], shape)

    return axes, scattered


def as_rows(array, axes):
    """Return the slices as the rows of a host matrix."""
    array = get(array)
    kept = [axis for axis in range(array.ndim) if axis not in axes]
    sizes = (math.prod(array.shape[axis] for axis in group) for group in (kept, axes))
    return array.transpose(*kept, *axes).reshape(*sizes)


@np.errstate(all="ignore")
def map_slices(formula, axes, valid, *arrays, fill=0.0):
    """Return as rows `formula(number of the slice, *its valid entries)`, computed in float64."""
    valid, arrays = as_rows(valid, axes), [as_rows(a, axes).astype(np.float64) for a in arrays]
    result = np.full(valid.shape, fill)
    for i, keep in enumerate(valid):
        if keep.any():
            result[i, keep] = formula(i, *(rows[i, keep] for rows in arrays))
    return result
