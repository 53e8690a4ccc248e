"""Uses by operations that users wrote, which have no rule for sample ids.

Running the gradient once for each sample, on the whole batch, is always right, and costs the square
of the batch. Two shortcuts are linear. Neither is taken on trust: each must first predict what the
operation returns when every sample's cotangent is given a random weight.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.autograd.storage import unpack
from fastgrad.backend import Array, cached_property
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.rescaling import norms
from fastgrad.ops.base import Opaque, Patch
from fastgrad.per_sample.sample_ids import NO_SAMPLE, SampleIds, collapse, compact, unread
from fastgrad.per_sample.uses import Use


class OpaqueUse(Use):
    """A use by a `custom_vjp`, whose sample ids are found by trial.

    An entry belongs to the one sample whose gradient is not 0 there.
    """

    op: Opaque

    @cached_property
    def sample_ids(self) -> SampleIds | None:
        if (ids := self._lined_up()) is not None:
            total: Any = super().gradient()[0]
            axes = tuple(axis for axis, n in enumerate(ids.shape) if n == 1)
            if self._predicts(lambda weights: total * library().asarray(weights[ids]), axes):
                self._total: Array = total.astype(self.node.dtype, copy=False)
                return compact(np.where(to_host(total) != 0, ids, NO_SAMPLE))
        # The samples' gradients are added up here, as a user's rule need not be linear.
        found, self._total = unread(self.node.shape), self.node.zeros()
        for sample in self._samples:
            part: Any = self.gradient(sample)[0]
            reached = to_host(part) != 0
            if (found[reached] != NO_SAMPLE).any():
                return None
            found[reached] = sample
            self._total += part.astype(self.node.dtype, copy=False)
        return compact(found)

    def gradient(self, sample: int | None = None) -> tuple[Array | Patch, Array | Patch | None]:
        if sample is None:
            return self._total, None
        if sample in self._own_rows:
            return self._of_rows(self._own_rows[sample]), None
        return super().gradient(sample)

    @cached_property
    def _samples(self) -> list[int]:
        ids = self.cotangent.sample_ids
        return list(np.unique(ids[ids != NO_SAMPLE]).tolist())

    def _lined_up(self) -> SampleIds | None:
        """Guess the input's ids: the result's, if the leading axes that tell samples apart fit."""
        ids, shape = self.cotangent.sample_ids, self.node.shape
        for count in range(1, min(ids.ndim, len(shape)) + 1):
            if (lead := collapse(ids, range(count, ids.ndim))) is not None:
                lengths = lead.shape[:count] + (1,) * (len(shape) - count)
                fits = all(n in (1, m) for n, m in zip(lengths, shape, strict=True))
                return lead.reshape(lengths) if fits and len(self._samples) > 1 else None
        return None

    @cached_property
    def _own_rows(self) -> dict[int, Array]:
        """Each sample's rows, if they alone give its gradient of an input that all rows share."""
        ids, batched = self.cotangent.sample_ids, self.op.batched
        by_row = collapse(ids, range(1, ids.ndim))
        if not batched or self.index in batched or by_row is None or len(self._samples) < 2:
            return {}
        order = np.argsort(by_row, axis=None, kind="stable")
        samples, starts = np.unique(by_row.reshape(-1)[order], return_index=True)
        rows = dict(zip(samples.tolist(), np.split(order, starts[1:]), strict=True))
        rows = {sample: library().asarray(rows[sample]) for sample in self._samples}

        def weighted_sum(weights: Array) -> Array:
            total = self.node.zeros().astype(np.float64)
            for sample in filter(weights.__getitem__, rows):
                total += weights[sample] * self._of_rows(rows[sample])
            return total

        # The rule may have rows of its own, in a keyword or a closure, that do not fit these.
        with contextlib.suppress(ValueError, IndexError):
            if self._predicts(weighted_sum, tuple(range(len(self.node.shape)))):
                return rows
        return {}

    def _of_rows(self, rows: Array) -> Any:
        out, *inputs = unpack(self.saved, self.op.name)
        own = (x[rows] if i in self.op.batched else x for i, x in enumerate(inputs))
        return self.op.vjp(self.index, self.cotangent.grad[rows], self.node.shape, out[rows], *own)

    def _predicts(self, expected: Callable[[Array], Array], axes: tuple[int, ...]) -> bool:
        """Return whether weighting the samples gives `expected(weights)`, by norms over `axes`.

        Any two samples differ in the first weights. The second are 0 or 1, so that what leaks to
        a sample of weight 0 shows however small it is. A NaN fails.
        """
        grad, ids = self.cotangent.grad, self.cotangent.sample_ids
        saved = unpack(self.saved, self.op.name)
        spread = np.random.default_rng(0).permutation(np.linspace(-2, 2, ids.max() + 1))
        limits = np.finfo(min(grad.dtype, self.node.dtype))
        for weights in (spread, spread >= 0):
            weights = np.append(weights, 0).astype(grad.dtype)  # The last is NO_SAMPLE's.
            weighted = grad * library().asarray(weights[ids])
            found: Any = self.op.vjp(self.index, weighted, self.node.shape, *saved)
            wanted = expected(weights)
            allowed = float(limits.eps) ** (2 / 3) * norms(wanted, axes) + float(limits.tiny)
            if not (norms(found - wanted, axes) <= allowed).all():
                return False
        return True
