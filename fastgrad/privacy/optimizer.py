"""`PrivateOptimizer`: the method of Abadi et al., "Deep learning with differential privacy"."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array
from fastgrad.backend.choice import library
from fastgrad.backend.noise import noised
from fastgrad.distributed.ranks import Ranks, ranks_of
from fastgrad.distributed.replicas import Replica, outline
from fastgrad.optim.base import Optimizer
from fastgrad.per_sample.grads import per_sample_grads
from fastgrad.privacy import arguments
from fastgrad.privacy.accounting import epsilon_of
from fastgrad.privacy.keys import fresh_key, poisson_rows
from fastgrad.privacy.ledger import Ledger
from fastgrad.tensor.core import Tensor


class PrivateOptimizer(Replica):
    """Makes an optimizer's updates differentially private.

    A step clips each sample's gradient to `max_norm`, sums them, adds Gaussian noise of deviation
    `noise_multiplier * max_norm` to every element, divides by `batch_size` and updates. Those two
    attributes may be changed between steps. `batch_size` is the mean size of a batch.

    A `seed` repeats a run, and must then be unguessable and stay secret. With `assume_poisson`,
    you vouch for batches of your own. With an MPI `comm`, its ranks share each batch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_norm: float,
        noise_multiplier: float,
        batch_size: int,
        dataset_size: int,
        seed: int | None = None,
        assume_poisson: bool = False,
        comm: Any = None,
    ) -> None:
        ranks = Ranks() if comm is None else ranks_of(comm)
        with ranks.together("PrivateOptimizer"):
            self.max_norm, self.noise_multiplier = max_norm, noise_multiplier
            self._batch_size = arguments.integer("batch_size", batch_size, 1)
            self._dataset_size = arguments.integer("dataset_size", dataset_size, self._batch_size)
            self._seed = None if seed is None else arguments.integer("seed", seed, 0)
            if not isinstance(assume_poisson, bool):
                raise TypeError(f"assume_poisson must be True or False, not {assume_poisson!r}.")
            self._assume_poisson, self._ledger = assume_poisson, Ledger()
            self._strengths()
        super().__init__(optimizer, ranks)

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

    def _strengths(self) -> tuple[float, float]:
        noise = arguments.real("noise_multiplier", self.noise_multiplier, zero=True)
        return arguments.real("max_norm", self.max_norm), noise

    def batches(self, epochs: float = 1) -> Iterator[NDArray[np.int64]]:
        """Yield the row numbers of `ceil(epochs * dataset_size / batch_size)` Poisson batches.

        Each row joins each batch independently, so a batch may be empty. It still needs its step.
        """
        count = arguments.real("epochs", epochs, zero=True) * self._dataset_size / self._batch_size
        return (self._next_batch() for _ in range(math.ceil(round(count, 6))))

    def _next_batch(self) -> NDArray[np.int64]:
        ranks, number = self._ranks, self._ledger.batches
        with ranks.together("batches") as meeting:
            meeting.agree(
                batch=number, batch_size=self._batch_size, dataset_size=self._dataset_size
            )
            meeting.offer(None if ranks.rank else fresh_key(self._seed, "batch", number))
        rows = poisson_rows(meeting.offers[0], self._dataset_size, self.sample_rate)
        own = rows[
            len(rows) * ranks.rank // ranks.size : len(rows) * (ranks.rank + 1) // ranks.size
        ]
        self._ledger = self._ledger.after_batch(len(own))
        return own

    def step(self, losses: Tensor) -> None:
        """Update every parameter that requires grad, given one loss for each row of the batch."""
        ledger, ranks = self._ledger, self._ranks
        with ranks.together("step") as meeting:
            (max_norm, noise), params = self._strengths(), self._params()
            sums = _clipped_sums(losses, params, max_norm)
            if ranks.size > 1:
                meeting.agree(history=ledger.history, batch_size=self._batch_size)
                meeting.agree(max_norm=max_norm, noise_multiplier=noise, **outline(self.optimizer))
                meeting.agree(trained=list(sums))
            meeting.offer(ledger.objection_to_step(len(losses)))
        objection = next(filter(None, meeting.offers), None)

        for i, total in sums.items():
            if ranks.rank == 0:  # The noise enters the sum over ranks once.
                key = fresh_key(self._seed, "noise", ledger.steps, i)
                sums[i] = noised(total, key, noise * max_norm, 1 / self._batch_size)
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

    def epsilon(self, delta: float) -> float:
        """Return the epsilon that the steps so far have spent, at this `delta`."""
        if not self._assume_poisson and (objection := self._ledger.objection()):
            raise RuntimeError(
                f"Epsilon is unknown, because {objection}. Follow each batch from batches(), empty "
                "ones too, by exactly one step with one loss for each row, and ask after the step. "
                "If you draw Poisson batches yourself, pass assume_poisson=True."
            )
        return epsilon_of(self._ledger.history, delta)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the optimizer's state and of the history, with no seed or key."""
        return {"optimizer": self.optimizer.state_dict(), **self._ledger.saved()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take on what `state_dict` returned: all of it, or nothing if it does not fit.

        The arguments given to this object stay as they are, and hold for the steps to come.
        """
        try:
            ledger, inner = Ledger.loaded(saved), saved["optimizer"]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"This state is not from a PrivateOptimizer, or it is damaged: {error!r}."
            ) from error
        self.optimizer.load_state_dict(inner)
        self._ledger = ledger


def _clipped_sums(losses: Tensor, params: list[Any], max_norm: float) -> dict[int, Array]:
    """Return the clipped sums in at least float32, by the positions of the trained parameters."""
    if not all(isinstance(param, Tensor) for param in params):
        raise TypeError("Private training needs tensors as parameters, not plain arrays.")
    trained = {i: param for i, param in enumerate(params) if param.requires_grad}
    if isinstance(losses, Tensor) and losses.shape == (0,):  # It need not come from the model.
        return {i: library().zeros(p.shape, _wide(p)) for i, p in trained.items()}
    sums = per_sample_grads(losses, trained.values())._clipped_arrays(max_norm)
    pairs = zip(trained.items(), sums, strict=True)
    return {i: library().asarray(total, _wide(param)) for (i, param), total in pairs}


def _wide(param: Tensor) -> np.dtype[Any]:
    return np.promote_types(param.dtype, np.float32)
