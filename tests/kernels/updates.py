"""Batches of updates that can be run on any backend's kernels."""

import numpy as np

from fastgrad.kernels import interface
from tests.support import get

DTYPES = [("f2", "f2"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]
# Each rule with every option in play, and how many moments it has.
SWEEPS = {
    "squares": (interface.Sweep("squares", advances=False), 0),
    "wngrad_growth": (interface.Sweep("wngrad_growth", 0.3), 0),
    "wngrad": (interface.Sweep("wngrad", 0.3, (0.25, 0.5, 0.0, 0.0)), 2),
    "sgd": (interface.Sweep("sgd", 0.3, (0.5, 0.25, 1.0, 0.0)), 1),
    "adam": (interface.Sweep("adam", 0.3, (0.8, 0.9, 0.01, 0.1)), 3),
    "adagrad": (interface.Sweep("adagrad", 0.3, (0.01, 0.1, 0.0, 0.0)), 1),
}


class Problem:
    """One parameter. Each matrix is a view, at `place`, of a larger array that is all compared."""

    def __init__(self, rng, shape, dtypes, moments, rows=None, per_row=False, place=np.s_[:, :]):
        wide = np.promote_types(dtypes[0], "f4")
        self.place, self.rows = place, None if rows is None else np.asarray(rows, np.int64)
        param = rng.normal(size=shape).astype(dtypes[0])
        height, width = param[place].shape
        self.grad = rng.normal(size=(height if rows is None else len(rows), width))
        self.grad = self.grad.astype(dtypes[1])
        scalar = rng.integers(1, 5, height if per_row else 1).astype(float)
        self.arrays = [scalar, param, *(rng.random(shape).astype(wide) for _ in range(moments))]


def outcome(kernels, put, problems, sweep):
    """Return every array of every problem after the sweep, and the sum that it gave."""
    arrays, jobs, grads = [], [], []
    for problem in problems:
        scalar, *matrices = own = [put(array) for array in problem.arrays]
        param, *moments = (matrix[problem.place] for matrix in matrices)
        grads.append(put(problem.grad))
        jobs.append(interface.Job(param, moments, scalar, grads[-1].strides))
        if problem.rows is not None:
            order = np.argsort(problem.rows, kind="stable")
            jobs[-1].rows, jobs[-1].order = put(problem.rows[order]), put(order)
        arrays += own
    squares = kernels.update_batch(jobs, grads).sweep(sweep)
    return [get(array) for array in arrays], get(squares).sum()
