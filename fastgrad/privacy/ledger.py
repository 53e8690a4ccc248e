"""The record of a private run: which steps were taken, and whether they followed the batches."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastgrad.privacy import arguments
from fastgrad.privacy.accounting import Phase, checked_phase, steps_by_settings


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Each event returns a new ledger, so a call that fails can leave the old one in place."""

    history: tuple[Phase, ...] = ()
    batches: int = 0  # How many have been drawn.
    waiting: int | None = None  # The size of the batch that awaits its step.
    breach: str | None = None  # How the rule of one step for each batch was first broken.

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.history)

    def after_batch(self, size: int) -> "Ledger":
        return Ledger(self.history, self.batches + 1, size, self.objection())

    def objection(self) -> str | None:
        """Return why epsilon cannot be computed for Poisson sampling, or None if it can."""
        if self.breach or self.waiting is None:
            return self.breach
        return f"batch {self.batches} was not followed by a step"

    def objection_to_step(self, losses: int) -> str | None:
        """Return why a step on this many losses does not match the waiting batch, or None."""
        if self.waiting is None:
            return f"step {self.steps + 1} had no batch of its own from batches()"
        if losses != self.waiting:
            return f"step {self.steps + 1} did not have one loss for each row of its batch"
        return None

    def after_step(self, noise: float, sample_rate: float, objection: str | None) -> "Ledger":
        earlier, count = self.history, 0
        if earlier and earlier[-1][:2] == (noise, sample_rate):
            earlier, count = earlier[:-1], earlier[-1].steps
        history = *earlier, Phase(noise, sample_rate, count + 1)
        return Ledger(history, self.batches, None, self.breach or objection)

    def merged(self, loaded: "Ledger") -> "Ledger":
        """Return `loaded` plus any steps that only this ledger has, so that none is forgotten."""
        ours, theirs = steps_by_settings(self.history), steps_by_settings(loaded.history)
        beyond = ours - theirs
        history = *loaded.history, *(Phase(*settings, steps) for settings, steps in beyond.items())
        batches = max(self.batches - (self.waiting is not None), loaded.batches)
        if not theirs - ours:
            history = self.history
        return Ledger(history, batches, None, self.breach or loaded.breach)

    def saved(self) -> dict[str, Any]:
        """Return plain values. A batch that awaits its step is left for a resumed run to draw."""
        return {
            "history": [phase._asdict() for phase in self.history],
            "batches": self.batches - (self.waiting is not None),
            "breach": self.breach,
        }

    @staticmethod
    def loaded(saved: Mapping[str, Any]) -> "Ledger":
        history = tuple(checked_phase(**phase) for phase in saved["history"])
        breach = None if saved["breach"] is None else str(saved["breach"])
        return Ledger(history, arguments.integer("batches", saved["batches"], 0), None, breach)
