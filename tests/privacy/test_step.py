"""What a private step sees to by itself."""

import functools
import threading

import numpy as np
import pandas as pd
import pytest

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from fastgrad import nn
from fastgrad.nn.functional import cross_entropy
from fastgrad.privacy import PrivateOptimizer
from tests.privacy.test_optimizer import X, losses_of, make, train, values
from tests.support import assert_close, assert_equal, values_and_mask

ROWS = np.arange(11)


@pytest.mark.parametrize("micro_batch", [1, 4, 11, 50])
def test_micro_batches_give_the_same_step(micro_batch):
    (whole, v), (pieces, w), sizes = make(seed=1), make(seed=1), []

    def loss_fn(rows):
        sizes.append(len(rows))
        return losses_of(w)(rows)

    expected = whole.step(losses_of(v), ROWS)
    losses = pieces.step(loss_fn, ROWS, micro_batch=micro_batch)
    assert (losses.requires_grad, pieces.steps, max(sizes)) == (False, 1, min(micro_batch, 11))
    assert_close(losses, expected)
    assert_close(values(w), values(v))


def test_memory_follows_the_micro_batch(rng):
    x, peaks = rng.normal(size=(1024, 500)), []
    for rows in (128, 128, 1024):  # The first compiles.
        private, w = make([500], assume_independent=True)
        step = functools.partial(private.step, micro_batch=64)
        peaks.append(peak_bytes(lambda: step(lambda r: np.tanh(x[r] * w).sum(1), range(rows))))  # noqa: B023
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("order", [1, -1])
def test_micro_batches_of_many_lengths_take_the_memory_of_the_longest(rng, order):
    (private, w), x = make([(64, 64)], assume_independent=True), rng.normal(size=(8, 256, 64))

    def loss_fn(lengths):
        return np.tanh(np.tanh(x[:, : max(lengths)] @ w) @ w).sum((1, 2))

    def peak(lengths):
        return peak_bytes(lambda: private.step(loss_fn, np.repeat(lengths, 8), micro_batch=8))

    lengths = [64, 90, 128, 180, 256][::order]
    peak(lengths)  # Compiles.
    assert peak(lengths) < 1.2 * peak([256])


