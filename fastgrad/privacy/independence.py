"""Tests that no row's loss or gradient depends on the other rows of its batch."""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fastgrad.autograd.mode import mode, require_outside_private_step, switched
from fastgrad.backend import cached_property
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.groups.rescaling import norms
from fastgrad.nn.module import Module
from fastgrad.per_sample.grads import PerSampleGrads, per_sample_grads
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import zero_filled

LossFunction: TypeAlias = Callable[[Any], Tensor]

_EARLY_TESTS, _INTERVAL = (10, 100), 400  # In steps. Zero weights can hide mixing at first.


def picked(rows: Any, places: Sequence[int]) -> Any:
    """Return some of a batch's rows by position, in the container that it has."""
    if isinstance(rows, list | tuple):
        return [rows[place] for place in places]
    rows = np.asarray(rows) if isinstance(rows, range) else getattr(rows, "iloc", rows)
    return rows[list(places)]  # PyTorch would take an array of one place for an integer.


def losses_of(loss_fn: LossFunction, rows: Any) -> Tensor:
    """Return `loss_fn(rows)`. Raise if it writes to a model's parameters or buffers."""
    with switched(private=True, lent=[]):
        losses = loss_fn(rows)
        # `.data` hands out copies here, so a copy that differs, NaN aside, was written to.
        if any(((own != copy) & ((own == own) | (copy == copy))).any() for own, copy in mode.lent):
            require_outside_private_step()
    if not isinstance(losses, Tensor) or losses.shape != (len(rows),):
        got = f"shape {losses.shape}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(
            f"loss_fn must give a tensor with one loss for each row, of shape ({len(rows)},), but "
            f'gave {got}; use reduction="none", and sum any other axes.'
        )
    return losses


def _norm(arrays: Iterable[Any]) -> float:
    return math.hypot(*(float(norms(array, tuple(range(array.ndim)))) for array in arrays))


class _Run:
    """The losses and the gradients of some rows, without dropout."""

    def __init__(self, loss_fn: LossFunction, rows: Any, params: list[Tensor]) -> None:
        with switched(drops_out=False):
            losses = losses_of(loss_fn, rows)
        self._graph = losses, params
        self.losses = to_host(zero_filled(losses.detach().to_dense())._array)

    @cached_property
    def grads(self) -> PerSampleGrads:
        return per_sample_grads(*self._graph)

    def gradient(self, row: int) -> list[Any]:
        return [grad.rows(slice(row, row + 1)).astype(np.float64) for grad in self.grads._grads]


class _Trial:
    """Some rows run as one batch, to compare with the same rows run in smaller batches."""

    @np.errstate(all="ignore")
    def __init__(self, loss_fn: LossFunction, rows: Any, params: list[Tensor]) -> None:
        self._loss_fn, self._rows, self._params = loss_fn, rows, params
        self.together = _Run(loss_fn, rows, params)
        losses = abs(self.together.losses).astype(float)
        self.norms = to_host(self.together.grads._norms)
        self.finite = np.isfinite(losses) & np.isfinite(self.norms)
        dtypes = self.together.losses.dtype, *(param.dtype for param in params)
        eps = max(float(np.finfo(dtype).eps) for dtype in dtypes)
        # A result that is nearly 0 has the rounding errors of a typical one.
        losses, sizes = (np.maximum(x, _typical(x[self.finite])) for x in (losses, self.norms))
        # Frozen layers may be float32. A small loss may be a difference of large, rounded values.
        cancelled = 4 * eps * sizes * _norm(param._array for param in params) / losses
        slack = max(eps, 2.0**-23) ** 0.5 + np.minimum(np.nan_to_num(cancelled), 0.1)
        self._allowed = {"loss": slack * losses, "gradient": slack * sizes}

    @np.errstate(all="ignore")
    def difference(self, places: Sequence[int], gradient: bool = True) -> tuple[str, int] | None:
        """Run the rows at `places` alone. Return ("loss" or "gradient", row) if one differs.

        With `gradient`, the row with the largest gradient norm has its gradient compared too.
        """
        places = list(places)
        apart = _Run(self._loss_fn, picked(self._rows, places), self._params)
        ours, theirs = self.together.losses[places], apart.losses
        same = abs(ours - theirs) <= self._allowed["loss"][places]
        same |= (ours == theirs) | ~(np.isfinite(ours) | np.isfinite(theirs))
        if not (same | (~self.finite[places] & np.isfinite(ours))).all():
            return "loss", places[int(same.argmin())]
        there = int(np.where(self.finite, self.norms, 0)[places].argmax())
        if gradient and self.finite[row := places[there]]:
            pairs = zip(self.together.gradient(row), apart.gradient(there), strict=True)
            if not _norm(a - b for a, b in pairs) <= self._allowed["gradient"][row]:
                return "gradient", row
        return None

    def error(self, what: str, row: int) -> RuntimeError:
        if self.difference(range(len(self.finite)), gradient=False):
            return RuntimeError(
                "loss_fn gives other results each time, so it cannot be tested for rows that "
                "depend on each other. Take its randomness from fastgrad's dropout, or draw it "
                "beforehand for each row. If you are sure of it, pass assume_independent=True."
            )
        return RuntimeError(
            f"loss_fn mixes samples: the {what} of rows[{row}] changes with the other rows. "
            "Compute nothing across rows, such as a batch's mean, size or maximum, or negatives "
            "from the batch."
        )


