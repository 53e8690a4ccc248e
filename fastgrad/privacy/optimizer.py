"""`PrivateOptimizer`: the method of Abadi et al., "Deep learning with differential privacy"."""

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array, atomic, cached_property
from fastgrad.backend.device import pool
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.floats import working_dtype
from fastgrad.distributed.ranks import Ranks, ranks_of
from fastgrad.distributed.replicas import Replica, outline
from fastgrad.optim.base import Optimizer
from fastgrad.per_sample.grads import per_sample_grads
from fastgrad.privacy import arguments
from fastgrad.privacy.accounting import epsilon_of
from fastgrad.privacy.independence import LossFunction, SpotChecks, losses_of, picked
from fastgrad.privacy.keys import fresh_key, poisson_rows
from fastgrad.privacy.ledger import Ledger
from fastgrad.privacy.noise import noised
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import zeros
from fastgrad.tensor.shapes import concatenate

P = ParamSpec("P")
R = TypeVar("R")
MaxNorm: TypeAlias = float | list[float]

# Each object's lock, by process id: a fork may inherit a lock that is held. They are kept outside
# the objects so that those can be copied and pickled.
_locks: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def _locked(method: Callable[P, R]) -> Callable[P, R]:
    """Let one thread at a time into an object's methods."""

    @functools.wraps(method)
    def locked(*args: P.args, **kwargs: P.kwargs) -> R:
        with _locks.setdefault(args[0], {}).setdefault(os.getpid(), threading.RLock()):
            return method(*args, **kwargs)

    return locked


