"""`per_sample_grads`, and what it returns."""

import functools
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.mode import require_outside_grad
from fastgrad.backend import Array, cached_property
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.launch.products import matmul
from fastgrad.per_sample import arguments
from fastgrad.per_sample.clipping import clipping
from fastgrad.per_sample.forms import Dense, Moments, PerSampleGrad, gram, joint_norm, zero_dropped
from fastgrad.per_sample.sample_ids import Cotangent
from fastgrad.per_sample.sketch import Sketch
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
        self._by_passes = {i: grad for i, grad in enumerate(grads) if grad.takes_passes}
        self._direct = {i: grad for i, grad in enumerate(grads) if not grad.takes_passes}

    @np.errstate(all="ignore")
    def _result(self, array: Array, dtype: np.dtype[Any]) -> Any:
        array = self._xp.asarray(array, dtype)
        return array if self._params is None else wrap(array)

    def _results(self, by_position: dict[int, Array]) -> list[Any]:
        parts = zip(_in_order(by_position), self._grads, self._dtypes, strict=True)
        return [self._result(array.reshape(grad.shape), dtype) for array, grad, dtype in parts]

    @np.errstate(all="ignore")
    def __getitem__(self, param: Tensor | int) -> Any:
        """Return the gradients of `param`, of shape (B, *param.shape)."""
        if self._params is None:
            i = operator.index(param)
        elif (i := next((i for i, own in enumerate(self._params) if own is param), -1)) < 0:
            raise KeyError("Index the gradients by one of the tensors given to per_sample_grads.")
        return self._result(self._grads[i].form(slice(None)), self._dtypes[i])

    __iter__ = None  # Otherwise Python would try grads[0], grads[1], ...

    @property
    def _wide(self) -> np.dtype[Any]:
        return np.result_type(np.float32, *self._dtypes)

    def _formed(self) -> Iterator[tuple[slice, dict[int, Dense]]]:
        """Yield a few samples at a time, with their gradients for the parameters in `_by_passes`.

        So one backward pass for each sample serves all of those.
        """
        if grads := self._by_passes:
            size = sum(grad.size for grad in grads.values())
            for samples in self._grads[0].chunks(size // 4):
                yield samples, {i: Dense(grad.rows(samples)) for i, grad in grads.items()}

    def _stored(self) -> list[PerSampleGrad]:
        """Return the gradients, with those in `_by_passes` formed for the whole batch."""
        rows: dict[int, Array] = {}
        for samples, formed in self._formed():
            for i, grad in formed.items():
                part = grad.rows(slice(None))
                if i not in rows:
                    rows[i] = self._xp.empty((self._batch, grad.size), part.dtype)
                rows[i][samples] = part
        return [Dense(rows[i]) if i in rows else grad for i, grad in enumerate(self._grads)]

    @cached_property
    @np.errstate(all="ignore")
    def _direct_norms(self) -> dict[int, Array]:
        return {i: grad.norms() for i, grad in self._direct.items()}

    @cached_property
    @np.errstate(all="ignore")
    def _parameter_norms(self) -> list[Array]:
        return self._all_norms([_norms_of(formed) for _, formed in self._formed()])

    def _all_norms(self, chunks: list[dict[int, Array]]) -> list[Array]:
        """Return each parameter's norms, given those of the chunks from `_formed`."""
        joined = {i: np.concatenate([chunk[i] for chunk in chunks]) for i in self._by_passes}
        return _in_order(self._direct_norms | joined)

    @cached_property
    @np.errstate(all="ignore")
    def _norms(self) -> Array:
        return joint_norm(self._parameter_norms)

    def norms(self, per_parameter: bool = False) -> Any:
        """Return each sample's gradient norm over all the parameters, in at least float32.

        With `per_parameter`, return each parameter's apart, in the shape (B, parameters).
        """
        norms = np.stack(self._parameter_norms, 1) if per_parameter else self._norms.copy()
        return self._result(norms, self._wide)

    @np.errstate(all="ignore")
    def gram(self, other: "PerSampleGrads | None" = None) -> Any:
        """Return the inner products between the samples' gradients, in at least float32.

        They have the shape (B, B), or (B, B') with those of `other`: another batch's gradients,
        for the same parameters in the same order or for those of another copy of the model.
        """
        other = self if other is None else self._comparable(other)
        ours = self._stored()
        pairs = zip(ours, ours if other is self else other._stored(), strict=True)
        total = functools.reduce(np.add, itertools.starmap(gram, pairs))
        return self._result(total, np.result_type(self._wide, other._wide))

    def _comparable(self, other: Any) -> "PerSampleGrads":
        if not isinstance(other, PerSampleGrads):
            raise TypeError(
                f"gram takes another batch's per_sample_grads, not {type(other).__name__}."
            )
        ours, theirs = ([grad.shape for grad in each._grads] for each in (self, other))
        places = {id(param): i for i, param in enumerate(self._params or ())}
        is_moved = any(places.get(id(param), i) != i for i, param in enumerate(other._params or ()))
        if ours != theirs or is_moved:
            raise ValueError(
                "gram needs both batches' gradients for the same parameters in the same order, "
                + (
                    f"but got the shapes {ours} and {theirs}."
                    if ours != theirs
                    else "but it differs."
                )
            )
        if other._xp is not self._xp:
            raise ValueError("gram needs both batches in one place, but only one is on a GPU.")
        return other

    @np.errstate(all="ignore")
    def project(self, dim: int, seed: int) -> Any:
        """Return a random projection of each sample's gradient, of shape (B, dim).

        Their inner products are those of the gradients on average, with a deviation of about
        `1 / sqrt(dim)` times the two norms. The linear map depends only on `dim`, `seed` and the
        parameters' shapes and order, so it is the same for every batch.
        """
        dim, seed = arguments.integer("dim", dim, 1), arguments.integer("seed", seed, 0)

        def sketch(i: int) -> Sketch:
            return Sketch(self._grads[i].shape, dim, seed, i, self._xp)

        out = self._xp.zeros((self._batch, dim), self._wide)
        if not self._batch:
            return self._result(out, self._wide)
        for i, grad in self._direct.items():
            out += grad.project(sketch(i))
        sketches = {i: sketch(i) for i in self._by_passes}
        for samples, formed in self._formed():
            for i, grad in formed.items():
                out[samples] += grad.project(sketches[i])
        return self._result(out, self._wide)

    @np.errstate(all="ignore")
    def variance(self) -> list[Any]:
        """Return, for each parameter, its gradient's variance over the samples, with ddof 0."""
        moments: dict[int, Moments] = {}
        for _, formed in self._formed():
            for i, grad in formed.items():
                part = Moments.of(grad.rows(slice(None)))
                moments[i] = moments[i].merged(part) if i in moments else part
        found = {i: part.variance() for i, part in moments.items()}
        return self._results(found | {i: grad.variance() for i, grad in self._direct.items()})

    @np.errstate(all="ignore")
    def weighted_sum(self, weights: Any) -> list[Any]:
        """Return, for each parameter, the sum of sample i's gradient times `weights[i]`."""
        weights = weights.detach() if isinstance(weights, Tensor) else weights
        values = to_library(bare_array(weights, "weighted_sum"), self._xp).astype(np.float64)
        if values.shape != (self._batch,):
            raise ValueError(f"weights must have shape ({self._batch},), but has {values.shape}.")
        sums = {i: grad.weighted_sum(values, None) for i, grad in self._direct.items()}
        for samples, formed in self._formed():
            for i, grad in formed.items():
                _add(sums, i, grad, values[samples], None)
        return self._results(sums)

    def clipped_sum(self, max_norm: float | Sequence[float]) -> list[Any]:
        """Return, for each parameter, the sum of gradients scaled by `min(1, max_norm / norm)`.

        With a list of one `max_norm` for each parameter, each is clipped by its own norm.
        A sample whose norm is not finite is dropped from all the sums, with a warning.
        """
        return list(map(self._result, self._clipped_arrays(max_norm), self._dtypes))

    @np.errstate(all="ignore")
    def _clipped_arrays(self, max_norm: float | Sequence[float]) -> list[Array]:
        """Return the clipped sums in new memory, not yet rounded to the parameters' dtypes."""
        limits = arguments.limits(max_norm, len(self._grads))
        narrow = np.float64 not in self._dtypes
        sums, measured = dict[int, Array](), []
        for samples, formed in self._formed():  # Measured and summed in the same passes.
            measured.append(_norms_of(formed))
            others = {i: norms[samples] for i, norms in self._direct_norms.items()}
            weights, kept, _ = clipping(_in_order(others | measured[-1]), limits, narrow)
            for i, grad in formed.items():
                _add(sums, i, grad, weights[i], kept)
        self._parameter_norms = self._all_norms(measured)
        weights, kept, self._norms = clipping(self._parameter_norms, limits, narrow)
        if kept is not None:
            checks.require(kept.all(), _warn_of_dropped_samples)
        sums |= {i: grad.weighted_sum(weights[i], kept) for i, grad in self._direct.items()}
        return [
            total.reshape(g.shape) for total, g in zip(_in_order(sums), self._grads, strict=True)
        ]


def _in_order(by_position: dict[int, Array]) -> list[Array]:
    return [by_position[i] for i in range(len(by_position))]


def _norms_of(formed: dict[int, Dense]) -> dict[int, Array]:
    return {i: grad.norms() for i, grad in formed.items()}


def _add(sums: dict[int, Array], i: int, grad: Dense, weights: Array, kept: Array | None) -> None:
    rows = zero_dropped(kept, slice(None), grad.rows(slice(None)))
    part = weights * rows[0] if len(rows) == 1 else matmul(weights, rows)
    sums[i] = np.add(sums[i], part, out=sums[i]) if i in sums else part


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
