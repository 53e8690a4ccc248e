import numpy as np
import pytest
import scipy.sparse

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from tests.support import (
    CONVERSIONS,
    assert_close,
    assert_equal,
    in_layout,
    raises_by_next_download,
    run_python,
    values_and_mask,
)

VALUES = np.array([[0.0, 0, -4], [0, -2, 0], [0, 0, 0]])
STORED = np.array([[True, False, True], [False, True, False], [False] * 3])


@pytest.fixture(params=["sparse_coo", "sparse_csr"], scope="module")
def layout(request):
    return request.param


def listed(tensor):
    return tensor.to_numpy_ma().tolist()


def test_stored_zeros_are_valid_and_absent_entries_hidden(layout):
    x = fg.masked_tensor(in_layout(layout, VALUES, None, STORED))
    assert isinstance(x, fg.MaskedTensor)
    assert (listed(x.max(1)), listed(x.mean(1))) == ([0, -2, None], [-2, -2, None])
    assert x.count(1).tolist() == [2, 1, 0]
    assert x.get_data().layout == x.get_mask().layout == x.T.layout == layout


def test_a_stored_false_is_hidden(layout):
    x = in_layout(layout, [[1.0, 7, 100]], np.array([[True, False, True]]), np.ones((1, 3), bool))
    assert (x.nnz, x.mean().item()) == (3, 50.5)
    assert x.with_values([2, 4, 6]).sum().item() == 8
    assert "values=[  1.,   --, 100.]" in repr(x)


def test_a_huge_matrix_with_one_entry_takes_a_few_megabytes(layout):
    def gradient(n):
        a = CONVERSIONS[layout](fg.sparse_coo_tensor([[0], [1]], [2.0], (n, n))).requires_grad_()
        total = (a @ fg.ones((n, 2))).sum()
        total.backward()
        return total.item(), a.grad.values().tolist(), a.grad.layout

    gradient(2000)  # Compiles.
    peak = peak_bytes(lambda: gradient(100_000))
    assert gradient(100_000) == (4, [2], layout)
    assert peak < 16e6


