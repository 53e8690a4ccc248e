import copy
import json
import math
import pickle

import numpy as np
import pytest
from scipy import stats

import fastgrad as fg
from fastgrad.backend.device import checks
from fastgrad.privacy import PrivateOptimizer
from fastgrad.privacy.accounting import Phase, epsilon_of
from tests.support import assert_close, assert_equal, get, run_python

SETTINGS = {"max_norm": 2.0, "noise_multiplier": 4.0, "batch_size": 4, "dataset_size": 40}
X = np.random.default_rng(1).normal(size=(40, 5))


def make(shapes=(5,), dtype=np.float64, kind=fg.optim.SGD, lr=1.0, **settings):
    params = [fg.tensor(np.zeros(shape, dtype), requires_grad=True) for shape in shapes]
    return PrivateOptimizer(kind(params, lr=lr), **SETTINGS | settings), *params


def values(param):
    return get(param._array).copy()


def losses_of(w):
    return lambda rows: (X[rows] @ w - 1) ** 2


def step_on(private, losses):
    """Step on losses that have been computed already."""
    return private.step(losses.__getitem__, range(len(losses)))


def train(private, epochs):
    (w,) = private.param_groups[0]["params"]
    batches = []
    for rows in private.batches(epochs):
        private.step(losses_of(w), rows)
        batches.append(rows.tolist())
    return batches, values(w).tolist()


def test_a_step_clips_each_sample_and_divides_by_the_expected_batch_size():
    private, w, b = make([2, ()], noise_multiplier=0, max_norm=5)
    step_on(private, np.array([[6.0, 8], [1, 0], [0, 0]]) @ w + np.array([0.0, 1, 10]) * b)
    assert_close(values(w), -np.array([3 + 1, 4]) / 4)
    assert_close(values(b), -np.array(1 + 5) / 4)
    assert w.grad is None
    assert private.steps == 1


@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_list_clips_each_parameter_by_its_own_norm(kind, micro_batch):
    private, w, frozen, b = make([2, 1, ()], noise_multiplier=0, max_norm=kind([5, 1e-3, 2]))
    frozen.requires_grad = False
    x, gains = np.array([[6.0, 8], [1, 0], [0, 0]]), np.array([1.0, 1, 10])
    private.step(lambda rows: x[rows] @ w + gains[rows] * b, range(3), micro_batch=micro_batch)
    assert_close(values(w), -np.array([3 + 1, 4]) / 4)
    assert_close(values(b), -np.array(1 + 1 + 2) / 4)


def test_noise_follows_the_root_of_the_trained_parameters_summed_squares():
    private, w, frozen, v = make([20_000, 1, 20_000], max_norm=[3, 100, 4], seed=0)
    frozen.requires_grad = False
    private.step(lambda rows: w[:1] * np.zeros(len(rows)), next(private.batches()))
    assert_close([values(w).std(), values(v).std()], [4 * 5 / 4] * 2, 0.02)
    assert private.epsilon(1e-5) == epsilon_of([Phase(4, 0.1, 1)], 1e-5)


def test_limits_with_one_root_share_no_noise():
    draws = []
    for max_norm in (5, [3, 4], [4, 3]):
        private, w, _ = make([5000, 1], max_norm=max_norm, seed=0)
        private.step(fg.zeros, [])
        draws.append(values(w))
    assert_close(np.corrcoef(draws), np.eye(3), 0, 0.05)


def test_a_run_with_a_list_of_limits_resumes(tmp_path):
    (whole, _), (first, v), (second, w) = (make(max_norm=[0.5], seed=7) for _ in range(3))
    train(first, 0.4)
    fg.save(tmp_path / "run", first.state_dict())
    second.load_state_dict(fg.load(tmp_path / "run"))
    w.data = values(v)
    assert train(second, 0.6)[1] == train(whole, 1)[1]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_empty_batch_is_noise_alone_and_is_counted(dtype):
    private, w = make([20_000], dtype, noise_multiplier=1, seed=0, assume_poisson=True)
    assert private.step(lambda _: pytest.fail("There is nothing to compute."), []).shape == (0,)
    assert stats.kstest(values(w).astype(float), stats.norm(0, 0.5).cdf).pvalue > 1e-3
    assert private.state_dict()["history"] == [Phase(1, 0.1, 1)._asdict()]


