import tracemalloc

import numpy as np
import pytest

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from fastgrad.backend.device import checks, pool
from fastgrad.nn import functional
from fastgrad.ops.embedding import Embedding
from fastgrad.tensor.dispatch import apply
from tests.support import assert_close, assert_equal, assert_per_sample, gradients_one_by_one, put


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


@pytest.mark.parametrize("width", [1, 30])
@pytest.mark.parametrize("tied", [False, True])
def test_cancelling_terms_stay_within_max_norm(rng, width, tied):
    x = np.repeat(rng.normal(size=(2, 1, 40)), 2, axis=1).astype(np.float32) * 1000
    x[0, 1], x[1] = np.nextafter(x[0, 0], np.inf), 0
    w = leaf(np.zeros((40, width)), np.float32)
    outputs = np.stack([x[:, 0] @ w, x[:, 1] @ w], 1) if tied else x @ w
    losses = (outputs * np.float32([[3], [-3]])).sum((1, 2))
    (share,) = fg.per_sample_grads(losses, [w]).clipped_sum(1e-5)
    assert 0.9e-5 < float(share.norm()) <= 1.00001e-5


@pytest.mark.parametrize(("small", "large"), [(1e-25, 1e25), (1e-23, 1e18), (1e20, 1e10)])
def test_gram_norms_survive_factors_whose_squares_leave_float32(small, large):
    w, x = leaf(np.zeros((8, 8)), np.float32), np.full((2, 2, 8), small, np.float32)
    norms = fg.per_sample_grads((x @ w).sum((1, 2)) * large, [w]).norms()
    assert_close(norms, [16 * small * large] * 2, rtol=1e-6, atol=0)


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
        (lambda h: (h * h[0]).sum(1), "multiply"),
        (lambda h: (h - h[::-1]).sum(1), "subtract"),
        (lambda h: (h + h[[1, 2, 0]]).sum(1), "(add|indexing)"),
        (lambda h: h[np.arange(3), [2, 0, 1]] - h.max(), "max"),
        (lambda h: (h.reshape(-1).cumsum().reshape(3, 3)).sum(1), "cumsum"),
    ],
)
def test_mixing_samples_raises(loss, name):
    w = leaf(2)
    with pytest.raises(RuntimeError, match=f"{name} mixes samples"):
        fg.per_sample_grads(loss(w * np.eye(3)), [w])


def test_factors_are_saved_values():
    w, x = leaf([1, 1]), fg.ones((2, 2))
    grads = fg.per_sample_grads(x @ w, [w])
    x[0] = 5
    with pytest.raises(RuntimeError, match="tensor_version:1"):
        grads.clipped_sum(1)


def test_clipping_never_forms_the_gradients(rng):
    losses, params = mlp_losses(rng, batch=64, width=128)
    fg.per_sample_grads(losses, params).clipped_sum(1)
    peak = peak_bytes(lambda: fg.per_sample_grads(losses, params).clipped_sum(1))
    assert peak < 64 * params[0].data.nbytes / 4


def test_bad_input(rng):
    losses, params = mlp_losses(rng, 3)
    grads = fg.per_sample_grads(losses, params[1:])
    for call, error, phrase in [
        (lambda: fg.per_sample_grads(losses.sum(), params), ValueError, "reduction"),
        (lambda: fg.per_sample_grads(losses.detach(), params), RuntimeError, "not require grad"),
        (lambda: fg.per_sample_grads(losses, params * 2), ValueError, "distinct leaf"),
        (lambda: fg.per_sample_grads(losses, [params[0].T]), ValueError, "distinct leaf"),
        (lambda: fg.per_sample_grads(losses, fg.nn.ReLU()), TypeError, r"parameters\(\)"),
        (lambda: fg.per_sample_grads(losses, enumerate(params)), TypeError, "not tuple"),
        (lambda: grads[params[0]], KeyError, "one of the tensors"),
        (lambda: grads.clipped_sum(0), ValueError, "positive"),
        (lambda: grads.weighted_sum([1]), ValueError, "shape"),
    ]:
        with pytest.raises(error, match=phrase):
            call()


def lookup(table, ids, padding=None, sparse=False):
    return apply(Embedding(put(ids), len(table), padding, sparse), table)


@pytest.mark.parametrize("read", [lookup, lambda table, ids: table[ids]])
def test_a_lookup_costs_what_its_ids_do(read):
    table = fg.zeros((10**6, 64), np.float32, requires_grad=True)
    losses = read(table, np.array([[5, 5, 9]])).sum((1, 2))
    norms = fg.per_sample_grads(losses, [table]).norms()
    peak = peak_bytes(lambda: fg.per_sample_grads(losses, [table]).norms())
    assert_close(norms, [320**0.5], rtol=1e-6)
    assert peak < 1e6


