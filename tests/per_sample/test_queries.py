"""Each query against one backward pass for each sample, in every form that a gradient takes."""

import numpy as np
import pytest

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from fastgrad.backend.device import checks
from fastgrad.nn import functional
from fastgrad.per_sample.forms import Dense
from tests.support import (
    assert_close,
    assert_equal,
    assert_per_sample,
    get,
    gradients_one_by_one,
    put,
)

WORDS, WIDTH = 30, 24
SHAPES = (WIDTH, WIDTH), (WIDTH,), (WORDS, WIDTH), (4, 6, 2, 3)


def leaves(rng, shapes=SHAPES, dtype=float):
    return [fg.tensor(rng.normal(size=s) / 4, dtype, requires_grad=True) for s in shapes]


def formed(gradients):
    """Return gradients that are stored in full."""
    return fg.per_sample.PerSampleGrads(
        [Dense(put(rows)) for rows in gradients], [rows.dtype for rows in gradients]
    )


def flat(gradients):
    return np.concatenate([rows.reshape(len(rows), -1) for rows in gradients], 1)


def by_user(losses):
    """One user has most of the rows, and one has none."""
    users = np.maximum(np.arange(len(losses))[::-1] - len(losses) + 5, 0)
    return fg.group_reduce(losses, np.roll(users + (users > 1), 2), "sum", num_groups=6)


def factored(x, ids, w, b, table, filters):
    return (np.tanh(functional.linear(x[:, 0], w, b)) @ table.T).logsumexp(1)


def transposed(x, ids, w, b, table, filters):
    return np.tanh(x[:, :2] @ w + b).sum((1, 2))


def dense(x, ids, w, b, table, filters):
    long = np.concatenate([np.sin(k * x) for k in range(1, 6)], 1)
    return np.tanh(long @ w).sum((1, 2)) + np.sin(x[:, :1] * table).sum((1, 2))


def embedding(x, ids, w, b, table, filters):
    return np.tanh(functional.embedding(ids, table, 1) * x + b[ids[..., None] % WIDTH]).sum((1, 2))


def tied(x, ids, w, b, table, filters):
    return (np.tanh(np.tanh(table[ids] @ w) @ w.T).sum(1) @ table.T).logsumexp(1)


def views(x, ids, w, b, table, filters):
    """Parts of parameters, and matrices whose columns are not whole axes."""
    h = np.tanh(x[:, 0, :12] @ w[:12]) @ w[12:].T
    return np.tanh(h @ table.reshape(12, 60)).sum(1) + np.tanh(h @ filters.reshape(12, 12))[:, 0]


def convolution(x, ids, w, b, table, filters):
    images = x.reshape(-1, 12, 2, 3)
    stacked = np.einsum("bi,sij->bsj", x[:, 0, :12], w.reshape(2, 12, WIDTH))
    return np.tanh(functional.conv2d(images, filters, groups=2)).sum((1, 2, 3)) * stacked.var(
        (1, 2)
    )


def disjoint(x, ids, w, b, table, filters):
    return np.sin(table[1 : len(x) + 1] * x[:, 0]).sum(1)


def two_towers(x, ids, w, b, table, filters):
    def tower(h):
        return np.tanh(np.tanh(h @ w + b) @ w)

    return (tower(x[:, 0]) @ tower(table).T).logsumexp(1) + np.tanh(x[:, 1] @ np.sin(w))[:, 0]


def penalties(x, ids, w, b, table, filters):
    return np.tanh(x[:, 0] @ w).sum(1) * (w**2).mean() + x[:, 0, 0] * filters.norm()


def replayed(x, ids, w, b, table, filters):
    return np.stack([np.convolve(b, row) for row in x[:1, 0]])[0, : len(x)] ** 2


def uneven_users(x, ids, w, b, table, filters):
    return by_user(tied(x, ids, w, b, table, filters) + factored(x, ids, w, b, table, filters))


def uneven_lookups(x, ids, w, b, table, filters):
    return by_user(np.tanh(table[ids[:, 0]] @ w[:, ::-1] + b).sum(1))


