"""Training steps under `fg.jit` leave what they leave eagerly."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad import nn
from tests.jit.support import assert_alike, assert_replayed, recorded, runs_of
from tests.support import assert_equal, get, raises_by_next_download

F = nn.functional


class Run:
    """A model and its optimizer, the same each time."""

    def __init__(self, optimizer=fg.optim.Adam, dropout=0.0, **options):
        fg.manual_seed(0)
        layers = nn.Linear(5, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
        self.model = nn.Sequential(*layers)
        self.optimizer = optimizer(self.model.parameters(), lr=0.05, **options)
        self.losses = []

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def clipped(self, x, y):
        losses = F.cross_entropy(self.model(x), y, reduction="none")
        grads = fg.per_sample_grads(losses, self.model.parameters())
        self.optimizer.step(grads.clipped_sum(0.5))
        return grads.norms()

    def twice(self, x, y):
        """The second check, and the branch, come after a step."""
        first = self.step(x, y % 3)
        return first, self.step(x, y) if self.model(x).detach()[0, 0] > 0 else self.step(-x, y)

    def state(self):
        params = list(self.model.parameters())
        grads = [param.grad for param in params]
        return params, grads, self.optimizer.state_dict()["state"], fg.get_rng_state()["state"]


def batches(count=5):
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal((8, 5), np.float32), rng.integers(3, size=8)) for _ in range(count)
    ]


def history(method, wrap, between=lambda run, i: None, **options):
    run = Run(**options)
    step = wrap(getattr(run, method))
    for i, batch in enumerate(batches()):
        between(run, i)
        run.losses.append(step(*batch))
    return (run.losses, run.state()), step


def assert_same_history(method, **options):
    (ours, step), (theirs, _) = (history(method, wrap, **options) for wrap in (fg.jit, lambda f: f))
    assert_alike(ours, theirs, 1e-4, 1e-5)
    return step


@pytest.mark.parametrize("method", ["step", "clipped"])
@pytest.mark.parametrize("optimizer", [fg.optim.Adam, fg.optim.SGD, fg.optim.WNGrad])
def test_parameters_gradients_versions_and_state(method, optimizer):
    step = assert_same_history(method, optimizer=optimizer, max_grad_norm=0.7)
    assert_replayed(step, *batches()[0])


def test_dropout_draws_afresh_from_the_same_stream():
    assert_replayed(assert_same_history("step", dropout=0.5), *batches()[0])


def test_a_branch_after_a_step_undoes_that_step():
    assert_same_history("twice", dropout=0.5)


def test_a_changed_learning_rate_or_loaded_state_does_not_record_again():
    def between(run, i):
        run.optimizer.lr *= 0.5
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        run.model.load_state_dict(run.model.state_dict())

    assert_replayed(assert_same_history("step", between=between), *batches()[0])


def _step_on_transposes(run):
    ramps = [np.arange(p.size, dtype=p.dtype).reshape(p.shape) for p in run.model.parameters()]
    run.optimizer.step(list(map(np.asfortranarray, ramps)))


BETWEEN_REPLAYS = {
    "other strides": _step_on_transposes,
    "fewer gradients": lambda run: run.optimizer.step([None, None, None, np.ones(3, np.float32)]),
    "new state": lambda run: run.optimizer.param_groups[0].update(momentum=0.9),
}


@pytest.mark.parametrize("name", BETWEEN_REPLAYS)
def test_a_replayed_step_notices_what_the_optimizer_did_since_the_last(name):
    def between(run, i):
        if i == 3:
            BETWEEN_REPLAYS[name](run)

    step = assert_same_history("step", between=between, optimizer=fg.optim.SGD)
    assert_replayed(step, *batches()[0])


def test_an_argument_in_a_parameter_that_is_written_is_read_as_it_is_eagerly():
    def history(wrap):
        w = fg.tensor([1.0, 2.0], requires_grad=True)
        optimizer = fg.optim.SGD([w], lr=1.0)
        step = wrap(lambda x: (optimizer.step([x * 1]), x + 1)[1])
        return [step(x) for x in (np.ones(2), np.ones(2), w.data, np.ones(2))], w

    assert_alike(history(fg.jit), history(lambda f: f))


CHANGES = {
    "training": lambda run, i: run.model.train(i % 2 == 0),
    "frozen": lambda run, i: run.model[0].weight.requires_grad_(i % 2 == 0),
    "dropout's rate": lambda run, i: setattr(run.model[2], "p", i / 10),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_the_model_are_followed(name):
    assert_same_history("step", between=CHANGES[name], dropout=0.5)


def test_a_rate_that_the_function_sets_and_puts_back_is_used():
    w = fg.tensor([1.0], requires_grad=True)
    optimizer = fg.optim.SGD([w], lr=0.125)

    @fg.jit
    def step():
        optimizer.lr = 0.5
        optimizer.step([np.ones(1)])
        optimizer.lr = 0.125

    step(), step()
    assert_equal(w, [0.0])


def test_a_rate_that_the_function_reads_is_guarded():
    optimizer = Run().optimizer
    jitted = fg.jit(lambda x: x * optimizer.lr)
    for optimizer.lr in 1.0, 2.0:
        assert jitted(np.ones(1)) == optimizer.lr


BAD = {
    "label": (IndexError, "out of bounds", lambda x, y: (x, y + 3)),
    "gradient": (FloatingPointError, "NaN or infinite", lambda x, y: (x * np.nan, y)),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_batch_raises_as_it_does_eagerly_and_writes_no_parameter(name):
    (error, message, spoil), run, (first, second, *_) = BAD[name], Run(), batches()
    step, twin = fg.jit(run.step), Run()
    step(*first), twin.step(*first)
    for each in step, twin.step:
        with raises_by_next_download(error, message):
            each(*spoil(*second))
    assert_alike(run.state()[::2], twin.state()[::2], 1e-4, 1e-5)
    assert_alike(step(*second), twin.step(*second), 1e-4)


def _masked(*mask):
    return fg.masked_tensor(np.ones(3), np.array(mask, bool))


CHECKS = {
    "index": (lambda i: fg.ones(3)[i], IndexError, fg.tensor([0, 2]), fg.tensor([0, 3])),
    "inv": (np.linalg.inv, np.linalg.LinAlgError, fg.eye(2), fg.ones((2, 2))),
    "large inv": (np.linalg.inv, np.linalg.LinAlgError, fg.eye(20), fg.ones((20, 20))),
    "cholesky": (np.linalg.cholesky, np.linalg.LinAlgError, fg.eye(2), -fg.eye(2)),
    "masks": (lambda m: m + _masked(1, 0, 1), ValueError, _masked(1, 0, 1), _masked(1, 1, 0)),
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_raises_on_replay_even_if_its_result_is_unused(name):
    (checked, error, good, bad), state = CHECKS[name], fg.zeros(1)

    @fg.jit
    def f(x):
        checked(x)
        state[...] += 1

    f(good)
    assert_replayed(f, good)
    with raises_by_next_download(error, None):
        f(bad)
    if fg.get_backend() != "cuda":  # A device reports late, eagerly too.
        assert_equal(state, [1.0])


@recorded
def test_a_step_on_plain_arrays_takes_its_rate_as_an_input(capsys):
    def f(param, mean, square, count, x, rate):
        print("ran")
        fg.optim.adam_step(param, mean, square, count, param - x, rate)

    (ours, theirs), jitted = ([*np.zeros((3, 4)), np.zeros(1)] for _ in range(2)), fg.jit(f)
    for rate in 0.1, 0.2, 0.3:
        f(*theirs, np.arange(4.0), rate)
        runs_of(capsys)
        jitted(*ours, np.arange(4.0), rate)
    assert not runs_of(capsys)
    assert_alike(ours, theirs)


@recorded
def test_a_rule_in_plain_numpy_is_one_pass(rng):
    def rule(param, grad, mean, rate):
        mean *= 0.9
        mean += 0.1 * grad
        param -= rate * np.sign(mean)

    arrays, jitted = rng.normal(size=(3, 500)), fg.jit(rule)
    ours, theirs = ([fg.tensor(x) for x in arrays] for _ in range(2))
    for rate in 0.1, 0.2:
        jitted(*ours, rate), rule(*theirs, rate)
    assert_alike(ours, theirs)
    assert "fused loops: 1\n" in jitted.explain(*ours, 0.1)


def test_a_convolutional_model_with_running_statistics():
    def run(wrap):
        fg.manual_seed(0)
        norm = nn.InstanceNorm2d(2, track_running_stats=True)
        model = nn.Sequential(nn.Conv2d(1, 2, 3), norm, nn.MaxPool2d(2), nn.Flatten())
        optimizer = fg.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (model(x) ** 3).mean().backward()
            optimizer.step()

        for x in np.random.default_rng(0).standard_normal((3, 4, 1, 6, 6), np.float32):
            step(x)
        return dict(model.state_dict()), step, x

    (ours, step, x), (theirs, *_) = run(fg.jit), run(lambda f: f)
    assert_alike(ours, theirs, 1e-3, 1e-5)
    assert_replayed(step, x)


def test_the_norm_and_the_skipped_steps_are_as_without_jit():
    def readings(wrap):
        run, found = Run(fg.optim.RMSprop, skip_nonfinite=True), []
        step = wrap(run.step)
        for i, (x, y) in enumerate(batches()):
            step(x * np.float32(np.nan if i in (0, 3) else 1), y)
            found.append((run.optimizer.grad_norm, run.optimizer.skipped_steps))
        return found

    ours, theirs = readings(fg.jit), readings(lambda f: f)
    np.testing.assert_allclose(ours, theirs, 1e-4)
    assert ours[-1][1] == 2


def test_a_function_that_reads_the_norm_gets_each_steps():
    w = fg.tensor([1.0], requires_grad=True)
    optimizer = fg.optim.SGD([w])

    @fg.jit
    def step(grad):
        optimizer.step([grad])
        return optimizer.grad_norm

    assert [step(fg.tensor([size])) for size in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_an_added_group_is_stepped_and_zeroed_in_place():
    a, b = (fg.tensor([0.0], requires_grad=True) for _ in range(2))
    optimizer = fg.optim.SGD([a], lr=1)

    @fg.jit
    def step():
        optimizer.zero_grad(set_to_none=False)
        (a + 2 * b).sum().backward()
        optimizer.step()

    for i in range(6):
        if i == 3:
            optimizer.add_param_group({"params": [b]})
        step()
    assert_equal(np.concatenate([a.detach(), b.detach()]), [-6, -6])
    assert_equal(b.grad, [2])


@recorded
def test_a_rule_in_numpy_is_one_pass():
    def signum(param, velocity, grad, lr):
        velocity *= 0.9
        velocity += 0.1 * grad
        param -= lr * (np.sign(velocity) + 0.01 * param)

    rng, jitted = np.random.default_rng(0), fg.jit(signum)
    theirs = list(rng.standard_normal((3, 5000)))
    ours = list(map(fg.tensor, theirs))
    for lr in (0.1, 0.2, 0.3):
        jitted(*ours, lr)
        signum(*theirs, lr)
    assert_alike(list(map(get, ours)), theirs)
    verdict, count, loop = jitted.explain(*ours, 0.4).splitlines()[:3]  # A GPU uploads lr.
    assert (verdict, count) == ("signum is replayed.", "fused loops: 1")
    assert loop.endswith("2 stored")