def test_untouched_rows_and_unused_parameters_get_noise_of_their_own_at_each_step():
    private, table, unused = make([(2000, 4)] * 2, seed=0)
    seen = [np.zeros((2000, 4))] * 2
    for _ in range(2):
        step_on(private, fg.nn.functional.embedding(np.array([3, 3]), table, sparse=True).sum(1))
        seen += values(table), values(unused)
    draws = (np.array(seen[2:]) - seen[:-2]).reshape(4, -1)
    assert draws.all()
    assert_close(draws.std(1), np.full(4, 2.0), 0.03)
    assert_close(np.corrcoef(draws), np.eye(4), 0, 0.04)


def test_a_frozen_parameter_is_left_alone():
    private, w, frozen = make([5, 5])
    frozen.requires_grad = False
    step_on(private, X[:3] @ (w + frozen))
    assert values(w).all()
    assert not values(frozen).any()


def test_float16_sums_are_not_rounded_to_float16_before_the_noise():
    private, w = make([1], np.float16, max_norm=5e4, noise_multiplier=0)
    step_on(private, np.full((4, 1), 3e4, np.float16) @ w)
    assert_equal(values(w), np.array([-3e4], np.float16))


def test_a_sample_that_is_not_finite_is_dropped():
    private, w = make([2], noise_multiplier=0, max_norm=1)
    with np.errstate(invalid="ignore"):
        losses = np.array([[3, 4], [np.inf, 0]]) @ w
    with pytest.warns(RuntimeWarning, match="dropped"):  # noqa: PT031
        step_on(private, losses)
        checks.settle()
    assert_close(values(w), -np.array([0.6, 0.8]) / 4)


def test_batches_are_poisson_samples():
    private, _ = make(batch_size=2, dataset_size=10, seed=0)
    batches = list(private.batches(epochs=800))
    assert len(batches) == 4000
    assert all(rows.dtype == np.int64 and (np.diff(rows) > 0).all() for rows in batches)
    joined = np.array([np.isin(range(10), rows) for rows in batches])
    assert_close(joined.mean(0), np.full(10, 0.2), 0, 0.025)
    assert_close(np.corrcoef(np.hstack([joined[1:], joined[:-1]]).T), np.eye(20), 0, 0.06)
    sizes = np.bincount(joined.sum(1), minlength=11) / 4000
    assert_close(sizes, stats.binom.pmf(range(11), 10, 0.2), 0, 0.02)


@pytest.mark.parametrize(
    ("epochs", "batch_size", "dataset_size", "count"),
    [(20, 250, 4000, 320), (1, 3, 10, 4), (0.07, 1, 100, 7), (0, 1, 5, 0), (3e-12, 9, 10**13, 4)],
)
def test_epochs_round_up_to_whole_batches(epochs, batch_size, dataset_size, count):
    private, _ = make(batch_size=batch_size, dataset_size=dataset_size)
    assert len(list(private.batches(epochs))) == count


def test_epsilon_follows_the_steps_and_changes_of_noise():
    private, _ = make()
    assert private.epsilon(1e-5) == 0
    train(private, 0.5)
    private.noise_multiplier = 8.0
    train(private, 0.2)
    assert private.epsilon(1e-5) == epsilon_of([Phase(4, 0.1, 5), Phase(8, 0.1, 2)], 1e-5) > 0


def no_batch(private, w):
    private.step(losses_of(w), [0, 1])


def skipped_batch(private, w):
    next(private.batches())


def two_steps(private, w):
    rows = next(private.batches())
    for _ in range(2):
        private.step(losses_of(w), rows)


def wrong_count(private, w):
    private.step(losses_of(w), np.append(next(private.batches()), 0))


