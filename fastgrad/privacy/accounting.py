"""From noise to epsilon and back, by `dp-accounting`'s privacy loss distributions."""

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastgrad.privacy import arguments

# The accountant's time and memory grow as 1 / noise².
_LEAST_NOISE = 0.1
_MOST_NOISE = 1e6
_SPACING = 1e-4  # Of the grid of privacy losses.
_PRECISION = 1e-4  # Of a noise multiplier that is searched for, relative.


class Phase(NamedTuple):
    """Consecutive steps with the same settings."""

    noise_multiplier: float
    sample_rate: float
    steps: int


def checked_phase(noise_multiplier: Any, sample_rate: Any, steps: Any) -> Phase:
    return Phase(
        arguments.real("noise_multiplier", noise_multiplier, zero=True),
        arguments.rate(sample_rate),
        arguments.integer("steps", steps, 1),
    )


def _library() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            'Privacy accounting needs dp-accounting; install it, or "fastgrad[privacy]".'
        ) from error
    return dp_accounting


def steps_by_settings(history: Iterable[Phase]) -> collections.Counter[tuple[float, float]]:
    """Return how many steps each pair of a noise multiplier and a sample rate has had."""
    counts = collections.Counter[tuple[float, float]]()
    for noise, sample_rate, steps in history:
        counts[noise, sample_rate] += steps
    return counts


def epsilon_of(history: Iterable[Phase], delta: float, spacing: float = _SPACING) -> float:
    """Return an upper bound on the epsilon that these steps spend, for add-or-remove neighbours."""
    delta = arguments.real("delta", delta, below=1)
    counts = steps_by_settings(history)
    if any(noise == 0 for noise, _ in counts):
        return math.inf
    library = _library()
    accountant = library.pld.PLDAccountant(library.NeighboringRelation.ADD_OR_REMOVE_ONE, spacing)
    for (noise, sample_rate), steps in counts.items():
        if noise < _LEAST_NOISE:
            raise ValueError(
                f"A noise_multiplier of {noise:g} protects next to nothing, and accounting for it "
                f"would exhaust the memory; train with at least {_LEAST_NOISE}."
            )
        step = library.PoissonSampledDpEvent(sample_rate, library.GaussianDpEvent(noise))
        accountant.compose(step, steps)
    return float(accountant.get_epsilon(delta))


def noise_multiplier(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """Return the least noise multiplier, within 0.1%, with which `steps` steps spend `epsilon`.

    It errs towards more noise. `sample_rate` is `batch_size / dataset_size`.
    """
    from scipy.optimize import brentq

    target, phase = arguments.real("epsilon", epsilon), checked_phase(1, sample_rate, steps)
    # The search uses a coarser grid, which is quicker. Its error grows as `steps * spacing**2`.
    coarse = max(_SPACING, min(_SPACING * target, math.sqrt(_PRECISION * target / phase.steps)))

    @functools.cache
    def slack(noise: float, spacing: float = coarse) -> float:
        """Nearly linear in the noise, so that few trials find its zero."""
        if not _LEAST_NOISE <= noise <= _MOST_NOISE:
            raise ValueError(
                f"No noise multiplier from {_LEAST_NOISE} to {_MOST_NOISE:g} spends epsilon "
                f"{epsilon} at delta {delta}; choose an epsilon nearer 1, and a delta such as 1e-5."
            )
        spent = epsilon_of([phase._replace(noise_multiplier=noise)], delta, spacing)
        return target / max(spent, target / 1e6) - 1

    # Trials with much noise are the quick ones, so the search comes from that side.
    high = 4.0
    while slack(high) < 0:
        high *= 4
    while slack(low := high * (0.5 if high > 1 else 0.75)) >= 0:
        high = low
    found = brentq(slack, low, high, rtol=_PRECISION) * (1 + 2 * _PRECISION)
    while slack(found, _SPACING) < 0:
        found *= 1 + _PRECISION
    return float(found)
