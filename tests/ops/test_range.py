"""Results at the ends of each dtype's range, on both sides of the kernels' threshold."""

import functools

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.nn import functional
from tests.support import assert_close, assert_equal, get, in_layout, put

pytestmark = pytest.mark.filterwarnings("ignore:(over|under)flow:RuntimeWarning")

widths = pytest.mark.parametrize("width", [2, 1024, 1026])
SCALES = [1e-307, 1e-200, 1e-160, 1e-90, 1.0, 1e91, 1e153, 1e200, 1e306]


def value_and_slopes(f, x):
    leaf = fg.tensor(x, requires_grad=True)
    result = f(leaf)
    result.backward()
    return get(result), get(leaf.grad)


@widths
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["norm", "std"])
def test_each_slice_has_the_whole_range(rng, name, axis, width):
    unit, scales = rng.normal(size=(len(SCALES), width)), np.array(SCALES)[:, None]
    unit, scales = (unit, scales) if axis else (unit.T, scales.T)
    (found, slopes), (wanted, wanted_slopes) = (
        value_and_slopes(lambda t: getattr(t, name)(axis), x) for x in (unit * scales, unit)
    )
    assert_close(found, wanted * SCALES, 1e-12, 0)
    assert_close(slopes, wanted_slopes)
    assert_close(getattr(fg.masked, name)(put(unit * scales), axis), wanted * SCALES, 1e-12, 0)


@widths
@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("layout", ["strided", "sparse_coo", "sparse_csr"])
def test_in_every_layout(layout, masked, scale, width):
    unit = np.tile([[3.0, 0], [3, 4]], width // 2)
    for name in ("norm", "std"):
        x, y = (
            in_layout(layout, unit * s, unit > 0 if masked else None, None, True)
            for s in (scale, 1)
        )
        found, wanted = (getattr(t, name)(1) for t in (x, y))
        assert_close(found.detach()._array, wanted.detach()._array * scale, 1e-12, 0)
        found.backward(), wanted.backward()
        assert_close(x.grad._array, y.grad._array)


def test_large_entries_after_small_ones():
    x = np.repeat([1e-200, 1.0, 1e200], 10_000)
    for order in (x, x[::-1]):
        assert_close(fg.norm(order), 1e202)
        assert_close(fg.std(order), np.sqrt(2 / 9) * 1e200)


@widths
def test_variances(width):
    assert fg.var(np.full(width, 1e300)).item() == fg.std(np.full(width, 1.7e308)).item() == 0
    signs = np.tile([1.0, -1.0], width // 2)
    value, slopes = value_and_slopes(fg.var, signs * 1e154)
    assert_close(value, 1e308)
    assert_close(slopes, signs * 2e154 / width)
    assert fg.var(signs * 1e155).item() == np.inf


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("order", [3, 0.5, -2])
def test_other_orders_of_norm(order, scale):
    unit = np.array([3.0, 4.0])
    found, wanted = (
        value_and_slopes(lambda t: np.linalg.norm(t, order), unit * s) for s in (scale, 1)
    )
    assert_close(found[0], np.linalg.norm(unit, order) * scale, 1e-12, 0)
    assert_close(found[1], wanted[1])


@pytest.mark.parametrize("ones", [0, 2000])
def test_a_product_does_not_depend_on_its_order(ones):
    x = np.array([1e-200, 1e-200, 1e300] + [1] * ones)
    value, slopes = value_and_slopes(fg.prod, x)
    assert_close(value, 1e-100, 1e-12, 0)
    assert_close(slopes[:4], [1e100, 1e100, 0, 1e-100][: len(x)], 1e-12, 0)
    assert_close(fg.grad(fg.prod)(fg.tensor(x, requires_grad=True)), slopes, 1e-12, 0)
    assert_close(fg.cumprod(x)[:3], [1e-200, 0, 1e-100], 1e-12, 0)
    assert_equal(fg.cumprod([0, 1, 1e300, 1e300]), np.zeros(4))
    assert fg.tensor([1e300, 1e300, 0]).to_sparse().prod().item() == 0


def test_the_traced_gradient_of_a_product_whose_parts_overflow():
    x = fg.tensor([1e200, 1e200, 1e-100, 1e-200, 1e-100], requires_grad=True)
    assert_close(fg.grad(fg.prod)(x), [1e-200, 1e-200, 1e100, 1e200, 1e100], 1e-12, 0)


@widths
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_normalising_layers(rng, name, width):
    unit, weights = rng.normal(size=(2, len(SCALES), width))
    scales = np.array(SCALES)[:, None]

    def layer(x, eps):
        return value_and_slopes(lambda t: getattr(functional, name)(t, width, eps=eps) * weights, x)

    wanted = layer(unit, 0)
    for eps, rows in [(0, np.s_[1:]), (1e-5, np.s_[5:])]:
        value, slopes = layer(unit * scales, eps)
        assert_close(value[rows], wanted[0][rows])
        assert_close((slopes * scales)[rows], wanted[1][rows], 1e-9, 1e-10)
    assert_close(functional.layer_norm(np.full(width + 1, 1e300), width + 1), np.zeros(width + 1))


@pytest.mark.parametrize("terms", [1, 3])
@pytest.mark.parametrize(
    ("left", "right"), [(1e200, 1), (1e-200, 1), (1e200, 1e-200), (1e-159, 1e150)]
)
def test_per_sample_norms(rng, left, right, terms):
    x, g = rng.normal(size=(2, 40, terms, 30))
    w, gain = fg.ones((30, 30), requires_grad=True), fg.ones(30, requires_grad=True)

    def norms(x, g):
        return get(fg.per_sample_grads(((x @ w + x * gain) * g).sum((1, 2)), [w, gain]).norms())

    assert_close(norms(x * left, g * right), norms(x, g) * (left * right), 1e-11, 0)


@pytest.mark.parametrize(
    "total", [lambda x: sum([x] * 5000), lambda x: sum(x[...] for _ in range(5000))]
)
def test_float16_gradients_add_up_in_float32(total):
    x = fg.ones((), np.float16, requires_grad=True)
    total(x).backward()
    assert (x.grad.item(), x.grad.dtype) == (5000, np.float16)
    assert fg.grad(total)(x).item() == 5000


@pytest.mark.parametrize("columns", [2, 20])
def test_they_do_in_einsum(columns):
    x = fg.ones(columns, np.float16, requires_grad=True)
    fg.einsum("ij,j->i", np.ones((5000, columns), np.float16), x).backward()
    assert_equal(x.grad, np.full(columns, 5000))


@pytest.mark.parametrize("first_is_sparse", [False, True])
def test_they_do_by_rows(first_is_sparse):
    table = fg.ones((2, 1), np.float16, requires_grad=True)
    functional.embedding([0], table, sparse=first_is_sparse).backward([[2048]])
    for _ in range(10):
        functional.embedding([0], table, sparse=True).backward()
    assert_equal(table.gradient(), [[2058], [0]])


def test_they_do_across_entries_and_passes_too():
    x = fg.ones(2, np.float16, requires_grad=True)
    (x * 2048).backward()
    sum(x[0] for _ in range(100)).backward()
    for _ in range(100):
        x.backward()
    assert_equal(x.grad, [2248, 2148])
    x.grad.data[0] = 0
    x.backward()
    assert x.grad[0].item() == 1


@widths
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_slopes_in_the_tails(dtype, width):
    x = np.resize(np.array([10, -30, 0, 1e30, np.inf, 25], dtype), width)
    with np.errstate(over="ignore"):
        squared_secant = np.cosh(x.astype(float)) ** -2
    assert_close(value_and_slopes(fg.tanh, x)[1], squared_secant, 1e-5, 0)
    assert_close(value_and_slopes(fg.sigmoid, 2 * x)[1], squared_secant / 4, 1e-5, 0)
    assert_close(fg.grad(fg.grad(fg.tanh))(25.0), -2 * np.cosh(25) ** -2, 1e-9, 0)


@widths
def test_a_logsumexp_of_nothing_passes_no_nan_back(width):
    x = np.append(np.full(width, -np.inf), 5)

    def f(x):
        return np.logaddexp(fg.logsumexp(x[:-1]), x[-1])

    for argument in (x, fg.tensor(x, requires_grad=True)):
        assert_equal(fg.grad(f)(argument), x == 5)


@widths
@pytest.mark.parametrize("name", ["nansum", "nanprod", "nancumsum", "nancumprod"])
def test_nan_is_skipped_before_the_dtype_is_applied(name, width):
    x = np.append([3.5, np.nan], np.ones(width))
    function = getattr(np, name)
    assert_equal(function(fg.tensor(x), dtype=int), function(x, dtype=int))


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.float32])
@pytest.mark.parametrize("q", [1, 0.5, [0, 1], [0.25], np.float32(0.5), np.int8(1)], ids=repr)
def test_quantiles_have_numpys_dtypes(q, dtype):
    x = np.array([3, 2**62 + 1, 7]).astype(dtype)
    for ours, theirs in [
        (fg.quantile(x, q), np.quantile(x, q)),
        (fg.masked.quantile(put(x), q), np.quantile(x, q)),
        (fg.percentile(x, q), np.percentile(x, q)),
    ]:
        assert ours.dtype == theirs.dtype
        (assert_close(ours, theirs, 1e-6) if ours.dtype.kind == "f" else assert_equal(ours, theirs))


