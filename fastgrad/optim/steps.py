"""Optimizer kernels on plain arrays.

They update NumPy and CuPy arrays, tensors, PyTorch tensors and writable DLPack exports in place,
where `param` lives. Everything is checked before anything is written.
"""

from typing import Any

import numpy as np

from fastgrad.backend.arrays import checked_dtype, to_library
from fastgrad.backend.choice import library_of
from fastgrad.backend.update import Update, run
from fastgrad.optim import operands
from fastgrad.tensor.dispatch import bare


def wngrad(
    param: Any,
    seq_b: Any,
    grad: Any,
    lr: Any,
    *,
    epsilon: float = 1e-5,
    output_effective_lr: bool = False,
    output_effective_lr_and_update: bool = False,
) -> tuple[Any, ...]:
    """Apply Caffe2's Wngrad operator in one pass over memory, and return `(param, seq_b)`.

    With `b` the value of the one-element `seq_b` on entry::

        param += lr / (b + epsilon) * grad
        seq_b  = b + sum(grad**2) / (b + epsilon)

    The update is added, so a negative `lr` descends. `output_effective_lr` also returns
    `lr / (b + epsilon)`, shaped like `seq_b`; `output_effective_lr_and_update` returns that and
    what was added to `param`.
    """
    update = _update(param, seq_b, grad, lr, epsilon, None)
    extras = []
    if output_effective_lr or output_effective_lr_and_update:
        xp, b = library_of(update.b), update.b
        rate = update.lr if isinstance(update.lr, float) else to_library(update.lr, xp).reshape(())
        with np.errstate(all="ignore"):
            rate = xp.asarray(
                rate / (b.astype(np.float64) + update.epsilon), checked_dtype(b.dtype)
            )
        extras.append(operands.like(seq_b, rate))
    if output_effective_lr_and_update:
        update.record = np.zeros_like(update.param, checked_dtype(update.param.dtype))
        extras.append(operands.like(param, update.record))
    _run(update, param, seq_b)
    return param, seq_b, *extras


def sparse_wngrad(
    param: Any, seq_b: Any, indices: Any, grad: Any, lr: Any, *, epsilon: float = 1e-5
) -> tuple[Any, Any]:
    """Apply Caffe2's SparseWngrad operator, and return `(param, seq_b)`.

    With `b` the value of the one-element `seq_b` on entry::

        param[indices[i]] += lr / (b + epsilon) * grad[i]
        seq_b = b + sum(grad**2) / b

    Indices run from 0 to `len(param) - 1`. Repeated ones each add their step.
    """
    if operands.mask_of(param) is not None:
        raise TypeError("sparse_wngrad does not take a masked param; use wngrad, or pass its data.")
    _run(_update(param, seq_b, grad, lr, epsilon, bare(indices, "sparse_wngrad")), param, seq_b)
    return param, seq_b


def _update(param: Any, seq_b: Any, grad: Any, lr: Any, epsilon: float, rows: Any) -> Update:
    targets = operands.target(param, "param"), operands.target(seq_b, "seq_b")
    rate = operands.learning_rate(lr)
    return Update("caffe2", *targets, operands.gradient(grad, param), rate, float(epsilon), rows)


def _run(update: Update, *written: Any) -> None:
    run([update])
    for value in written if update.grad.size else ():
        operands.count_write(value)