def test_the_padding_row_gets_nothing():
    table = leaf(np.ones((3, 1)))
    grads = fg.per_sample_grads(lookup(table, [[0, 1, 1], [2, 0, 0]], 0).sum((1, 2)), [table])
    assert_equal(grads[table][..., 0], [[0, 2, 0], [0, 0, 1]])
    assert_equal(grads.norms(), [2, 1])


def test_row_sparse_gradients_merge_and_turn_dense_only_when_they_must():
    table = leaf(np.ones((4, 2)))
    (lookup(table, [3, 1, 3, 0], 0, True).sum() + lookup(table, [1], None, True).sum()).backward()
    lookup(table, [1], None, True).backward()
    assert (table.grad.layout, table.grad.nnz) == ("sparse_coo", 4)
    assert_equal(table.gradient()[:, 0], [0, 3, 0, 2])
    (table.sum() + lookup(table, [2], None, True).sum()).backward()
    assert_equal(table.grad[:, 1], [1, 4, 2, 3])
    assert_equal(
        fg.grad(lambda t: lookup(t, [1, 1], None, True).sum())(np.ones((2, 1))), [[0], [2]]
    )


N = 4  # The batch, the time steps and the features alike.
IDS, LABELS = np.array([[1, 1, 7, 3], [0, 2, 4, 5], [6, 6, 6, 6], [9, 1, 8, 0]]), [2, 0, 3, 1]
LENGTHS = np.arange(N) < np.array([[4], [1], [0], [2]])


def time_major(x, w, table):
    z = (np.tanh(x).transpose(1, 0, 2).reshape(N * N, N) @ w).reshape(N, N, N).sum(0)
    return z.logsumexp(1) - z[np.arange(N), LABELS]


def recurrent(x, w, table):
    states = fg.zeros((N + 1, N, N))
    for t in range(N):
        states[t + 1] = np.tanh(states[t] @ (w / w.norm()) + x[:, t] @ w.T)
    return (states**2).sum((0, 2))


def tied(x, w, table):
    wide = np.tanh(table[IDS] @ w)
    return (wide @ table.T).logsumexp(2).sum(1) + (lookup(table, IDS[:, :2], 1) ** 2).sum((1, 2))


def computed_and_tied_with_distinct_ids(x, w, table):
    scaled = table * 2
    return (np.tanh(scaled[[3, 1, 7, 5]]) @ scaled.T).logsumexp(1)


def packed(x, w, table):
    tokens = np.tanh((x * w[0])[LENGTHS] @ w)
    return fg.group_reduce(tokens.sum(1), LENGTHS.nonzero()[0], "mean", num_groups=N)


def one_by_one(x, w, table):
    h, shared = x @ w, np.sin(w)
    return np.stack([(np.tanh(h[i]) @ shared + table[i]).sum() for i in range(N)])


def in_place(x, w, table):
    h = x @ w
    np.maximum(h, 0.1, out=h)
    h[:, 0] = table[0]
    h[h > 1] = 0.5
    h[:, 1:] *= h[:, :-1]
    return h.sum((1, 2))


def attention(x, w, table):
    q, k = ((x @ m).reshape(N, N, 2, 2).transpose(0, 2, 1, 3) for m in (w, table[2:6]))
    mixed = ((q @ k.mT).softmax() @ k).transpose(0, 2, 1, 3).reshape(N, N, N)
    return np.einsum("btd,ed->bte", mixed, w).var((1, 2)) + 0.1 * (w**2).sum()


def sparse_rows(x, w, table):
    rows = fg.tensor(np.where(LENGTHS, x[0], 0)).to_sparse_csr()
    ratings = fg.masked_tensor(rows)
    errors = fg.masked_matmul(np.tanh(rows @ w), table[:N].T, ratings) + table[-1] - ratings
    return (errors**2).mean(1)


def missing_inputs(x, w, table):
    hidden = fg.masked_nan(np.where(LENGTHS, x[0], np.nan))
    return ((hidden @ w - np.where(LENGTHS, x[1], np.nan)).keep(LENGTHS) ** 2).sum(1)


def sorted_and_unsorted(x, w, table):
    h = np.tanh(x[0] @ w)
    return (np.sin(h[LABELS] @ w)[np.argsort(LABELS)] * h * np.broadcast_to(table[0], (N, N))).sum(
        1
    )


