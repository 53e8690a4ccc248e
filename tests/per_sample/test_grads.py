import tracemalloc

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend import checks
from fastgrad.nn import functional
from tests.support import assert_close, assert_equal, gradients_one_by_one


def leaf(values, dtype=float):
    return fg.tensor(values, dtype, requires_grad=True)


def mlp_losses(rng, batch, width=5):
    layers = fg.nn.Linear(width, width, dtype=float), fg.nn.Linear(width, 3, dtype=float)
    model = fg.nn.Sequential(layers[0], fg.nn.ReLU(), layers[1])
    logits = model(rng.normal(size=(batch, width)))
    losses = functional.cross_entropy(logits, rng.integers(3, size=batch), reduction="none")
    return losses, list(model.parameters())


@pytest.mark.parametrize("batch", [0, 1, 3, 5])
def test_an_mlp_matches_one_pass_for_each_sample(rng, batch):
    losses, params = mlp_losses(rng, batch)
    grads = fg.per_sample_grads(losses, iter(params))
    assert all(param.grad is None for param in params)
    expected = gradients_one_by_one(losses, params)
    norms = np.sqrt(sum((rows**2).sum(tuple(range(1, rows.ndim))) for rows in expected))
    assert_close(grads.norms(), norms)
    for param, clipped, rows in zip(params, grads.clipped_sum(1.2), expected, strict=True):
        assert_close(grads[param], rows)
        assert_close(clipped, np.tensordot(np.minimum(1, 1.2 / norms), rows, 1))


def test_a_reused_parameter():
    w, unused = leaf(2), leaf([1, 1])
    grads = fg.per_sample_grads(w * (w * [1, 3]), [w, unused])
    assert_equal(grads[w], [4, 12])
    assert_equal(grads[unused], np.zeros((2, 2)))
    assert_close(grads.clipped_sum(5)[0], 9)


def test_tied_weights_count_their_cross_terms(rng):
    w, x = leaf(rng.normal(size=(3, 3))), rng.normal(size=(3, 3))
    losses = (np.tanh(x @ w) @ w.T).sum(1)
    (expected,) = gradients_one_by_one(losses, [w])
    assert_close(fg.per_sample_grads(losses, w).norms(), np.sqrt((expected**2).sum((1, 2))))


def test_cancelling_terms_stay_within_max_norm(rng):
    x = np.repeat(rng.normal(size=(2, 1, 40)), 2, axis=1).astype(np.float32) * 1000
    x[0, 1], x[1] = np.nextafter(x[0, 0], np.inf), 0
    w = leaf(np.zeros((40, 1)), np.float32)
    losses = ((x @ w) * np.float32([[3], [-3]])).sum((1, 2))
    (share,) = fg.per_sample_grads(losses, [w]).clipped_sum(1e-5)
    assert 0.9e-5 < float(share.norm()) <= 1.00001e-5


def test_a_norm_beyond_float32_is_still_clipped_exactly():
    w = leaf([[0.0]], np.float32)
    losses = (np.float32([[1e22], [0]]) @ w).sum(1) * 1e22
    assert_close(fg.per_sample_grads(losses, [w]).clipped_sum(1)[0], [[1]], rtol=1e-6)


@pytest.mark.parametrize("loss", [lambda x, w: x @ w, lambda x, w: (x * w).sum(1)])
def test_a_sample_that_is_not_finite_is_dropped_with_a_warning(loss):
    w = leaf([1, 1])
    grads = fg.per_sample_grads(loss(np.array([[3, 4], [np.inf, 0]]), w), [w])
    with pytest.warns(RuntimeWarning, match="not finite"):  # noqa: PT031
        (clipped,) = grads.clipped_sum(1)
        checks.settle()
    assert_close(clipped, [0.6, 0.8])


def test_norms_of_float16_do_not_overflow():
    w = leaf([1], np.float16)
    losses = (np.float16([[256], [1]]) @ w - 256) * 256
    assert_equal(fg.per_sample_grads(losses, [w]).norms(), [65536, 256])


def test_a_hidden_loss_counts_as_zero():
    w = leaf(2)
    losses = fg.as_masked_tensor(w * [np.nan, 3], [False, True])
    grads = fg.per_sample_grads(losses, [w])
    assert_equal(grads[w], [0, 3])
    assert_equal(grads.norms(), [0, 3])
    assert_equal(grads.clipped_sum(1)[0], 1)


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (lambda h: ((h - h.mean()) ** 2).sum(1), "mean"),
        (lambda h: (h @ h.T).sum(1), "matmul"),
        (lambda h: h.sum(0) + h.sum(1), "sum"),
        (lambda h: h.softmax(0).sum(1), "softmax"),
    ],
)
def test_mixing_samples_raises(loss, name):
    w = leaf(2)
    with pytest.raises(RuntimeError, match=f"{name} mixes samples"):
        fg.per_sample_grads(loss(w * np.eye(3)), [w])


def test_an_operation_with_no_rule_raises_only_on_the_way_to_a_parameter():
    w, other = leaf([1, 2]), leaf([1, 2])
    losses = (np.eye(2) * w).sum(1) * other[[1, 0]]
    assert_equal(fg.per_sample_grads(losses, [w])[w], [[2, 0], [0, 1]])
    with pytest.raises(NotImplementedError, match="no per-sample gradient rule for indexing"):
        fg.per_sample_grads(losses, [other])


def test_factors_are_saved_values():
    w, x = leaf([1, 1]), fg.ones((2, 2))
    grads = fg.per_sample_grads(x @ w, [w])
    x[0] = 5
    with pytest.raises(RuntimeError, match="tensor_version:1"):
        grads.clipped_sum(1)


def test_clipping_never_forms_the_gradients(rng):
    losses, params = mlp_losses(rng, batch=64, width=128)
    fg.per_sample_grads(losses, params).clipped_sum(1)
    tracemalloc.start()
    fg.per_sample_grads(losses, params).clipped_sum(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * params[0].data.nbytes / 4


def test_bad_input(rng):
    losses, params = mlp_losses(rng, 3)
    grads = fg.per_sample_grads(losses, params[1:])
    for call, error, phrase in [
        (lambda: fg.per_sample_grads(losses.sum(), params), ValueError, "reduction"),
        (lambda: fg.per_sample_grads(losses.detach(), params), RuntimeError, "not require grad"),
        (lambda: fg.per_sample_grads(losses, params * 2), ValueError, "distinct leaf"),
        (lambda: fg.per_sample_grads(losses, [params[0].T]), ValueError, "distinct leaf"),
        (lambda: grads[params[0]], KeyError, "one of the tensors"),
        (lambda: grads.clipped_sum(0), ValueError, "positive"),
        (lambda: grads.weighted_sum([1]), ValueError, "shape"),
    ]:
        with pytest.raises(error, match=phrase):
            call()