MIXING = {
    "in-batch negatives": lambda x, w: cross_entropy(
        (x * w + x) @ (x[:, ::-1] * w + 1).T, np.arange(len(x)), reduction="none"
    ),
    "a batch mean": lambda x, w: (x - x.mean(0)) @ w,
    "a batch maximum": lambda x, w: (x / abs(x).max() @ w - 1) ** 2,
    "a division by its size": lambda x, w: (x @ w - 1) ** 2 / len(x),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize("losses", MIXING.values(), ids=MIXING)
def test_rows_that_depend_on_each_other_are_refused(rng, losses, size, dtype):
    (private, w), x = make(dtype=dtype), rng.normal(size=(size, 5)).astype(dtype)
    x[0] *= 0.5
    with pytest.raises(RuntimeError, match="mixes samples"):
        private.step(lambda rows: losses(x[rows], w), range(size))
    assert (private.steps, values(w).any()) == (0, False)
    trusting, w = make(dtype=dtype, assume_independent=True)
    trusting.step(lambda rows: losses(x[rows], w), range(size))
    assert trusting.steps == 1


def by_class_size(labels):
    return len(labels) / np.bincount(labels)[labels] / len(set(labels))


@pytest.mark.parametrize(
    ("weights", "micro_batch"),
    [
        (lambda rows: by_class_size(rows // 150), None),
        (lambda rows: by_class_size(rows // 150), 40),
        (lambda rows: np.argsort(np.argsort(-np.sin(rows))) < 100, None),
        (lambda rows: 1 / np.bincount(rows // 2)[rows // 2], None),
    ],
)
def test_mixing_that_a_few_sorted_rows_would_hide(weights, micro_batch):
    private, w = make()
    with pytest.raises(RuntimeError, match="mixes samples"):
        private.step(
            lambda rows: losses_of(w)(rows % 40) * weights(rows),
            range(200),
            micro_batch=micro_batch,
        )


def test_a_batch_keeps_its_container():
    hidden = np.ma.masked_equal([[1.0, 2], [-999, 3], [4, 5]], -999)
    for batch, loss in [
        (hidden, lambda part, w: (fg.asarray(part) * w).sum(1)),
        (pd.DataFrame({"a": [3, 3, 9]}, [7, 5, 6]), lambda part, w: part["a"] * w),
        ([[1, 2], [3], [4, 5]], lambda part, w: w * list(map(sum, part))),
    ]:
        private, w = make([()])
        w.data = 1
        losses = private.step(functools.partial(loss, w=w), batch, micro_batch=2)
        assert_equal(values_and_mask(losses)[0], [3, 3, 9])


def test_a_batch_may_be_a_tensor_of_pytorch_s():
    rows, (private, w) = pytest.importorskip("torch").arange(3), make()
    assert private.step(lambda part: X[part.numpy()] @ w, rows, micro_batch=2).shape == (3,)


@pytest.mark.parametrize("rows", [{"x": X}, {1, 2}])
def test_rows_without_an_order_are_refused(rows):
    private, w = make()
    with pytest.raises(TypeError, match="rows must be in order"):
        private.step(losses_of(w), rows)


def test_an_exact_fit_raises_no_alarm(rng):
    model = nn.Sequential(nn.Linear(30, 50), nn.ReLU(), nn.Linear(50, 4))
    x = rng.normal(size=(64, 30)).astype(np.float32)
    y = model(x).numpy()
    private = PrivateOptimizer(fg.optim.SGD(model.parameters()), 1.0, 1.0, 4, 64)
    private.step(lambda rows: ((model(x[rows]) - y[rows]) ** 2).sum(1), range(64))
    assert private.steps == 1


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_new_layer_is_new_code():
    (private, w), model = make(), nn.Sequential(nn.Tanh())

    def loss_fn(rows):
        return model(X[rows]) @ w

    private.step(loss_fn, ROWS)
    model = nn.Sequential(nn.Tanh(), Centre())
    with pytest.raises(RuntimeError, match="mixes samples"):
        private.step(loss_fn, ROWS)


def test_new_code_is_tested_however_it_is_reached():
    private, w = make()

    def calling(inner):
        return lambda rows: inner(rows)

    for wrap in (calling, functools.partial):
        private.step(wrap(losses_of(w)), ROWS)
        with pytest.raises(RuntimeError, match="mixes samples"):
            private.step(wrap(lambda rows: X[rows] @ w / len(rows)), ROWS)


def test_it_tests_now_and_then_and_cheaply():
    (private, w), calls, mixes = make(lr=0.01), [], False

    def loss_fn(rows):
        calls.append(len(rows))
        return losses_of(w)(rows) / (len(rows) if mixes else 1)

    private.step(loss_fn, [0])
    assert calls == [1]
    for _ in range(999):
        private.step(loss_fn, ROWS)
    assert 1000 < len(calls) < 1020
    mixes = True
    with pytest.raises(RuntimeError, match="mixes samples"):  # noqa: PT012
        for _ in range(400):
            private.step(loss_fn, ROWS)


def test_dropout_and_padding_raise_no_alarm_and_the_test_draws_nothing(rng):
    texts = [rng.integers(1, 20, n) for n in rng.integers(1, 30, 11)]

    def run(**settings):
        fg.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.5), nn.Linear(8, 1), nn.Tanh())

        def loss_fn(rows):
            longest = max(len(texts[row]) for row in rows)
            ids = np.array([np.pad(texts[row], (0, longest - len(texts[row]))) for row in rows])
            return (model(ids)[..., 0] * (ids > 0)).sum(1)

        optimizer = fg.optim.SGD(model.parameters(), lr=0.1)
        private = PrivateOptimizer(optimizer, 1.0, 1.0, 4, 11, seed=0, **settings)
        return [private.step(loss_fn, ROWS).tolist() for _ in range(12)]

    assert run() == run(assume_independent=True)


def test_rounding_raises_no_alarm_when_a_small_residual_is_left(rng):
    x = rng.normal(100, size=(30, 50)).astype(np.float32)
    private, w = make([50], np.float32)
    w.data = np.full(50, 3)
    y = (x @ values(w) + rng.normal(size=30)).astype(np.float32)
    private.step(lambda rows: (x[rows] @ w - y[rows]) ** 2, range(30))
    assert private.steps == 1


def by_data(buffer, x):
    buffer.data += x.mean()


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "move",
    [
        None,
        by_data,
        lambda buffer, x: buffer.data.fill(x.mean()),
        lambda buffer, x: buffer.detach()[:1].fill(x.mean()),
    ],
)
def test_buffers_that_would_move_are_refused_before_they_do(move, trusted):
    norm, x = nn.InstanceNorm1d(1, track_running_stats=True), np.float32([[[1234, 1236]]])
    (private, w), norm.training = make([2], assume_independent=trusted), move is None

    def loss_fn(rows):
        if move:
            move(norm.running_mean, x)
        return norm(x[rows])[:, 0] @ w

    with pytest.raises(RuntimeError, match="would change a buffer"):
        private.step(loss_fn, [0])
    assert_equal(norm.running_mean, [0])
    norm.train()(x)
    assert_close(norm.running_mean, [123.5])


def test_steps_from_several_threads_are_all_counted():
    private, w = make(lr=0.01)

    def run():
        for _ in range(200):
            private.step(lambda rows: X[rows] @ (w * w), [0, 1])

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert private.steps == 400


def test_loading_never_lowers_what_has_been_spent():
    (private, _), (other, _) = make(seed=1), make(noise_multiplier=2)
    train(private, 0.2), train(other, 0.1)
    early = private.state_dict()
    batches = train(private, 0.3)[0]
    private.load_state_dict(early)
    assert private.steps == 5
    assert train(private, 0.3)[0] != batches
    private.load_state_dict(other.state_dict())
    history = private.state_dict()["history"]
    assert {phase["noise_multiplier"]: phase["steps"] for phase in history} == {4: 8, 2: 1}


@pytest.mark.parametrize(
    "change",
    [
        {"noise_multiplier": 2},
        {"max_norm": 1},
        {"batch_size": 5},
        {"dataset_size": 41},
        {"lr": 0.5},
    ],
)
def test_steps_with_other_settings_have_other_noise(change):
    (first, v), (second, w) = make([4000], seed=1), make([4000], seed=1, **change)
    for private in (first, second):
        private.step(fg.zeros, [])
    assert abs(np.corrcoef(values(v), values(w))[0, 1]) < 0.06