class PrivateOptimizer(Replica):
    """Makes an optimizer's updates differentially private.

    A step clips each sample's gradient to `max_norm`, sums them, adds Gaussian noise of deviation
    `noise_multiplier * max_norm` to every element, divides by `batch_size` and updates. Those two
    attributes may be changed between steps. `batch_size` is the mean size of a batch.

    `max_norm` may be a list, with a limit for each of the optimizer's parameters. The noise then
    follows the root of the summed squares of those that are trained.

    A `seed` repeats a run, and must then be unguessable and stay secret. With `assume_poisson`,
    you vouch for batches of your own, and with `assume_independent` for each loss depending on
    its own row alone. With an MPI `comm`, its ranks share each batch.
    """

    _assume_independent = False  # Older pickles lack it.

    def __init__(
        self,
        optimizer: Optimizer,
        max_norm: float | Sequence[float],
        noise_multiplier: float,
        batch_size: int,
        dataset_size: int,
        seed: int | None = None,
        assume_poisson: bool = False,
        comm: Any = None,
        *,
        assume_independent: bool = False,
    ) -> None:
        ranks = Ranks() if comm is None else ranks_of(comm)
        with ranks.together("PrivateOptimizer"):
            self.max_norm, self.noise_multiplier = max_norm, noise_multiplier
            self._batch_size = arguments.integer("batch_size", batch_size, 1)
            self._dataset_size = arguments.integer("dataset_size", dataset_size, self._batch_size)
            self._seed = None if seed is None else arguments.integer("seed", seed, 0)
            self._assume_poisson = arguments.flag("assume_poisson", assume_poisson)
            self._assume_independent = arguments.flag("assume_independent", assume_independent)
            self._ledger = Ledger()
            if isinstance(optimizer, Optimizer):  # Anything else is refused below.
                self.optimizer = optimizer
                self._strengths()
        super().__init__(optimizer, ranks)

    @cached_property
    def _checks(self) -> SpotChecks:
        return SpotChecks()

    @property
    def batch_size(self) -> int:
        """The mean number of rows in a batch, over all ranks."""
        return self._batch_size

    @property
    def dataset_size(self) -> int:
        """The number of rows that batches are drawn from."""
        return self._dataset_size

    @property
    def sample_rate(self) -> float:
        """The probability with which a row joins a batch."""
        return self._batch_size / self._dataset_size

    @property
    def steps(self) -> int:
        """How many steps have been taken, those of a loaded history included."""
        return self._ledger.steps

    def _strengths(self) -> tuple[MaxNorm, float]:
        """Return `max_norm` and `noise_multiplier`, checked, as users may set them at any time."""
        noise = arguments.real("noise_multiplier", self.noise_multiplier, zero=True)
        return arguments.max_norm(self.max_norm, len(self._params())), noise

    def batches(
        self, epochs: float | None = None, *, until_step: int | None = None
    ) -> Iterator[NDArray[np.int64]]:
        """Yield the row numbers of Poisson batches, for `epochs` (by default 1) or `until_step`.

        An epoch is `dataset_size / batch_size` batches, and the total is rounded up. `until_step`
        stops when `steps` gets there, so that a resumed run ends where it was planned to.
        Each row joins each batch independently, so a batch may be empty. It still needs its step.
        """
        if until_step is None:
            epochs = arguments.real("epochs", 1 if epochs is None else epochs, zero=True)
            count = math.ceil(round(epochs * self._dataset_size / self._batch_size, 6))
            return (self._next_batch() for _ in range(count))
        if epochs is not None:
            raise TypeError("batches takes epochs or until_step, but not both.")
        return self._batches_until(arguments.integer("until_step", until_step, 0))

    def _batches_until(self, last: int) -> Iterator[NDArray[np.int64]]:
        for _ in range(last - self.steps):  # So that a loop which takes no steps ends too.
            if self.steps < last:
                yield self._next_batch()

    @_locked
    def _next_batch(self) -> NDArray[np.int64]:
        ranks, number = self._ranks, self._ledger.batches
        with ranks.together("batches") as meeting:
            meeting.agree(
                batch=number, batch_size=self._batch_size, dataset_size=self._dataset_size
            )
            purpose = "batch", number, self._batch_size, self._dataset_size
            meeting.offer(None if ranks.rank else fresh_key(self._seed, *purpose))
        rows = poisson_rows(meeting.offers[0], self._dataset_size, self.sample_rate)
        start, stop = (len(rows) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        own = rows[start:stop]
        self._ledger = self._ledger.after_batch(len(own))
        return own

    @_locked
    def step(
        self, loss_fn: LossFunction, rows: Any = None, *, micro_batch: int | None = None
    ) -> Tensor:
        """Update every parameter that requires grad, and return the rows' losses, untracked.

        `loss_fn(rows)` gives one loss for each row. With `micro_batch`, it gets that many rows at a
        time. Now and then it is called again, to test that no row's loss depends on another row.
        """
        ledger, ranks = self._ledger, self._ranks
        with ranks.together("step") as meeting:
            (max_norm, noise), params = self._strengths(), self._params()
            sums, losses = self._clipped_sums(loss_fn, rows, micro_batch, max_norm)
            settings: dict[str, Any] = {"max_norm": max_norm, "noise_multiplier": noise}
            settings["trained"] = list(sums)
            if ranks.size > 1 or self._seed is not None:
                settings |= {"history": ledger.history, "batch_size": self._batch_size}
                settings |= {"dataset_size": self._dataset_size, **outline(self.optimizer)}
            meeting.agree(**settings)
            meeting.offer(ledger.objection_to_step(len(losses)))
        objection = next(filter(None, meeting.offers), None)

        # The key depends on the settings, since noise that two steps share can be subtracted out.
        secret = fresh_key(self._seed, "noise", type(self.optimizer).__name__, settings)
        # The most by which one row can move the sums, taken together.
        limits = _limits_of(sums, max_norm)
        sensitivity = math.hypot(*limits) if isinstance(limits, list) else limits
        for i, total in sums.items():
            if ranks.rank == 0:  # The noise enters the sum over ranks once.
                key = fresh_key(int.from_bytes(secret), i)
                sums[i] = noised(total, key, noise * sensitivity, 1 / self._batch_size)
            else:
                sums[i] = total / self._batch_size
        grads = dict(zip(sums, ranks.add(list(sums.values())), strict=True))

        # Counted first, so that an interrupt cannot leave an update uncounted.
        self._ledger = ledger.after_step(noise, self.sample_rate, objection)
        try:
            self.optimizer.step([grads.get(i) for i in range(len(params))])
        except (FloatingPointError, TypeError, ValueError):  # It refused, and wrote nothing.
            self._ledger = ledger
            raise
        return losses

    def _clipped_sums(
        self, loss_fn: LossFunction, rows: Any, micro_batch: int | None, max_norm: MaxNorm
    ) -> tuple[dict[int, Array], Tensor]:
        """Return the sums, in at least float32 and by the parameters' positions, and the losses."""
        if not callable(loss_fn) or not isinstance(rows, Sized):
            raise TypeError(
                "step takes a function and the batch that it is for: step(loss_fn, rows)."
            )
        if isinstance(rows, Mapping | Set):
            raise TypeError(
                f"rows must be in order, as row numbers are, but is a {type(rows).__name__}. Pass "
                "the batch from batches(), and look up its data in loss_fn."
            )
        if not all(isinstance(param, Tensor) for param in self._params()):
            raise TypeError("Private training needs tensors as parameters, not plain arrays.")
        trained = {i: param for i, param in enumerate(self._params()) if param.requires_grad}
        params, places = list(trained.values()), range(len(rows))
        size = len(rows)
        if micro_batch is not None:
            size = arguments.integer("micro_batch", micro_batch, 1)
        if not len(rows):
            return {
                i: library().zeros(p.shape, working_dtype(p._array)) for i, p in trained.items()
            }, zeros(0)
        max_norm = _limits_of(trained, max_norm)
        if not self._assume_independent:
            least = min(max_norm, default=0) if isinstance(max_norm, list) else max_norm
            self._checks.before_step(loss_fn, rows, size, params, least)
        sums, parts = list[Array](), []
        for start in range(0, len(rows), size):
            if size < len(rows):  # Or each length of padding would leave its own blocks behind.
                pool.release_at_next_miss()
            chunk = picked(rows, places[start : start + size])
            more, losses = _clipped(loss_fn, chunk, params, max_norm)
            parts.append(losses)
            for total in sums:
                total += more.pop(0)
            sums = sums or more
        return dict(zip(trained, sums, strict=True)), concatenate(parts)

    def epsilon(self, delta: float) -> float:
        """Return the epsilon that the steps so far have spent, at this `delta`."""
        if not self._assume_poisson and (objection := self._ledger.objection()):
            raise RuntimeError(
                f"Epsilon is unknown, because {objection}. Follow each batch from batches(), empty "
                "ones too, by exactly one step with one loss for each row, and ask after the step. "
                "If you draw Poisson batches yourself, pass assume_poisson=True."
            )
        return epsilon_of(self._ledger.history, delta)

    @_locked
    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the optimizer's state and of the history, with no seed or key."""
        return {"optimizer": self.optimizer.state_dict(), **self._ledger.saved()}

    @_locked
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take on what `state_dict` returned: all of it, or nothing if it does not fit.

        The arguments given to this object stay as they are, and hold for the steps to come. What
        it has spent stays spent.
        """
        try:
            ledger, inner = Ledger.loaded(saved), saved["optimizer"]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"This state is not from a PrivateOptimizer, or it is damaged: {error!r}."
            ) from error
        with atomic():
            self.optimizer.load_state_dict(inner)
            self._ledger = self._ledger.merged(ledger)


def _limits_of(positions: Iterable[int], max_norm: MaxNorm) -> MaxNorm:
    return [max_norm[i] for i in positions] if isinstance(max_norm, list) else max_norm


def _clipped(
    loss_fn: LossFunction, rows: Any, params: list[Tensor], max_norm: MaxNorm
) -> tuple[list[Array], Tensor]:
    """Return some rows' clipped sums and their losses, and let their graph go."""
    losses = losses_of(loss_fn, rows)
    sums = per_sample_grads(losses, params)._clipped_arrays(max_norm)
    pairs = zip(params, sums, strict=True)
    return [
        library().asarray(total, working_dtype(param._array)) for param, total in pairs
    ], losses.detach()