def _typical(sizes: Any) -> float:
    return float(np.median(sizes)) if sizes.size else 0.0


def check_independent(loss_fn: LossFunction, rows: Any, params: Iterable[Tensor] | Tensor) -> None:
    """Raise RuntimeError if a row's loss or gradient is not the same alone as among `rows`.

    `loss_fn(rows)` returns one loss for each row. This sees the mixing that a backward pass cannot,
    through untracked data or `detach`. A private step does as much on a few rows by itself.
    """
    if len(rows) < 2:
        raise ValueError(f"It takes at least 2 rows to see mixing, but got {len(rows)}.")
    params = [params] if isinstance(params, Tensor) else list(params)
    trial = _Trial(loss_fn, picked(rows, range(len(rows))), params)
    if not trial.finite.all():
        raise ValueError(
            "A loss or a gradient is not finite, and cannot be compared; use other rows."
        )
    for row in range(len(rows)):
        if found := trial.difference([row]):
            raise trial.error(*found)


class SpotChecks:
    """Tests a loss function when its code is new, and now and then after that."""

    def __init__(self) -> None:
        self._uses: dict[int, int] = {}  # By the hash of its code.

    def before_step(
        self, loss_fn: LossFunction, rows: Any, max_rows: int, params: list[Tensor], max_norm: float
    ) -> None:
        """Test `loss_fn` on up to `max_rows` rows if a test is due, and raise if that fails."""
        if (count := min(len(rows), max_rows)) < 2:
            return
        code = hash(_code_of(loss_fn))
        uses = self._uses.get(code, 0)
        if uses in _EARLY_TESTS or not uses % _INTERVAL:
            spread = [i * len(rows) // count for i in range(count)]
            trial = _Trial(loss_fn, picked(rows, spread), params)
            if found := _spot_check(trial):
                if not trial.norms.sum() < 1e-3 * max_norm:
                    raise trial.error(*found)
                return  # At an exact fit there is only rounding to compare, so the next step tests.
        self._uses[code] = uses + 1


def _spot_check(trial: _Trial) -> tuple[str, int] | None:
    # A row with no gradient may have none in any batch, so the steepest is the one run alone.
    steepest, *others = np.argsort(-np.where(trial.finite, trial.norms, 0)).tolist()
    for places in ([steepest], sorted(others)[::2]):
        found = trial.difference(places)
        if found and found[0] == "gradient":  # Rounding may put one row across a kink.
            other_rows = [row for row in others if row != found[1] and trial.norms[row]]
            found = trial.difference(other_rows[:1]) if other_rows else found
        if found:
            return found
    return None


def _code_of(root: Any) -> frozenset[Any]:
    """Return the code of a callable, and of those that it holds or names in its own module."""
    found, seen, pending = set[Any](), set[int](), [root]
    for function in pending:
        if not callable(function) or id(function) in seen:
            continue
        seen.add(id(function))
        if isinstance(function, functools.partial):
            pending += function.func, *function.args, *function.keywords.values()
        elif isinstance(function, types.MethodType):
            found.add(type(function.__self__))
            pending += function.__func__, *getattr(function.__self__, "__dict__", {}).values()
        elif isinstance(function, types.FunctionType):
            scope = function.__globals__
            found.add(function.__code__)
            for named in map(scope.get, function.__code__.co_names):
                if not isinstance(named, types.FunctionType) or named.__globals__ is scope:
                    pending.append(named)
            pending += function.__defaults__ or ()
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # Not assigned yet.
                    pending.append(cell.cell_contents)
        else:
            members = function._members() if isinstance(function, Module) else ()
            found.update([type(function), *(type(member) for _, member in members)])
    return frozenset(found)
