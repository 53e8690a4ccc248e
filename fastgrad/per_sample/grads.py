"""`per_sample_grads`, and what it returns."""

import functools
import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastgrad.backend import Array, checks
from fastgrad.backend.choice import library, on_device
from fastgrad.per_sample.shares import OnlyValid, Share, Total
from fastgrad.per_sample.walk import uses_of
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import plain, wrap


class PerSampleGrads:
    """The gradient of each sample's loss. Get one from `per_sample_grads`.

    A product's gradients stay as their two factors, so only `grads[w]` costs B times the memory
    of `w`. The factors are saved values: use this before an optimizer or `detach()` changes them.
    """

    def __init__(self, params: list[Tensor], shares: list[Share]) -> None:
        self._params, self._shares = params, shares

    def __getitem__(self, param: Tensor) -> Tensor:
        """Return the gradients of `param`, of shape (B, *param.shape)."""
        for own, share in zip(self._params, self._shares, strict=True):
            if own is param:
                with np.errstate(all="ignore"):
                    return wrap(share.form(slice(None)).astype(param.dtype, copy=False))
        raise KeyError("Index the gradients by one of the tensors given to per_sample_grads.")

    __iter__ = None  # Otherwise Python would try grads[0], grads[1], ...

    @functools.cached_property
    @np.errstate(all="ignore")
    def _norms(self) -> Array:
        return np.sqrt(sum(share.squares() for share in self._shares))

    @np.errstate(over="ignore")
    def norms(self) -> Tensor:
        """Return each sample's gradient norm over all the parameters, in at least float32."""
        return wrap(
            self._norms.astype(np.result_type(np.float32, *(param.dtype for param in self._params)))
        )

    def weighted_sum(self, weights: Any) -> list[Tensor]:
        """Return, for each parameter, the sum of sample i's gradient times `weights[i]`."""
        values, batch = plain(weights, "weighted_sum")._array, self._shares[0].batch
        if values.shape != (batch,):
            raise ValueError(f"weights must have shape ({batch},), but has shape {values.shape}.")
        return self._sum(values.astype(np.float64), None)

    def clipped_sum(self, max_norm: float) -> list[Tensor]:
        """Return, for each parameter, the sum of gradients scaled by `min(1, max_norm / norm)`.

        A sample whose norm is not finite is dropped, with a warning.
        """
        max_norm = float(max_norm)
        if not 0 < max_norm < math.inf:
            raise ValueError(f"max_norm must be positive and finite, got {max_norm}.")
        finite = np.isfinite(self._norms)
        all_finite = finite.all()
        checks.require(all_finite, _warn_of_dropped_samples)
        weights = np.where(finite, max_norm / np.maximum(self._norms, max_norm), 0)
        return self._sum(weights, finite if on_device(finite) or not all_finite else None)

    @np.errstate(all="ignore")
    def _sum(self, weights: Array, kept: Array | None) -> list[Tensor]:
        return [
            wrap(library().asarray(share.weighted_sum(weights, kept), param.dtype))
            for param, share in zip(self._params, self._shares, strict=True)
        ]


def _warn_of_dropped_samples() -> None:
    warnings.warn(
        "clipped_sum dropped samples whose gradient norm is not finite; norms() shows which.",
        RuntimeWarning,
        stacklevel=4,
    )


def per_sample_grads(losses: Tensor, params: Iterable[Tensor] | Tensor) -> PerSampleGrads:
    """Return the gradient of each of `losses`, of shape (B,), in each of the leaves `params`.

    Row i is the gradient of `losses[i]`, or this raises. It takes one backward pass, and leaves
    the graph and every `.grad` as they are. A hidden loss counts as zero.
    """
    if not isinstance(losses, Tensor):
        raise TypeError(f"losses must be a tensor, not {type(losses).__name__}.")
    if losses.ndim != 1:
        raise ValueError(
            f'losses must have shape (B,), but has shape {losses.shape}; use reduction="none", '
            "and sum any other axes."
        )
    params = [params] if isinstance(params, Tensor) else list(params)
    leaves = [param._history() if isinstance(param, Tensor) else None for param in params]
    nodes = [node for node in leaves if node is not None and node.op is None]
    if not params or len(set(nodes)) < len(params):
        raise ValueError(
            "params must be one or more distinct leaf tensors that require grad. Leave out frozen "
            "ones, as in [p for p in params if p.requires_grad], and pass a view's base."
        )

    uses = uses_of(set(nodes), losses._required_history())
    shares = [
        uses[node][0]
        if len(uses[node]) == 1
        else Total(uses[node], len(losses), node.shape, node.dtype)
        for node in nodes
    ]
    if losses._valid is not None:
        shares = [OnlyValid(share, losses._valid) for share in shares]
    return PerSampleGrads(params, shares)
