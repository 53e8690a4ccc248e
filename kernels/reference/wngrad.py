"""WNGrad updates."""

import numpy as np

from ..interface import Array, Step


def _sum_squares(grad: Array) -> Array:
    return np.square(grad, dtype=np.float64).sum()


def _update(grad: Array, step: Step) -> Array:
    rate = step.lr / (step.b.astype(np.float64) + step.epsilon)
    return rate.astype(np.promote_types(grad.dtype, np.float32)) * grad


@np.errstate(all="ignore")
def wngrad(param: Array, grad: Array, step: Step, update: Array | None) -> None:
    change = _update(grad, step)
    param += change
    step.b[:] += _sum_squares(grad) / (step.b.astype(np.float64) + step.epsilon)
    if update is not None:
        update[:] = change


@np.errstate(all="ignore")
def sparse_wngrad(param: Array, rows: Array, grad: Array, step: Step) -> None:
    np.add.at(param, rows, _update(grad, step))
    step.b[:] += _sum_squares(grad) / step.b


@np.errstate(all="ignore")
def paper_wngrad(param: Array, grad: Array, step: Step) -> None:
    step.b[:] += step.lr * step.lr * _sum_squares(grad) / step.b
    param += _update(grad, step)