def drawn_ahead(private, w):
    for rows in list(private.batches(0.2)):
        private.step(losses_of(w), rows)


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (no_batch, "step 1 had no batch"),
        (skipped_batch, "batch 1 was not followed by a step"),
        (two_steps, "step 2 had no batch"),
        (wrong_count, "step 1 did not have one loss for each row"),
        (drawn_ahead, "batch 1 was not followed by a step"),
    ],
)
def test_epsilon_is_refused_for_good_once_steps_and_batches_part(misuse, reason):
    (private, w), (resumed, _), (vouched, _) = make(), make(), make(assume_poisson=True)
    misuse(private, w)
    with pytest.raises(RuntimeError, match=reason):
        private.epsilon(1e-5)
    train(private, 0.1)
    for other in (resumed, vouched):
        other.load_state_dict(private.state_dict())
    with pytest.raises(RuntimeError, match=reason):
        resumed.epsilon(1e-5)
    assert vouched.epsilon(1e-5) == epsilon_of([Phase(4, 0.1, private.steps)], 1e-5)


def test_a_step_that_raises_changes_nothing_and_may_be_tried_again():
    private, w = make(seed=3, batch_size=20)
    rows = next(private.batches())
    h = X[rows] @ w
    with pytest.raises(RuntimeError, match="mixes samples"):
        step_on(private, (h - h.mean()) ** 2)
    with pytest.raises(ValueError, match='reduction="none"'):
        private.step(lambda _: h.sum(), rows)
    private.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr"):
        step_on(private, h)
    assert (private.steps, values(w).any()) == (0, False)
    private.lr = 1.0
    private.step(losses_of(w), rows)
    assert values(w).tolist() == train(make(seed=3, batch_size=20)[0], 0.5)[1]
    assert private.epsilon(1e-5) > 0


