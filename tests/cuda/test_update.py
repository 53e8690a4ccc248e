"""What is particular to updates on CUDA: the gate, the launches, and repeatability."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.kernels import cuda, reference
from tests.kernels.updates import UPDATES, Problem, outcome
from tests.support import assert_close, assert_equal, put

from .launches import on_cuda, recorded_launches
from .standin import host_waits

pytestmark = on_cuda


def problems(rng, moments, dtype="f4"):
    dtypes = dtype, dtype
    return [
        Problem(rng, (1, 20_000), dtypes, moments),
        Problem(rng, (100, 68), dtypes, moments, rows=rng.zipf(1.5, 200) % 100),
        Problem(rng, (100, 68), dtypes, moments, rows=rng.zipf(1.5, 200) % 100, per_row=True),
    ]


@pytest.mark.parametrize("rule", ["wngrad", "adam"])
def test_an_open_gate_with_the_rate_and_the_scale_on_the_device(rng, rule):
    update, moments = UPDATES[rule], UPDATES[rule].rule.moments
    batch = problems(rng, moments)
    on_device = update._replace(lr=put([update.lr]), scale=put([0.5]), gate=put([True]))
    ours, _ = outcome(cuda, put, batch, on_device)
    expected, _ = outcome(reference, np.array, batch, update._replace(scale=0.5))
    for actual, wanted in zip(ours, expected, strict=True):
        assert_close(actual, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("rule", ["wngrad", "adam"])
def test_a_shut_gate_writes_nothing_and_follows_no_row(rng, rule):
    update, moments = UPDATES[rule], UPDATES[rule].rule.moments
    batch = problems(rng, moments)
    for problem in batch[1:]:
        problem.rows[:3] = 2**40, -(2**40), 100
    ours, _ = outcome(cuda, put, batch, update._replace(gate=put([False])))
    for actual, before in zip(ours, [a for p in batch for a in p.arrays], strict=True):
        assert_equal(actual, before)


def test_steps_repeat_bit_for_bit(rng):
    update = UPDATES["wngrad"]
    for _ in range(6):  # Only now and then does the order of a sum reach its last bit.
        batch = problems(rng, 0, "f8")
        first, _ = outcome(cuda, put, batch, update)
        # The emulator reverses its blocks at every launch, so this one turns the next two round.
        outcome(cuda, put, [Problem(rng, (1, 1), ("f8", "f8"), 0)], update._replace(advances=False))
        for again, once in zip(outcome(cuda, put, batch, update)[0], first, strict=True):
            assert_equal(again, once)


def test_two_launches_serve_many_parameters():
    params = [put(np.zeros(size, np.float32)) for size in range(1, 41)]
    optimizer = fg.optim.Adam(params, lr=0.5, check_finite=False)
    with recorded_launches() as launches:
        optimizer.step([np.ones_like(param) for param in params])
    assert [launch.name.partition("_")[0] for launch in launches] == ["update<adam", "finish<adam"]
    assert_close(np.concatenate(params), np.full(820, -0.5), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["WNGrad", "SGD", "Adam", "Adagrad"])
def test_clipping_and_skipping_never_wait(name, dtype):
    params = [put(np.ones((3, 2), dtype)), put(np.ones(5, dtype))[::2]]
    with host_waits() as waits:
        optimizer = getattr(fg.optim, name)(params, max_grad_norm=1.0, skip_nonfinite=True)
        optimizer.step([param * np.inf for param in params])
        optimizer.step(params)
    assert waits == []
    assert all(((param > 0) & (param < 1)).all() for param in params)


def test_steps_by_rows_never_wait():
    table, b, rows = put(np.zeros((5, 2))), put(np.ones(5)), put([3, 1, 3])
    grad, lr = put(np.ones((3, 2))), put([1.0])
    with host_waits() as waits:
        fg.optim.wngrad_step(table, b, grad, lr, indices=rows)
        fg.optim.sparse_wngrad(table, put(np.ones(1, "f4")), rows, grad, lr, epsilon=0)
    assert waits == []
    assert_close(table[:, 0], [0, 1 - 1 / 3, 0, 2 - 2 / 9, 0], rtol=1e-8)


def test_host_and_device_parameters_share_one_norm():
    params = [np.zeros(1), put(np.zeros(1))]
    optimizer = fg.optim.SGD(params, lr=1, max_grad_norm=1, skip_nonfinite=True)
    optimizer.step([[1], [np.nan]])
    optimizer.step([[3], [4]])
    assert_close(params[0], [-0.6], rtol=1e-6)
    assert_close(params[1], [-0.8], rtol=1e-6)
