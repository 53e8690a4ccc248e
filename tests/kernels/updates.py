"""Batches of updates that can be run on any backend's kernels."""

import numpy as np

from fastgrad.kernels.formulas import updates
from fastgrad.kernels.interface import Target, Update, address
from tests.support import get

DTYPES = [("f2", "f2"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]
# Each rule with every option in play. A row here tests and compiles it on every backend.
UPDATES = {
    update.rule.name: update
    for update in [
        Update(updates.measure, advances=False),
        Update(updates.wngrad_growth, 0.3),
        Update(updates.wngrad, 0.3, (0.25, 0.5)),
        Update(updates.sgd, 0.3, (0.5, 0.25, 1.0)),
        Update(updates.adam, 0.3, (0.8, 0.9, 0.01, 0.1)),
        Update(updates.adagrad, 0.3, (0.01, 0.1)),
        Update(updates.rmsprop, 0.3, (0.9, 0.5, 0.5, 1.0)),
        Update(updates.lion, 0.3, (0.8, 0.9, 0.1)),
    ]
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
        if moments:
            self.arrays[2] += 1  # RMSprop's mean square is above the square of its mean.


def outcome(kernels, put, problems, update):
    """Return every array of every problem after the update, and the sum that it gave."""
    arrays, targets, grads = [], [], []
    for problem in problems:
        scalar, *matrices = own = [put(array) for array in problem.arrays]
        param, *moments = (matrix[problem.place] for matrix in matrices)
        grads.append(put(problem.grad))
        target = Target(param, moments, scalar, grads[-1].strides)
        if problem.rows is not None:
            order = np.argsort(problem.rows, kind="stable")
            rises = (np.diff(problem.rows) > 0).all()
            target = target._replace(
                rows=put(problem.rows[order]), order=None if rises else put(order)
            )
        targets.append(target)
        arrays += own
    table = kernels.update_table(targets, grads[0].dtype)
    squares = table.bind(list(map(address, grads)))(update)
    return [get(array) for array in arrays], get(squares).sum()
