"""Applies an update rule to one parameter after another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..interface import Array, Job, Sweep
from .update_rules import RULES

__all__ = ["update_batch"]


class _Batch(NamedTuple):
    jobs: Sequence[Job]
    grads: Sequence[Array]

    @np.errstate(all="ignore")
    def sweep(self, sweep: Sweep) -> Array:
        return np.array([_update(*pair, sweep) for pair in zip(self.jobs, self.grads, strict=True)])


def update_batch(jobs: Sequence[Job], grads: Sequence[Array]) -> _Batch:
    return _Batch(jobs, grads)


def _update(job: Job, grad: Array, sweep: Sweep) -> Any:
    rule = RULES[sweep.rule](sweep.lr, sweep.options)
    wide = np.promote_types(job.param.dtype, np.float32)
    rows, grad = slice(None), as_strided(grad, job.grad_shape, job.grad_strides).astype(wide)
    if job.rows is not None and sweep.merges:
        rows, grad = _merged(job.rows, grad[job.order])
    param = job.param[rows].astype(wide)
    if job.remainder is not None:
        exact = param + job.remainder[rows]
        param = np.where(exact.astype(np.float16) == param, exact, param)
    grad = sweep.scale * grad + sweep.decay * param if sweep.decay else sweep.scale * grad
    squares = np.square(grad, dtype=np.float64).sum(axis=1)

    per_row = len(job.scalar) > 1
    owners = rows if per_row else slice(None)
    scalar = job.scalar[owners]
    coefficients = [column[:, None].astype(wide) for column in rule.prepare(scalar)]
    moments = [*job.moments, None, None, None][:3]
    old = [np.zeros_like(param) if moment is None else moment[rows] for moment in moments]
    new = rule.apply(coefficients, param, grad, *old)
    for array, values in zip([job.param, *moments], new, strict=False):
        if array is not None:
            array[rows] = values
    if new and job.remainder is not None:
        job.remainder[rows] = np.where(np.isfinite(job.param[rows]), new[0] - job.param[rows], 0)
    if sweep.advances:
        job.scalar[owners] = rule.advance(scalar, squares if per_row else squares.sum())
    return squares.sum()


def _merged(rows: Array, grad: Array) -> tuple[Any, Array]:
    """Return the rows that have a gradient, each once, and their gradients."""
    rows, places = np.unique(rows, return_inverse=True)
    merged = np.zeros((len(rows), grad.shape[1]), grad.dtype)
    np.add.at(merged, places, grad)
    return rows, merged
