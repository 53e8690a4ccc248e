"""Applies an update rule to one parameter after another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..interface import Array, Target, Update, converted, state_dtype, with_rows
from .render import render


class _Table(NamedTuple):
    targets: Sequence[Target]
    grad_dtype: np.dtype[Any]

    def bind(
        self, grads: Sequence[int], rows: Sequence[Array | None] = ()
    ) -> Callable[[Update], Array]:
        located = zip(with_rows(self.targets, rows), grads, strict=True)
        pairs = [(target, target.grad_at(at, self.grad_dtype)) for target, at in located]
        return lambda update: np.array([_update(*pair, update) for pair in pairs])


def update_table(targets: Sequence[Target], grad_dtype: np.dtype[Any]) -> _Table:
    return _Table(targets, grad_dtype)


@np.errstate(all="ignore")
def _update(target: Target, grad: Array, update: Update) -> Any:
    stored, wide = target.param.dtype, state_dtype(target.param.dtype)
    rule, settings = update.rule.traced(wide), (update.lr, *update.options)
    rows, grad = slice(None), converted(grad, wide)
    if target.rows is not None and update.merges_rows:
        rows, grad = _merged(target.rows, grad if target.order is None else grad[target.order])
    param = converted(target.param[rows], wide).copy()
    if target.remainder is not None:
        exact = param + target.remainder[rows]
        param = np.where(converted(converted(exact, stored), wide) == param, exact, param)
    grad = update.scale * grad + update.decay * param if update.decay else update.scale * grad
    squares = np.square(grad, dtype=np.float64).sum(axis=1)

    per_row = len(target.scalar) > 1
    scalar_rows = rows if per_row else slice(None)
    scalar = target.scalar[scalar_rows]
    coefficients = render(rule.prepare, (scalar[:, None], *settings))
    moments = target.state[: update.rule.moments]
    old = [np.zeros_like(param) if moment is None else moment[rows] for moment in moments]
    new = render(rule.apply, (*coefficients, param, grad, *old))
    for array, values in zip([target.param, *moments], new, strict=False):
        if array is not None:
            array[rows] = converted(values, array.dtype)
    if new and target.remainder is not None:
        rounded = converted(target.param[rows], wide)
        target.remainder[rows] = np.where(np.isfinite(rounded), new[0] - rounded, 0)
    if update.advances:
        total = squares if per_row else squares.sum()
        (target.scalar[scalar_rows],) = render(rule.advance, (scalar, *settings, total))
    return squares.sum()


def _merged(rows: Array, grad: Array) -> tuple[Any, Array]:
    """Return the rows that have a gradient, each once, and their gradients."""
    rows, places = np.unique(rows, return_inverse=True)
    merged = np.zeros((len(rows), grad.shape[1]), grad.dtype)
    np.add.at(merged, places, grad)
    return rows, merged