@pytest.mark.thorough
@pytest.mark.own_process
def test_a_million_entries_among_a_trillion_places_fit_in_500_mb(layout):
    code = f"""
        import re, numpy as np, fastgrad as fg
        n, rng = 10**6, np.random.default_rng(0)
        data = fg.sparse_coo_tensor(rng.integers(0, n, (2, n)), rng.random(n, np.float32), (n, n))
        x = fg.masked_tensor(data.to_{layout}(), requires_grad=True)
        u, bias = (fg.ones((n, k), np.float32, requires_grad=True) for k in (2, 1))
        errors = fg.masked_matmul(u, u.T, x) + bias - x.softmax(0) + x.max(1, keepdims=True)
        ((errors**2).T @ u).mean().backward()
        assert x.grad.nnz == x.nnz and u.gradient().any() and bias.gradient().any()
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    run_python(code)  # Compiles.
    assert int(run_python(code)) * 1024 < 500e6


def test_the_round_trip_passes_the_zeros_their_gradient(layout):
    x = fg.tensor(VALUES, requires_grad=True)
    sparse = CONVERSIONS[layout](x.to_sparse())
    assert sparse.nnz == 2
    sparse.to_dense().backward(np.arange(9.0).reshape(3, 3))
    assert_equal(x.grad, np.arange(9.0).reshape(3, 3))
    assert x.to_dense() is x


def test_values_and_with_values_are_differentiable(layout):
    x, v = in_layout(layout, VALUES, None, STORED, True), fg.tensor([1.0, 2, 3], requires_grad=True)
    (x.with_values(x.values() * v).to_dense() * np.arange(3)).sum().backward()
    assert_equal(x.grad.values(), [0, 4, 3])
    assert_equal(v.grad, [0, -8, -2])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        x.with_values([1.0])


def test_plain_operands_broadcast_by_lookup(layout):
    x, bias = in_layout(layout, VALUES, STORED), fg.tensor([1.0, 4, np.nan], requires_grad=True)
    result = x - np.sqrt(bias)[:, None]
    assert (result.layout, result.values().tolist()) == (layout, [-1, -5, -4])
    result.sum().backward()
    assert_equal(bias.grad, [-1, -0.25, 0])


def test_masks_must_match_across_layouts(layout):
    x, other = in_layout(layout, VALUES, STORED), STORED.T.copy()
    for twin in (
        in_layout("strided", VALUES, STORED),
        in_layout(layout, VALUES, STORED, STORED | other),
    ):
        assert listed((x + twin).sum(1)) == listed((twin + x).sum(1)) == [-8, -4, None]
    for stranger in (in_layout(to, VALUES, other) for to in CONVERSIONS):
        with raises_by_next_download(ValueError, "Input masks must match"):
            x + stranger
        assert_equal(values_and_mask(fg.add(*fg.intersect_masks(x, stranger)))[1], STORED & other)


def test_plain_results_are_sparse_dense_or_refused(layout):
    x, other = in_layout(layout, VALUES), in_layout(layout, VALUES.T)
    assert ((x - other).nnz, (x * np.ones((3, 3))).layout) == (3, layout)
    assert_equal(np.ones((3, 3)) - x, 1 - VALUES)
    assert_equal(x * np.full((3, 3), np.nan), np.full((3, 3), np.nan))
    for call in (
        np.exp,
        lambda x: x + 1,
        lambda x: x / [1, 0, 1],
        lambda x: x + fg.zeros(3, requires_grad=True),
        np.sort,
        np.asarray,
    ):
        with raises_by_next_download(TypeError, "to_dense"):
            call(x)


def test_writes_keep_the_pattern(layout):
    w = fg.tensor(3.0, requires_grad=True)
    x, hidden = in_layout(layout, VALUES), in_layout(layout, VALUES, STORED)
    x *= w
    hidden += x
    np.negative(hidden, out=hidden)
    hidden.sum().backward()
    assert (hidden.values().tolist(), w.grad.item()) == ([0, 16, 8], 6)
    for write in (lambda: x.__iadd__(x.T), lambda: x.fill(1), lambda: x.T.__imul__(2)):
        with pytest.raises(ValueError, match=r"to_dense|copy"):
            write()
    assert x.values().tolist() == [-12, -6]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, bool])
def test_products_match_scipy_on_skewed_rows(rng, layout, dtype):
    stored = rng.random((300, 200)) < 1 / np.arange(1, 301)[:, None] ** 0.5
    values = (stored * rng.integers(1, 3, stored.shape)).astype(dtype)
    x, right, left = in_layout(layout, values), values[:200, :5].copy(), values[:, :3].T.copy()
    for actual, expected in ((x @ right, values @ right), (left @ x, left @ values)):
        assert actual.dtype == dtype
        assert_equal(actual, expected)
    sampled = fg.masked_matmul(left.T, right[:, :3].T, scipy.sparse.csr_array(stored))
    assert_equal(values_and_mask(sampled)[0], left.T @ right[:, :3].T * stored)


@pytest.mark.parametrize("to", CONVERSIONS)
def test_masked_matmul_reads_nothing_for_hidden_places(to):
    a = fg.tensor([[np.inf], [2.0], [np.nan]], requires_grad=True)
    b = fg.tensor([[1.0, 3, 1]], requires_grad=True)
    result = fg.masked_matmul(a * 1, b, in_layout(to, VALUES, STORED, np.ones((3, 3), bool)))
    assert (result.layout, result.sum(0).filled(0).tolist()) == (to, [np.inf, 6, np.inf])
    result.sum().backward()
    assert_equal(b.grad, [[np.inf, 2, np.inf]])
    assert_equal(a.grad, [[2], [3], [0]])


@pytest.mark.parametrize("to", CONVERSIONS)
@pytest.mark.parametrize("mask", [STORED, STORED[:1], np.stack([STORED, STORED.T])[:, None]])
def test_masked_matmul_broadcasts_its_mask_over_attention_heads(rng, to, mask):
    arrays, results = rng.normal(size=(3, 2, 2, 3, 4)), []
    stored = mask | (np.arange(3) == 1)  # Some stored entries are False.
    for given in (in_layout(to, mask, stored=stored), np.broadcast_to(mask, (2, 2, 3, 3))):
        q, k, v = (fg.tensor(array, requires_grad=True) for array in arrays)
        scores = fg.masked_matmul(q, k.mT, given)
        assert_equal(values_and_mask(scores)[1], np.broadcast_to(mask, scores.shape))
        (out := (scores.softmax(-1) @ v).filled(0)).backward(arrays[0])
        results.append(np.stack([out.numpy(), q.gradient(), k.gradient(), v.gradient()]))
    assert_close(*results)
    with pytest.raises(ValueError, match="or broadcast to it"):
        fg.masked_matmul(q[0, 0, :2], k[0, 0].T, in_layout(to, STORED))


def test_a_mask_is_stacked_once(layout):
    mask, q = in_layout(layout, STORED), fg.ones((4, 3, 2))
    first, second = (fg.masked_matmul(q, q.mT, mask) for _ in range(2))
    assert (first.layout, first.nnz, first._pattern) == ("sparse_coo", 12, second._pattern)
    assert fg.masked_matmul(q[:2], q[:2].mT, mask).nnz == 6


def test_a_sparse_gradient_may_be_assigned_to_a_dense_leaf(layout):
    w = fg.ones((3, 3), requires_grad=True)
    w.grad = in_layout(layout, VALUES)
    assert w.grad.layout == layout
    assert_equal(w.grad._as_rows()[1], VALUES[:2])
    w.sum().backward()
    assert_equal(w.grad, VALUES + 1)


def test_grad_of_a_function_of_a_scipy_array_is_one_too():
    gradient = fg.grad(lambda x: (x * x).sum())(scipy.sparse.csr_array(VALUES))
    assert_equal(gradient.toarray(), 2 * VALUES)


def test_there_are_no_strides_to_ask_about(layout):
    x = in_layout(layout, VALUES, STORED)
    for method in (x.is_contiguous, x.contiguous):
        with pytest.raises(
            ValueError, match="MaskedTensors with sparse data do not have is_contig"
        ):
            method()


def test_broadcast_operands_are_never_expanded(layout):
    n = 10**6
    plain = CONVERSIONS[layout](fg.sparse_coo_tensor([[0, 5], [7, 9]], [2.0, 3], (n, n)))
    x, weights = fg.masked_tensor(plain), fg.masked_tensor(np.ones(n), np.arange(n) != 9)
    stretched = fg.broadcast_to(weights, x.shape)
    assert (
        fg.average(x, 1, weights).sum().item()
        == x.keep(fg.broadcast_to(weights > 0, x.shape)).sum().item()
        == 2
    )
    assert fg.intersect_masks(x, x.mean(1, keepdims=True))[1].values().tolist() == [2, 3]
    assert stretched.sparse_mask(x).count().item() == 1
    assert (plain * plain[0]).values().tolist() == [4, 0]
    with raises_by_next_download(ValueError, "must match"):
        x * stretched


@pytest.mark.parametrize("layout", ["strided", "sparse_coo"])
def test_a_write_refuses_to_lose_the_gradient_of_a_zero(layout):
    target = fg.tensor([1.0, 0]).to_sparse()
    zeros = in_layout(layout, np.zeros(2), stored=np.ones(2, bool), requires_grad=True)
    with pytest.raises(ValueError, match="tracked zeros"):
        target += zeros
    target += zeros.detach()
    assert_equal(target.to_dense(), [1, 0])
