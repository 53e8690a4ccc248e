import math
import sys

import pytest
from scipy import optimize, stats

import fastgrad as fg
from fastgrad.privacy.accounting import Phase, epsilon_of

pytestmark = pytest.mark.own_process  # No backend takes part.


def gaussian_epsilon(deviation, delta):
    """The Gaussian mechanism's exact curve, from Balle and Wang (2018)."""

    def excess(epsilon):
        near, far = (sign / (2 * deviation) - epsilon * deviation for sign in (1, -1))
        return stats.norm.cdf(near) - math.exp(epsilon) * stats.norm.cdf(far) - delta

    return optimize.brentq(excess, 0, 100)


def test_sixty_epochs_of_mnist_spend_the_known_epsilon():
    assert epsilon_of([Phase(1.1, 256 / 60000, 14_063)], 1e-5) == pytest.approx(2.38, abs=0.005)


def test_whole_batches_compose_to_one_gaussian_and_are_never_understated():
    history = [Phase(8.0, 1.0, 10), Phase(4.0, 1.0, 3), Phase(8.0, 1.0, 6)]
    exact = gaussian_epsilon((16 / 8**2 + 3 / 4**2) ** -0.5, 1e-6)
    assert exact <= epsilon_of(history, 1e-6) < exact * 1.001


def test_no_steps_spend_nothing_and_no_noise_spends_everything():
    assert epsilon_of([], 1e-5) == 0
    assert epsilon_of([Phase(1.0, 0.1, 5), Phase(0.0, 0.1, 1)], 1e-5) == math.inf


def test_noise_that_would_exhaust_the_accountant_is_refused():
    with pytest.raises(ValueError, match="would exhaust the memory"):
        epsilon_of([Phase(0.001, 0.1, 5)], 1e-5)


@pytest.mark.parametrize(("epsilon", "rate", "steps"), [(3, 0.02, 2000), (0.1, 1, 3)])
def test_the_noise_multiplier_is_just_enough(epsilon, rate, steps):
    noise = fg.privacy.noise_multiplier(epsilon, 1e-5, rate, steps)
    enough, too_little = (epsilon_of([Phase(n, rate, steps)], 1e-5) for n in (noise, noise * 0.999))
    assert enough <= epsilon < too_little


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"epsilon": 0}, ValueError, "epsilon must be above 0"),
        ({"epsilon": math.nan}, ValueError, "epsilon must be above 0"),
        ({"epsilon": "8"}, TypeError, "epsilon must be a number"),
        ({"delta": 1}, ValueError, "delta must be above 0 and below 1"),
        ({"delta": 1e-30}, ValueError, "No noise multiplier"),
        ({"sample_rate": 250}, ValueError, "batch_size / dataset_size"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"steps": 2.5}, TypeError, "steps must be an integer"),
    ],
)
def test_bad_targets_are_refused(change, error, message):
    target = {"epsilon": 8, "delta": 1e-5, "sample_rate": 0.1, "steps": 10}
    with pytest.raises(error, match=message):
        fg.privacy.noise_multiplier(**target | change)


def test_a_missing_accountant_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match=r"fastgrad\[privacy\]"):
        fg.privacy.noise_multiplier(8, 1e-5, 0.1, 10)