@pytest.mark.parametrize(
    "model",
    [
        time_major,
        recurrent,
        tied,
        computed_and_tied_with_distinct_ids,
        packed,
        one_by_one,
        in_place,
        attention,
        sparse_rows,
        missing_inputs,
        sorted_and_unsorted,
    ],
)
@pytest.mark.parametrize("chunk", [1, 1 << 20])
def test_models_in_which_every_axis_is_as_long_as_the_batch(rng, monkeypatch, model, chunk):
    monkeypatch.setattr("fastgrad.per_sample.forms.CHUNK", chunk)
    params = [leaf(rng.normal(size=shape)) for shape in ((N, N), (40, N))]
    losses = model(rng.normal(size=(N, N, N)), *params)
    assert_per_sample(fg.per_sample_grads(losses, params), losses, params)


def test_one_samples_nan_slope_stays_out_of_the_others():
    w = leaf([0, 4, 9])
    grads = fg.per_sample_grads(np.sqrt(w)[[[0, 1], [1, 2]]].sum(1), [w])
    assert_close(grads[w], [[np.inf, 1 / 4, 0], [0, 1 / 4, 1 / 6]])


def test_a_recorded_write_leaves_the_factors_as_they_were():
    w, v = leaf([1, 1]), leaf(3)
    h = v * np.ones((2, 2))
    grads = fg.per_sample_grads(h @ w, [w])
    h *= 0
    assert_equal(grads[w], np.full((2, 2), 3))


def test_a_tied_embedding_is_clipped_without_forming_a_gradient(rng):
    table, ids = leaf(rng.normal(size=(500, 256)), np.float32), rng.integers(500, size=(64, 4))
    losses = (table[ids] @ table.T).logsumexp(2).sum(1)
    fg.per_sample_grads(losses, table).clipped_sum(1)
    grads = fg.per_sample_grads(losses, table)
    peak = peak_bytes(lambda: grads.clipped_sum(1))
    assert peak < 64 * table.data.nbytes / 4


def test_a_convolution_s_patches_are_not_kept_between_calls(rng):
    x = fg.tensor(rng.normal(size=(64, 32, 8, 8)))
    w = fg.tensor(rng.normal(size=(64, 32, 5, 5)), requires_grad=True)
    losses = fg.nn.functional.conv2d(x, w).sum((1, 2, 3))
    expected = fg.per_sample_grads(losses, w).norms()  # Compiles what it needs.
    pool.release()  # Or it would reuse memory unseen.
    tracemalloc.start()
    try:
        grads = fg.per_sample_grads(losses, w)
        norms = grads.norms()
        pool.release()  # Spare blocks are not held by the gradients.
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_close(norms, expected)
    assert held <= peak / 4


def test_one_samples_nan_stays_out_of_the_others_in_a_product():
    w, targets = leaf([[1]]), np.array([[1], [np.nan]])
    losses = ((np.array([[1.0], [2]]) @ w) @ targets.T).diagonal()
    assert_equal(fg.per_sample_grads(losses, w)[w].reshape(-1), [1, np.nan])


@pytest.mark.parametrize(
    "product",
    [
        lambda h, b: np.einsum("ij,jk,j->ik", h, b, np.ones(1)),
        lambda h, b: fg.masked_matmul(h, b, fg.ones((2, 2), bool).to_sparse()).filled(0),
    ],
)
@pytest.mark.parametrize("computed", [False, True])
def test_a_nan_column_reaches_only_the_sample_that_picks_it(product, computed):
    w = leaf([[1], [2]])
    losses = product(+w if computed else w, np.array([[3, np.nan]]))[[0, 1], [0, 1]]
    grads = fg.per_sample_grads(losses, w)
    assert_equal(grads[w][..., 0], [[3, 0], [0, np.nan]])
    assert_equal(grads.norms(), [3, np.nan])


def test_sparse_inputs_cost_less_than_the_parameter(rng):
    w = leaf(np.ones((512, 256)), np.float32)
    losses = (fg.tensor(rng.random((32, 512)) < 0.5, np.float32).to_sparse_csr() @ w).sum(1)
    fg.per_sample_grads(losses, w).norms()
    peak = peak_bytes(lambda: fg.per_sample_grads(losses, w).norms())
    assert peak < 4 * w.nbytes


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, bias: functional.layer_norm(x, 4, bias=bias),
        lambda x, bias: functional.group_norm(x, 2, bias=bias),
        lambda x, bias: functional.instance_norm(x, bias=bias),
    ],
)
def test_a_norm_with_a_bias_and_no_weight(rng, norm):
    bias, (x, slopes) = leaf(np.zeros(4)), rng.normal(size=(2, 3, 4, 4))
    losses = (norm(x, bias) * slopes).sum((1, 2))
    assert_close(fg.per_sample_grads(losses, bias)[bias], *gradients_one_by_one(losses, [bias]))