def a_loop_over_users(x, ids, w, b, table, filters):
    parts = np.split(np.arange(len(x)), [1, 2, 4])
    return np.stack([tied(x[rows], ids[rows], w, b, table, filters).sum() for rows in parts])


MODELS = [
    *(factored, transposed, dense, embedding, tied, views, convolution, disjoint),
    *(two_towers, penalties, replayed, uneven_users, uneven_lookups, a_loop_over_users),
]


def losses_of(model, rng, batch, params):
    batch *= 2 if "uneven" in model.__name__ or "users" in model.__name__ else 1
    return model(rng.normal(size=(batch, 3, WIDTH)), rng.integers(WORDS, size=(batch, 3)), *params)


@pytest.mark.parametrize("chunk", [300, 1 << 20])
@pytest.mark.parametrize("model", MODELS)
def test_queries_equal_one_pass_for_each_sample(rng, monkeypatch, model, chunk):
    monkeypatch.setattr("fastgrad.per_sample.forms.CHUNK", chunk)
    params = leaves(rng)
    losses, more = (losses_of(model, rng, batch, params) for batch in (5, 3))
    grads, others = (fg.per_sample_grads(each, params) for each in (losses, more))
    expected = gradients_one_by_one(losses, params)
    norms = np.stack([np.linalg.norm(flat([rows]), axis=1) for rows in expected])
    limits = np.median(norms, 1) + 1e-3
    for rows, own, limit, total in zip(
        expected, norms, limits, grads.clipped_sum(limits), strict=True
    ):
        assert_close(total, np.tensordot(limit / np.maximum(own, limit), rows, 1), atol=1e-11)
    assert_per_sample(grads, losses, params)
    products = flat(expected) @ flat(gradients_one_by_one(more, params)).T
    assert_close(grads.gram(others), products, atol=1e-11)
    for dim in (7, 1000):  # By convolutions of the factors, and by forming their products.
        assert_close(grads.project(dim, 3), formed(expected).project(dim, 3), atol=1e-11)


def test_gram_pairs_any_two_forms(rng, monkeypatch):
    monkeypatch.setattr("fastgrad.per_sample.forms.CHUNK", 5000)
    params = leaves(rng)
    models = factored, dense, embedding, views, disjoint, two_towers, uneven_users
    losses = [losses_of(model, rng, 3, params) for model in models]
    grads = [fg.per_sample_grads(each, params) for each in losses]
    expected = np.concatenate([flat(gradients_one_by_one(each, params)) for each in losses])
    products = np.block([[get(a.gram(b)) for b in grads] for a in grads])
    assert_close(products, expected @ expected.T, atol=1e-11)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("model", [tied, two_towers, uneven_users])
def test_narrow_gradients_give_float32(rng, model, dtype):
    params = leaves(rng, dtype=dtype)
    x, ids = rng.normal(size=(8, 3, WIDTH)).astype(dtype), rng.integers(WORDS, size=(8, 3))
    grads = fg.per_sample_grads(model(x, ids, *params), params)
    exact = formed([get(grads[param]).astype(float) for param in params])
    for query in (lambda g: g.project(7, 0), lambda g: g.gram(g), lambda g: g.norms(True)):
        actual, expected = get(query(grads)), get(query(exact))
        assert actual.dtype == np.float32
        assert_close(actual, expected, 0, 20 * np.finfo(dtype).eps * abs(expected).max())


def test_a_projection_adds_each_entry_to_one_bucket_with_a_sign():
    basis = np.eye(2 * 3 * 4 + 1)
    images = get(formed([basis[:, 1:].reshape(-1, 2, 3, 4), basis[:, 0]]).project(5, 1))
    assert_equal(np.sort(abs(images), 1), np.tile([0, 0, 0, 0, 1], (25, 1)))


def test_a_seed_gives_the_same_map_in_every_version_and_on_every_backend():
    grads = formed([np.arange(6.0).reshape(1, 2, 3), np.array([10.0])])
    assert_equal(grads.project(4, 2**70), [[-11, 6, -5, 3]])