def test_an_interrupted_update_is_counted(monkeypatch):
    private, w = make()

    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(private.optimizer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        private.step(losses_of(w), [0])
    assert private.steps == 1


def test_a_seed_repeats_a_run_and_another_does_not():
    first, again, other = (train(make(seed=seed)[0], 1) for seed in (2**200, 2**200, 0))
    assert first == again
    assert first[0] != other[0]
    assert first[1] != other[1]


def test_sampling_and_noise_do_not_draw_on_each_other():
    (drawing, v), (stepping, w), (both, _) = (make(seed=5) for _ in range(3))
    assert [rows.tolist() for rows in drawing.batches()] == train(both, 1)[0]
    for private in (drawing, stepping):
        private.step(fg.zeros, [])
    assert_equal(values(v), values(w))


@pytest.mark.parametrize("awaiting_a_step", [False, True])
def test_a_resumed_run_continues_the_stream_and_the_history(tmp_path, awaiting_a_step):
    (whole, _), (first, v), (second, w) = (make(kind=fg.optim.Adam, seed=7) for _ in range(3))
    batches, final = train(whole, 1)
    train(first, 0.4)
    if awaiting_a_step:
        next(first.batches())
    fg.save(tmp_path / "run", first.state_dict())
    second.load_state_dict(fg.load(tmp_path / "run"))
    w.data = values(v)
    assert train(second, 0.6) == (batches[4:], final)
    assert second.epsilon(1e-5) == whole.epsilon(1e-5)


def test_until_step_ends_a_resumed_run_where_it_was_planned_to():
    (whole, _), (first, _), (second, w) = (make(seed=7) for _ in range(3))
    train(first, 0.4)
    remaining, seen = second.batches(until_step=10), []
    second.load_state_dict(first.state_dict())
    for rows in remaining:
        second.step(losses_of(w), rows)
        seen.append(rows.tolist())
    assert (second.steps, seen) == (10, train(whole, 1)[0][4:])
    assert not [*second.batches(until_step=10), *second.batches(until_step=3)]
    assert second.epsilon(1e-5) == whole.epsilon(1e-5)


def test_until_step_ends_however_many_steps_a_batch_gets():
    private, _ = make()
    assert len(list(private.batches(until_step=6))) == 6
    for _ in private.batches(until_step=6):
        private.step(fg.zeros, [])
        private.step(fg.zeros, [])
    assert private.steps == 6


def test_a_loaded_history_keeps_its_own_settings():
    (first, _), (second, _) = make(), make(noise_multiplier=5, batch_size=8)
    train(first, 0.3)
    second.load_state_dict(first.state_dict())
    train(second, 0.4)
    assert second.epsilon(1e-5) == epsilon_of([Phase(4, 0.1, 3), Phase(5, 0.2, 2)], 1e-5)


@pytest.mark.parametrize("seed", [None, 123456789])
def test_the_state_holds_no_secret(seed):
    private, _ = make(seed=seed)
    train(private, 0.3)
    saved = private.state_dict()
    del saved["optimizer"]
    history = [{"noise_multiplier": 4, "sample_rate": 0.1, "steps": 3}]
    assert json.loads(json.dumps(saved)) == {"history": history, "batches": 3, "breach": None}


def test_with_no_seed_nothing_repeats():
    private, _ = make()
    loaded, _ = make()
    loaded.load_state_dict(private.state_dict())
    twins = private, loaded, copy.deepcopy(private), pickle.loads(pickle.dumps(private))
    runs = set()
    for twin in twins:
        fg.manual_seed(0)
        twin.step(fg.zeros, [])
        runs |= {str(values(twin.param_groups[0]["params"][0])), str(list(twin.batches()))}
    assert len(runs) == 2 * len(twins)


@pytest.mark.own_process
def test_a_fork_draws_anew_and_training_loads_no_extra():
    output = run_python(
        """
        import os, sys, fastgrad as fg
        w = fg.zeros(3, requires_grad=True)
        private = fg.privacy.PrivateOptimizer(fg.optim.SGD([w], lr=1.0), 1.0, 1.0, 5, 10**6)
        private.step(fg.zeros, [])
        assert not {"dp_accounting", "mpi4py"} & set(sys.modules)
        if child := os.fork():
            os.waitpid(child, 0)
        private.step(fg.zeros, [])
        print(w.detach().tolist(), next(private.batches()).tolist(), sep="\\n")
        """
    )
    assert len(set(output.splitlines())) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["optimizer"],
        lambda state: None,
        lambda state: state | {"batches": -1},
        lambda state: state | {"history": [state["history"][0] | {"steps": -5}]},
        lambda state: state | {"history": [state["history"][0] | {"sample_rate": 2}]},
        lambda state: state | {"optimizer": {}},
    ],
)
def test_a_damaged_state_changes_nothing(damage):
    (source, _), (target, _) = make(lr=0.5), make()
    train(source, 0.1)
    with pytest.raises(ValueError, match="This state is not from a"):
        target.load_state_dict(damage(source.state_dict()))
    assert (target.steps, target.lr) == (0, 1.0)


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ({"max_norm": 0}, ValueError),
        ({"max_norm": math.inf}, ValueError),
        ({"max_norm": [1, 1]}, ValueError),
        ({"max_norm": [0]}, ValueError),
        ({"max_norm": ["1"]}, TypeError),
        ({"max_norm": {0: 1}}, TypeError),
        ({"noise_multiplier": -1}, ValueError),
        ({"noise_multiplier": math.nan}, ValueError),
        ({"noise_multiplier": None}, TypeError),
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 0.1}, TypeError),
        ({"dataset_size": 3}, ValueError),
        ({"seed": -1}, ValueError),
        ({"seed": True}, TypeError),
        ({"assume_poisson": "no"}, TypeError),
        ({"assume_independent": 1}, TypeError),
    ],
)
def test_bad_settings_are_refused(setting, error):
    with pytest.raises(error, match=f"{next(iter(setting))} must be"):
        make(**setting)


def test_other_misuses_are_refused():
    private, w = make()
    with pytest.raises(ValueError, match="epochs must be"):
        private.batches(-1)
    with pytest.raises(TypeError, match="until_step must be"):
        private.batches(until_step=2.5)
    with pytest.raises(TypeError, match="not both"):
        private.batches(1, until_step=2)
    with pytest.raises(ValueError, match="delta must be"):
        private.epsilon(0)
    with pytest.raises(AttributeError):
        private.batch_size = 8
    with pytest.raises(TypeError, match=r"fastgrad\.optim, not list"):
        PrivateOptimizer([w], **SETTINGS)
    with pytest.raises(TypeError, match="not plain arrays"):
        PrivateOptimizer(fg.optim.SGD([np.zeros(5)], lr=1.0), **SETTINGS).step(fg.zeros, [])
    with pytest.raises(TypeError, match=r"step\(loss_fn, rows\)"):
        private.step(X[:3] @ w)
    with pytest.raises(ValueError, match="micro_batch must be"):
        private.step(losses_of(w), [0], micro_batch=0)
    private.noise_multiplier = math.nan
    with pytest.raises(ValueError, match="noise_multiplier must be"):
        private.step(fg.zeros, [])
