"""Work is counted here, and timed in `benchmarks/per_sample/queries.py`."""

import numpy as np
import pytest

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from fastgrad.privacy import PrivateOptimizer
from tests.support import assert_close, gradients_one_by_one

BATCH, LAYERS = 3, 4
QUERIES = {
    "norms": lambda grads, params: grads.norms(),
    "clipped_sum": lambda grads, params: (grads.clipped_sum(1), grads.norms()),
    "weighted_sum": lambda grads, params: grads.weighted_sum(np.ones(BATCH)),
    "variance": lambda grads, params: grads.variance(),
    "gram": lambda grads, params: grads.gram(),
    "project": lambda grads, params: grads.project(4, 0),
    "every gradient": lambda grads, params: [grads[param] for param in params],
}


@pytest.fixture
def towers(rng):
    """Return a loss function, its parameters, and a list of its shared tower's backward steps."""
    params = [fg.tensor(rng.normal(size=(5, 5)), requires_grad=True) for _ in range(LAYERS)]
    x, public, steps = rng.normal(size=(BATCH, 5)), rng.normal(size=(6, 5)), []
    counted = fg.custom_vjp(np.positive, lambda grad, out, x: steps.append(1) or grad)

    def losses(rows):
        own, shared, total = x[rows], public, 0
        for w in params:  # The samples meet the branch at every depth.
            own, shared = np.tanh(own @ w), counted(np.tanh(shared @ w))
            total = total + (own @ shared.T).logsumexp(1)
        return total

    return losses, params, steps


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_a_query_takes_one_pass_through_a_shared_branch_for_each_sample(towers, monkeypatch, query):
    monkeypatch.setattr("fastgrad.per_sample.forms.CHUNK", 1)
    losses, params, steps = towers
    query(fg.per_sample_grads(losses(np.arange(BATCH)), params), params)
    assert len(steps) == BATCH * LAYERS


def test_one_parameter_of_a_large_branch_does_not_keep_the_others(towers, monkeypatch):
    monkeypatch.setattr("fastgrad.per_sample.branch.MOST_HELD", 1)
    losses, params, steps = towers
    losses = losses(np.arange(BATCH))
    grads = fg.per_sample_grads(losses, params)
    found = [grads[param] for param in params]
    assert len(steps) == 2 * BATCH * LAYERS
    assert_close(np.stack(found), gradients_one_by_one(losses, params))


def test_a_private_step_s_own_test_takes_few_passes(towers, monkeypatch):
    monkeypatch.setattr("fastgrad.per_sample.forms.CHUNK", 1)
    losses, params, steps = towers
    PrivateOptimizer(fg.optim.SGD(params, lr=0.1), 1, 1, BATCH, 10).step(losses, np.arange(BATCH))
    assert len(steps) <= (2 * BATCH + 4) * LAYERS


def test_a_penalty_takes_one_pass_for_all_samples(rng):
    w, steps = fg.ones(3, requires_grad=True), []
    counted = fg.custom_vjp(np.positive, lambda grad, out, x: steps.append(1) or grad)
    fg.per_sample_grads(rng.normal(size=(9, 3)) @ w + counted(w * w).sum(), w).clipped_sum(1)
    assert len(steps) == 1


@pytest.mark.parametrize("width", [16, 128])
def test_uneven_users_take_the_memory_of_even_ones(rng, width):
    model = fg.nn.Sequential(
        fg.nn.Linear(128, width), fg.nn.LayerNorm(width), fg.nn.Linear(width, 1)
    )
    rows, peaks = model(rng.normal(size=(512, 128)).astype(np.float32))[:, 0] ** 2, []
    for users in (np.arange(512) // 8, np.maximum(np.arange(512) - 448, 0)):
        losses = fg.group_reduce(rows, rng.permutation(users), "sum")

        def clipped(losses=losses):
            return fg.per_sample_grads(losses, model.parameters()).clipped_sum(1)

        clipped()
        peaks.append(peak_bytes(clipped))
    assert peaks[1] < 1.5 * peaks[0]
