"""`DataParallel`: each rank takes a part of the batch, and all take the same step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.arrays import to_backend, to_host
from fastgrad.backend.sparse.pattern import RowPattern
from fastgrad.distributed.ranks import ranks_of
from fastgrad.distributed.replicas import Replica, outline
from fastgrad.kernels.interface import converted, state_dtype
from fastgrad.optim import operands
from fastgrad.optim.base import Optimizer, own_gradient
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import is_sparse


class _Gradient(NamedTuple):
    """One rank's gradient of one parameter: on the host, in at least float32."""

    values: Array
    rows: Array | None  # Which rows the values are, if not all.


class DataParallel(Replica):
    """Averages gradients over the ranks of `comm`, by default all, before each step.

    Making one copies rank 0's parameters and optimizer state to the other ranks.
    """

    def __init__(self, optimizer: Optimizer, comm: Any = None) -> None:
        super().__init__(optimizer, ranks_of(comm))

    def step(self, grads: Sequence[Any] | None = None, *, samples: float | None = None) -> None:
        """Step by the mean of the ranks' gradients, which are `grads` or else each `.grad`.

        If shards differ in size, give the number of `samples` that this rank's loss is the mean
        of. The gradients of a rank with none are ignored, and a missing gradient counts as zero.
        """
        with self._ranks.together("step") as meeting:
            weight = 1.0 if samples is None else float(samples)
            if not 0 <= weight < math.inf:
                raise ValueError(f"samples must be finite and not negative, got {samples}.")
            params = self._params()
            own = _gradients(grads if weight else [None] * len(params), params)
            meeting.agree(giving_samples=samples is not None, **outline(self.optimizer))
            dense = {i for i, grad in enumerate(own) if grad and grad.rows is None}
            meeting.offer((weight, dense, [None if i in dense else g for i, g in enumerate(own)]))
        weights, dense_on_each, sparse_on_each = zip(*meeting.offers, strict=True)
        fractions = [weight / (sum(weights) or 1) for weight in weights]

        # Row-sparse gradients came with the meeting. They stay sparse, so that updates stay lazy.
        places, fraction = sorted(set().union(*dense_on_each)), fractions[self._ranks.rank]
        sums = self._ranks.add([_dense(own[i], params[i], fraction) for i in places])
        dense_means, means = dict(zip(places, sums, strict=True)), []
        for i, (param, *parts) in enumerate(zip(params, *sparse_on_each, strict=True)):
            mean = dense_means[i] if i in dense_means else _row_sparse(parts, param, fractions)
            means.append(param.with_values(mean) if i in dense_means and is_sparse(param) else mean)
        self.optimizer.step(means)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the optimizer's state, which is the same on every rank."""
        return self.optimizer.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load the optimizer's state. Every rank must call this, and all take rank 0's."""
        with self._ranks.together("load_state_dict") as meeting:
            meeting.offer(None if self._ranks.rank else saved)
        self.optimizer.load_state_dict(meeting.offers[0])


def _shape_and_dtype(param: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape of a parameter's dense gradient, and the dtype in which it is summed."""
    array = operands.target(param, "A parameter")
    return array.shape, state_dtype(array.dtype)


def _gradients(grads: Sequence[Any] | None, params: list[Any]) -> list[_Gradient | None]:
    grads = list(map(own_gradient, params)) if grads is None else grads
    if not isinstance(grads, list | tuple) or len(grads) != len(params):
        raise ValueError(f"grads must be a list of {len(params)}, one for each parameter.")
    return list(map(_checked, grads, params))


def _checked(grad: Any, param: Any) -> _Gradient | None:
    if grad is None:
        return None
    (values, rows), (shape, dtype) = operands.gradient(grad, param), _shape_and_dtype(param)
    if rows is None and values.shape != shape:
        raise ValueError(f"grad must have shape {shape}, but has shape {values.shape}.")
    numbers = None if rows is None else to_host(rows.numbers)
    return _Gradient(to_host(converted(values, dtype)), numbers)


def _dense(grad: _Gradient | None, param: Any, fraction: float) -> Array:
    if grad and grad.rows is None:
        return np.asarray(fraction * grad.values)
    total = np.zeros(*_shape_and_dtype(param))
    if grad and grad.rows is not None:
        np.add.at(total, grad.rows, fraction * grad.values)
    return total


def _row_sparse(grads: list[_Gradient | None], param: Any, fractions: list[float]) -> Tensor | None:
    parts = [
        (g.rows, fraction * g.values) for g, fraction in zip(grads, fractions, strict=True) if g
    ]
    if not parts:
        return None
    listed, values = map(np.concatenate, zip(*parts, strict=True))
    rows, places = np.unique(listed, return_inverse=True)
    total = np.zeros((len(rows), *values.shape[1:]), values.dtype)
    np.add.at(total, places, values)
    pattern = RowPattern(_shape_and_dtype(param)[0], to_backend(rows, np.int64))
    return with_layout(wrap(to_backend(total.reshape(-1))), None, pattern)