@pytest.mark.parametrize(
    "length",
    [
        fg.norm,
        fg.std,
        *(functools.partial(np.linalg.norm, ord=p) for p in (None, 1, 3, np.inf)),
        lambda x: np.hypot(x[0], x[1]),
    ],
)
@pytest.mark.parametrize("width", [2, 1026])
def test_a_second_derivative_at_a_zero_length_is_nan(length, width):
    v = np.arange(width) + 1.0
    assert np.isnan(fg.hvp(lambda x: length(x) ** 2)(np.zeros(width), v)[:2]).all()


def test_but_not_where_that_length_cannot_move(rng):
    def spread(x):
        return fg.norm(x[:, None] - x, axis=2).sum()

    assert np.isfinite(fg.hessian(spread)(rng.normal(size=(3, 2)))).all()


@pytest.mark.parametrize("columns", [1, 1100])
@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr"])
def test_tracked_zeros_that_a_sparse_layout_left_out(layout, columns):
    w, other = fg.tensor([[0.0, 2.0] * columns], requires_grad=True), np.ones((2 * columns, 1))
    for use in (lambda s: s @ other, fg.sum, lambda s: (s * 2).T.to_dense(), lambda s: s):
        with pytest.raises(RuntimeError, match="sparse_mask"):
            use(getattr(w, layout)()).backward()
    sparse = getattr(w, layout)()
    (sparse.to_dense().sum() + sparse.values().sum() + fg.as_masked_tensor(sparse).sum()).backward()
    (getattr(w + 1, layout)() @ other).backward()
    assert_equal(w.grad, [[2, 4] * columns])
