"""`per_sample_grads`, and what it returns."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastgrad.autograd.mode import require_outside_grad
from fastgrad.backend import Array, cached_property
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import on_device
from fastgrad.per_sample.forms import PerSampleGrad, joint_norm
from fastgrad.per_sample.sample_ids import Cotangent
from fastgrad.per_sample.walk import per_sample_walk
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import bare_array


class PerSampleGrads:
    """The gradient of each sample's loss, from `per_sample_grads` or `from_factors`.

    A product's gradients stay as their two factors, so only `grads[w]` costs B times the memory
    of `w`. The factors are saved values: use this before an optimizer or `detach()` changes them.
    """

    def __init__(
        self,
        grads: list[PerSampleGrad],
        dtypes: list[np.dtype[Any]],
        params: list[Tensor] | None = None,
    ) -> None:
        """Without `params`, it is indexed by position and gives arrays."""
        self._grads, self._dtypes, self._params = grads, dtypes, params
        self._xp, self._batch = grads[0].xp, grads[0].batch

    @np.errstate(all="ignore")
    def _result(self, array: Array, dtype: np.dtype[Any]) -> Any:
        array = self._xp.asarray(array, dtype)
        return array if self._params is None else wrap(array)

    def _for_each(self, compute: Callable[[PerSampleGrad], Array]) -> list[Any]:
        with np.errstate(all="ignore"):
            return list(map(self._result, map(compute, self._grads), self._dtypes))

    @np.errstate(all="ignore")
    def __getitem__(self, param: Tensor | int) -> Any:
        """Return the gradients of `param`, of shape (B, *param.shape)."""
        if self._params is None:
            i = operator.index(param)
        elif (i := next((i for i, own in enumerate(self._params) if own is param), -1)) < 0:
            raise KeyError("Index the gradients by one of the tensors given to per_sample_grads.")
        return self._result(self._grads[i].form(slice(None)), self._dtypes[i])

    __iter__ = None  # Otherwise Python would try grads[0], grads[1], ...

    @cached_property
    @np.errstate(all="ignore")
    def _norms(self) -> Array:
        return joint_norm([grad.norms() for grad in self._grads])

    def norms(self) -> Any:
        """Return each sample's gradient norm over all the parameters, in at least float32."""
        return self._result(self._norms.copy(), np.result_type(np.float32, *self._dtypes))

    @np.errstate(all="ignore")
    def gram(self) -> Any:
        """Return the (B, B) inner products between the samples' gradients, in at least float32."""
        total: Any = sum(grad.gram() for grad in self._grads)
        return self._result(total, np.result_type(np.float32, *self._dtypes))

    def variance(self) -> list[Any]:
        """Return, for each parameter, its gradient's variance over the samples, with ddof 0."""
        return self._for_each(lambda grad: grad.variance())

    def weighted_sum(self, weights: Any) -> list[Any]:
        """Return, for each parameter, the sum of sample i's gradient times `weights[i]`."""
        weights = weights.detach() if isinstance(weights, Tensor) else weights
        values = to_library(bare_array(weights, "weighted_sum"), self._xp).astype(np.float64)
        if values.shape != (self._batch,):
            raise ValueError(f"weights must have shape ({self._batch},), but has {values.shape}.")
        return self._for_each(lambda grad: grad.weighted_sum(values, None))

    def clipped_sum(self, max_norm: float) -> list[Any]:
        """Return, for each parameter, the sum of gradients scaled by `min(1, max_norm / norm)`.

        A sample whose norm is not finite is dropped, with a warning.
        """
        return list(map(self._result, self._clipped_arrays(max_norm), self._dtypes))

    @np.errstate(all="ignore")
    def _clipped_arrays(self, max_norm: float) -> list[Array]:
        """Return the clipped sums in new memory, not yet rounded to the parameters' dtypes."""
        max_norm = float(max_norm)
        if not 0 < max_norm < math.inf:
            raise ValueError(f"max_norm must be positive and finite, got {max_norm}.")
        finite = np.isfinite(self._norms)
        all_finite = finite.all()
        checks.require(all_finite, _warn_of_dropped_samples)
        weights = np.where(finite, max_norm / np.maximum(self._norms, max_norm), 0)
        kept = finite if on_device(finite) or not all_finite else None
        # Float64 weights would promote every factor, so use float32 unless a weight underflows.
        narrow = np.float64 not in self._dtypes and not on_device(weights)
        if narrow and (weights >= np.finfo(np.float32).tiny).all():
            weights = weights.astype(np.float32)
        return [grad.weighted_sum(weights, kept) for grad in self._grads]


def _warn_of_dropped_samples() -> None:
    warnings.warn(
        "clipped_sum dropped samples whose gradient norm is not finite; norms() shows which.",
        RuntimeWarning,
        stacklevel=6,
    )


def per_sample_grads(losses: Tensor, params: Iterable[Tensor] | Tensor) -> PerSampleGrads:
    """Return the gradient of each of `losses`, of shape (B,), in each of the leaves `params`.

    Row i is the gradient of `losses[i]`, or this raises. It takes one backward pass, and leaves
    the graph and every `.grad` as they are. A hidden loss counts as zero.
    """
    require_outside_grad("per_sample_grads")
    if not isinstance(losses, Tensor):
        raise TypeError(f"losses must be a tensor, not {type(losses).__name__}.")
    if losses.ndim != 1:
        raise ValueError(
            f'losses must have shape (B,), but has shape {losses.shape}; use reduction="none", '
            "and sum any other axes."
        )
    params = [params] if isinstance(params, Tensor) or not np.iterable(params) else list(params)
    if others := [type(param).__name__ for param in params if not isinstance(param, Tensor)]:
        raise TypeError(f"params must be tensors, as from a model's parameters(), not {others[0]}.")
    leaves = [param._history() for param in params]
    if any(param._pattern is not None for param in params):
        raise TypeError(
            "params must be strided. Track a list of values, and make the sparse tensor from it "
            "with with_values."
        )
    nodes = [node for node in leaves if node is not None and node.op is None]
    if not params or len(set(nodes)) < len(params):
        raise ValueError(
            "params must be one or more distinct leaf tensors that require grad. Leave out frozen "
            "ones, as in [p for p in params if p.requires_grad], and pass a view's base."
        )

    losses = losses.to_dense()
    root, seed, _ = losses._seeded(np.ones_like(losses._array))
    cotangent = Cotangent(seed, losses._valid, np.arange(len(seed), dtype=np.int32))
    grads = per_sample_walk(nodes, root, cotangent, len(seed))
    return PerSampleGrads(grads, [node.dtype for node in nodes], params)
