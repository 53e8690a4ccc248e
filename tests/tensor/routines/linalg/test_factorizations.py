"""`svd` and `qr` at repeated values, at deficient rank, and at the ends of the range."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import fastgrad as fg
from tests.support import assert_close, assert_equal, get, raises_by_next_download
from tests.tensor.routines.linalg.matrices import SHAPES, assert_smooth, curvature, with_values

every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def nuclear(a):
    return np.linalg.matrix_norm(a, ord="nuc")


def spectral(a):
    return np.linalg.matrix_norm(a, ord=2)


def truncated(a, k=4):
    u, s, vh = np.linalg.svd(a)
    return u[..., :k] * s[..., None, :k] @ vh[..., :k, :]


def polar(a):
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    return u @ vh


@every_shape
@pytest.mark.parametrize("values", [[2, 2, 2, 2], [3, 1, 1, 0.5]], ids=str)
def test_the_nuclear_norm_is_smooth_at_repeated_values(rng, shape, values):
    a = with_values(rng, shape, values)
    assert_smooth(nuclear, a)
    for total in (lambda a: np.linalg.svdvals(a).sum(), lambda a: np.linalg.svd(a).S.sum()):
        assert_close(curvature(total, a), curvature(nuclear, a))


@every_shape
@pytest.mark.parametrize("values", [[3, 1, 1, 1], [3, 0, 0, 0]], ids=str)
def test_the_leading_value_and_vectors_do_not_mind_the_others(rng, shape, values):
    a = with_values(rng, shape, values)
    assert_smooth(spectral, a)
    fg.check_grad(lambda a: truncated(a, 1), a)


@every_shape
@pytest.mark.parametrize("values", [[2, 2, 1, 0.5], [2, 1, 0, 0]], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_what_the_chain_rule_cannot_know_raises(rng, shape, values, dtype):
    a = with_values(rng, shape, values).astype(dtype)

    def squares(a):
        return (np.linalg.svdvals(a) ** 2).sum()

    assert_close(fg.grad(squares)(a), 2 * a, 0, 1e-5)
    with pytest.raises(LinAlgError, match="no second derivative"):
        curvature(squares, a)
    for f in (truncated, polar):
        with pytest.raises(LinAlgError, match="not unique"):
            fg.grad(lambda a, f=f: f(a).sum())(a)


def test_a_zero_value_has_a_vector_on_the_short_side_alone(rng):
    a = with_values(rng, (6, 4), [3, 2, 1, 0])
    fg.check_grad(lambda a: np.linalg.svd(a).Vh[3] ** 2, a)
    with pytest.raises(LinAlgError, match="not unique"):
        fg.grad(lambda a: np.linalg.svd(a).U[0, 3] ** 2)(a)
    assert_smooth(truncated, np.diag([3.0, 2, 1, 0]))


def test_tied_values_share_their_gradient_and_a_zero_has_none(rng):
    a = with_values(rng, (4, 3), [2, 2, 1])
    assert_close(fg.grad(spectral)(a), get(truncated(fg.tensor(a), 2)) / 4)
    assert_close(fg.grad(nuclear)(np.diag([-2.0, 0])), np.diag([-1, 0]))
    with pytest.raises(LinAlgError, match="no second derivative"):
        curvature(spectral, a)


def test_small_values_are_not_tied_for_being_small():
    a = np.diag([1, 1e-20, 1e-21])
    gradient = fg.grad(lambda a: np.log(np.linalg.svdvals(a)).sum())(a)
    assert_close(gradient, np.diag([1, 1e20, 1e21]))


@pytest.mark.parametrize("norm", [nuclear, spectral])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3)], ids=str)
def test_the_second_derivative_of_a_norm_of_zero_is_nan(norm, shape):
    assert np.isnan(curvature(lambda a: norm(a) ** 2, np.zeros(shape))).all()


@pytest.mark.parametrize("f", [spectral, nuclear, lambda a: np.linalg.pinv(a, 0.4).sum()])
def test_a_third_derivative(rng, f):
    fg.check_grad(lambda a: curvature(f, a), with_values(rng, (4, 3), [3, 2, 1]))


@pytest.mark.parametrize(
    "last", [lambda a: np.linalg.svd(a.T).Vh[-1], lambda a: np.linalg.qr(a, "complete").Q[:, -1]]
)
def test_a_null_vector_has_a_derivative_if_it_is_the_only_one(rng, last):
    fg.check_grad(lambda a: last(a) ** 2, with_values(rng, (4, 3), [1, 1, 1]))
    for a in with_values(rng, (5, 3), [3, 2, 1]), with_values(rng, (4, 3), [2, 1, 0]):
        with pytest.raises(LinAlgError, match="just one"):
            fg.grad(lambda a: last(a)[0])(a)


@every_shape
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_qr_has_a_derivative_up_to_the_first_dependent_column(rng, shape, dtype):
    a = rng.normal(size=shape).astype(dtype)
    a[:, 2] = a[:, 0] - a[:, 1] / 3

    def leading(a, k):
        q, r = np.linalg.qr(a)
        return (q[:, :k] ** 3).sum() + (r[:k, :k] ** 3).sum()

    gradient = fg.grad(leading)(a, 2)
    assert_close(gradient[:, :2], fg.grad(leading)(a[:, :2], 2), 1e-5, 1e-6)
    assert not gradient[:, 2:].any()
    with pytest.raises(LinAlgError, match="depends on those before"):
        fg.grad(leading)(a, 3)


def test_qr_does_not_take_a_short_column_for_a_dependent_one(rng):
    a, units = rng.normal(size=(5, 3)), np.array([1e100, 1e-100, 1])
    gradient = fg.grad(lambda a: (np.linalg.qr(a).Q ** 3).sum())
    assert_close(gradient(a * units) * units, gradient(a))


def test_qr_has_no_gradient_in_raw_mode():
    with pytest.raises(TypeError, match="raw"):
        np.linalg.qr(fg.eye(2, requires_grad=True), "raw")


@pytest.mark.parametrize("f", [polar, nuclear, lambda a: np.linalg.qr(a).Q, np.linalg.pinv])
def test_a_matrix_whose_result_is_not_used_may_be_degenerate(rng, f):
    stack = np.stack([rng.random((4, 3)), np.zeros((4, 3))])
    gradient = fg.grad(lambda x: f(np.sqrt(x))[0].sum())(stack)
    assert_close(gradient[0], fg.grad(lambda x: f(np.sqrt(x)).sum())(stack[0]))
    assert_equal(gradient[1], np.zeros((4, 3)))


HOMOGENEOUS = {
    "polar": (polar, 0),
    "truncated": (lambda a: truncated(a, 2), 1),
    "nuclear": (nuclear, 1),
    "cond": (np.linalg.cond, 0),
    "q": (lambda a: np.linalg.qr(a).Q, 0),
    "r": (lambda a: np.linalg.qr(a, "r"), 1),
    "lstsq": (lambda a: np.linalg.lstsq(a, a[:, :1] * 2 + a[::-1, 1:2])[0], 0),
    "lstsq, truncated": (lambda a: np.linalg.lstsq(a, a[::-1, 0], 0.4)[0], 0),
}


@pytest.mark.parametrize("name", HOMOGENEOUS)
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
@pytest.mark.parametrize(("dtype", "power"), [("f4", 100), ("f4", -100), ("f8", 900), ("f8", -900)])
def test_the_scale_of_a_matrix_changes_only_the_scale_of_its_gradient(
    rng, name, shape, dtype, power
):
    (f, degree), scale = HOMOGENEOUS[name], 2.0**power
    a = with_values(rng, shape, [4, 3, 2, 1]).astype(dtype)
    both, tolerance = fg.value_and_grad(lambda a: f(a).sum()), 1e3 * np.finfo(dtype).eps
    for actual, expected, k in zip(both(a * scale), both(a), (degree, degree - 1), strict=True):
        assert actual.dtype == dtype
        assert_close(actual / scale**k, expected, tolerance, tolerance)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (0, 2, 3), (2, 1, 0)], ids=str)
@pytest.mark.parametrize(
    "f",
    [
        lambda a: np.linalg.svd(a, full_matrices=False),
        np.linalg.qr,
        lambda a: (np.linalg.svdvals(a), np.linalg.pinv(a), np.linalg.matrix_norm(a, ord="nuc")),
    ],
)
def test_empty_matrices_and_stacks(shape, f):
    a = np.zeros(shape)
    for actual, expected in zip(f(fg.tensor(a, requires_grad=True)), f(a), strict=True):
        assert_equal(actual, expected)
    assert curvature(lambda a: sum((x * x).sum() for x in f(a)), a).shape == shape


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("f", [np.linalg.svd, np.linalg.svdvals, np.linalg.pinv, nuclear])
def test_a_matrix_that_is_not_finite_is_refused(f, bad):
    with pytest.raises(LinAlgError, match="NaN or an infinity"):
        f(fg.tensor([[1, bad], [2, 3]], requires_grad=True))


def test_writing_to_a_factor_leaves_the_others_gradient(rng):
    a = fg.tensor(rng.normal(size=(3, 3)), requires_grad=True)
    u, s, vh = np.linalg.svd(a)
    u[...], vh[...] = 0, 0
    (s * s).sum().backward()
    assert_close(a.grad, 2 * a)


def test_a_replay_refuses_repeated_values_too(rng):
    def step(a):
        polar(leaf := a.copy().requires_grad_()).sum().backward()
        return leaf.grad

    jitted = fg.jit(step)
    for _ in range(3):
        a = fg.tensor(rng.normal(size=(3, 3)))
        assert_close(jitted(a), step(a))
    with raises_by_next_download(LinAlgError, "not unique"):
        jitted(fg.eye(3))


@pytest.mark.parametrize("p", [None, 1, "fro"])
@pytest.mark.parametrize("first", [0.0, 1.0])
def test_an_infinite_condition_number_has_no_finite_gradient(p, first):
    value, gradient = fg.value_and_grad(lambda a: np.linalg.cond(a, p))(np.diag([first, 0]))
    assert value == np.inf
    assert np.isnan(gradient).all()


@pytest.mark.parametrize("p", [1, "fro"])
def test_a_singular_matrix_leaves_the_other_condition_numbers_their_gradients(rng, p):
    slopes = fg.grad(lambda a: np.linalg.cond(a, p).sum())
    a = rng.normal(size=(2, 2))
    assert_close(slopes(np.stack([a, np.zeros((2, 2))]))[0], slopes(a))


def test_the_basis_that_completes_no_columns_is_constant():
    assert fg.grad(lambda a: np.linalg.svd(a).U.sum())(np.zeros((3, 0))).shape == (3, 0)