def test_projections_keep_inner_products_on_average(rng):
    """Positive gradients, the same for two parameters, would show any bias of the signs."""
    left, right = rng.random((2, 3, 40))
    grads = fg.per_sample.from_factors([(left, right)] * 2, bias=True)
    exact, dim, seeds = grads.gram(), 64, 200
    projections = np.array([grads.project(dim, seed) for seed in range(seeds)])
    errors = (projections @ projections.mT - exact) / np.outer(grads.norms(), grads.norms())
    deviation = (2 / dim) ** 0.5  # What a Gaussian matrix gives for equal vectors.
    assert abs(errors.mean(0)).max() < 3 * deviation / seeds**0.5
    assert errors.std(0).max() < 1.2 * deviation


def test_gram_and_project_form_no_gradient(rng):
    w, table = params = leaves(rng, [(1024, 1024), (4096, 1024)], np.float32)
    grads, others = (
        fg.per_sample_grads((np.tanh(table[ids] @ w) @ table.T).logsumexp(2).sum(1), params)
        for ids in rng.integers(4096, size=(2, 4, 2))
    )
    for query in (lambda: grads.gram(others), lambda: grads.project(512, 0)):
        query()
        assert peak_bytes(query) < w.nbytes / 2


def test_a_sample_that_is_not_finite_for_one_parameter_is_dropped_for_all():
    w, v = fg.ones(2, requires_grad=True), fg.ones(1, requires_grad=True)
    grads = fg.per_sample_grads(
        np.array([[3, 4], [np.inf, 0]]) @ w + np.array([[2], [1]]) @ v, [w, v]
    )
    with pytest.warns(RuntimeWarning, match="not finite"):  # noqa: PT031
        sums = grads.clipped_sum([1, 3])
        checks.settle()
    assert_close(np.concatenate(sums), [0.6, 0.8, 2])
    assert np.isfinite(get(grads.project(4, 0))).all(1).tolist() == [True, False]


@pytest.mark.parametrize("model", [factored, tied, two_towers])
def test_an_empty_batch(rng, model):
    params = leaves(rng)
    empty, full = (fg.per_sample_grads(losses_of(model, rng, n, params), params) for n in (0, 2))
    shapes = [x.shape for x in (empty.gram(full), full.gram(empty), empty.project(3, 0))]
    assert [*shapes, empty.norms(True).shape] == [(0, 2), (2, 0), (0, 3), (0, 4)]
    assert not any(get(total).any() for total in empty.clipped_sum([1, 2, 3, 4]))


@pytest.mark.parametrize("model", [two_towers, uneven_users])
def test_queries_under_jit(rng, model):
    params, ids = leaves(rng), rng.integers(WORDS, size=(8, 3))

    def queries(x):
        grads = fg.per_sample_grads(model(x, ids, *params), params)
        sums = grads.clipped_sum([1, 2, 3, 4])
        return grads.norms(True), grads.gram(grads), grads.project(7, 0), *sums

    jitted = fg.jit(queries)
    for x in rng.normal(size=(4, 8, 3, WIDTH)):
        for actual, expected in zip(jitted(fg.tensor(x)), queries(x), strict=True):
            assert_close(actual, expected, atol=1e-11)


def test_bad_input(rng):
    a, b = leaves(rng, [2, 2])
    grads, swapped, fewer = (fg.per_sample_grads(a * b, each) for each in ([a, b], [b, a], [a]))
    for call, error, phrase in [
        (lambda: grads.clipped_sum([1]), ValueError, "each of the 2 parameters"),
        (lambda: grads.clipped_sum([1, np.nan]), ValueError, "positive"),
        (lambda: grads.clipped_sum({1: 1, 2: 1}), TypeError, "number or a list"),
        (lambda: grads.gram(grads[a]), TypeError, "another batch's"),
        (lambda: grads.gram(swapped), ValueError, "same order"),
        (lambda: grads.gram(fewer), ValueError, "shapes"),
        (lambda: grads.project(0, 0), ValueError, "dim must be"),
        (lambda: grads.project(4, None), TypeError, "seed must be"),
    ]:
        with pytest.raises(error, match=phrase):
            call()
