"""Singular matrices, repeated eigenvalues, unread triangles, and matrices large enough to cut."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend.device.lapack import BLOCK
from tests.support import assert_close, assert_equal, assert_second_derivatives, get

LARGE = 2 * BLOCK + 21


def definite(rng, n, stack=()):
    x = rng.normal(size=(*stack, n, n))
    return x @ x.mT / n + np.eye(n)


def assert_slope_matches(f, x, rng):
    """Compare with a central difference in one random direction."""
    step = 1e-6 * rng.normal(size=x.shape)
    assert_close((fg.grad(f)(x) * step).sum(), (f(x + step) - f(x - step)) / 2, 1e-5, 0)


@pytest.mark.parametrize("stack", [(), (2,)])
def test_the_blocked_cholesky_gradient(rng, stack):
    weights = rng.normal(size=(LARGE, LARGE))
    a = definite(rng, LARGE, stack)
    assert_slope_matches(lambda a: (np.linalg.cholesky(a) * weights).sum(), a, rng)


@pytest.mark.parametrize("shape", [np.tril, np.triu, np.copy])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_a_large_system_is_solved_whatever_its_shape(rng, shape, columns):
    a, b = shape(definite(rng, LARGE)), rng.normal(size=(LARGE, *columns))
    assert_close(np.linalg.solve(fg.tensor(a), b), np.linalg.solve(a, b))
    assert_slope_matches(lambda a: np.sin(np.linalg.solve(a, b)).sum(), a, rng)
    assert_slope_matches(lambda b: np.sin(np.linalg.solve(a, b)).sum(), b, rng)


def test_one_entry_keeps_a_large_matrix_from_being_triangular(rng):
    a, b = np.tril(definite(rng, LARGE)), rng.normal(size=LARGE)
    a[3, -2] = 1
    assert_close(fg.linalg.solve(a, b), np.linalg.solve(a, b))
    a[3, -2] = a[-1, -1] = 0
    with pytest.raises(np.linalg.LinAlgError):
        fg.linalg.solve(a, b)


@pytest.mark.parametrize(
    ("call", "triangle"),
    [
        (np.linalg.cholesky, np.tril),
        (lambda a: np.linalg.cholesky(a, upper=True), np.triu),
        (lambda a: np.linalg.eigh(a)[1] ** 4, np.tril),
        (lambda a: np.linalg.eigvalsh(a, "U") ** 2, np.triu),
        (lambda a: fg.linalg.solve_triangular(a, np.ones(3)), np.triu),
    ],
)
def test_the_triangle_that_is_not_read_is_dropped(rng, call, triangle):
    a, read = definite(rng, 3), triangle(np.ones((3, 3))) == 1
    gradient = fg.grad(lambda a: call(a * np.where(read, 1, np.nan)).sum())(a)
    assert_equal(gradient != 0, read)
    assert_close(gradient, fg.grad(lambda a: call(a).sum())(a))


@pytest.mark.parametrize(
    "call",
    [
        np.linalg.cholesky,
        np.linalg.inv,
        np.linalg.det,
        np.linalg.eigvalsh,
        lambda a: np.linalg.slogdet(a)[1],
        lambda a: np.linalg.eigh(a)[1] ** 4,
        lambda a: np.linalg.solve(a, np.ones(3)),
        lambda a: np.linalg.norm(a, 2, (-2, -1)),
    ],
)
def test_a_matrix_whose_result_is_not_used_is_dropped(rng, call):
    squares = np.stack([definite(rng, 3) ** 2, np.eye(3)])  # Roots of zero have no finite slope.
    gradient = fg.grad(lambda x: call(np.sqrt(x))[0].sum())(squares)
    assert_close(gradient[0], fg.grad(lambda x: call(np.sqrt(x)).sum())(squares[0]))
    assert_equal(gradient[1], np.zeros((3, 3)))


def test_a_column_whose_solution_is_not_used_is_dropped(rng):
    a, b = definite(rng, 2), np.array([[1, np.nan], [2, 3]])
    gradients = fg.grad(lambda a, b: np.linalg.solve(a, b * b)[:, 0].sum(), (0, 1))
    for pair in zip(gradients(a, b), gradients(a, np.nan_to_num(b)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    "a",
    [
        [[1, 2, 3], [2, 4, 6], [1, 0, 5]],
        np.arange(9).reshape(3, 3) / 10,  # Singular but for rounding.
        np.ones((3, 3)),
        np.zeros((2, 2)),
        [[0]],
        [np.eye(2), [[0, 1], [0, 3]]],
    ],
)
def test_the_determinant_is_smooth_at_singular_matrices(a):
    fg.check_grad(np.linalg.det, np.array(a, float))
    assert_second_derivatives(np.linalg.det, [np.array(a, float)])


def test_the_logarithm_of_a_singular_determinant_has_no_gradient():
    a = fg.tensor([np.ones((2, 2)), -2 * np.eye(2)[::-1]], requires_grad=True)
    sign, logarithm = np.linalg.slogdet(a)
    logarithm.backward()
    assert_equal(sign, [0, -1])
    assert_close(a.grad, [np.full((2, 2), np.nan), [[0, -0.5], [-0.5, 0]]])


@pytest.mark.parametrize("rotated", [False, True])
def test_repeated_eigenvalues_spoil_only_what_passes_through_their_vectors(rng, rotated):
    basis = np.linalg.qr(rng.normal(size=(3, 3)))[0] if rotated else np.eye(3)
    a = basis * [1, 1, 3] @ basis.T
    fg.check_grad(lambda a: np.log(np.linalg.eigvalsh(a)).sum(), a)
    fg.check_grad(lambda a: np.linalg.eigh(a)[1][:, -1] ** 2, a)

    def rebuilt(a):  # The vectors' own gradient is zero here, and yet they matter.
        values, vectors = np.linalg.eigh(a)
        return (vectors[:, :2] * (values[:2] - 1) @ vectors[:, :2].T).sum()

    assert np.isnan(fg.grad(rebuilt)(a)).any()
    nested = fg.grad(lambda a: np.linalg.eigvalsh(a).sum())(fg.tensor(a, requires_grad=True))
    assert_close(nested, np.eye(3))


def test_equal_eigenvalues_share_their_gradients_in_any_basis(rng):
    basis = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    plane = basis[:, 1:] @ basis[:, 1:].T
    for i in 1, 2:
        slopes = fg.grad(lambda a, i=i: np.linalg.eigvalsh((a + a.T) / 2)[i])
        assert_close(slopes(np.eye(3) + plane), plane / 2)


def test_a_lone_eigenvalue_has_a_second_derivative_beside_repeated_ones(rng):
    x = rng.normal(size=(1, 3))  # The largest eigenvalue of `x.T @ x` is `x @ x.T`.
    assert_close(fg.hessian(lambda x: np.linalg.eigvalsh(x.T @ x)[-1])(x)[0, :, 0], 2 * np.eye(3))
    assert np.isnan(fg.hessian(lambda x: np.linalg.eigvalsh(x.T @ x)[0])(x)).all()


@pytest.mark.parametrize("order", [None, 0, 0.5, 1, 2, 3, np.inf, -1, -np.inf])
def test_a_vector_norm_is_flat_where_an_entry_is_zero(order):
    gradient = fg.grad(lambda x: np.linalg.norm(x, order))
    with np.errstate(divide="ignore"):
        assert_equal(gradient(np.zeros(3)), np.zeros(3))
        expected = -1 if order is None or order > 0 else 0
        assert_close(gradient(np.array([0.0, -2])), [0, expected])


@pytest.mark.parametrize("order", ["fro", "nuc", 2, -2, 1, np.inf])
def test_a_matrix_norm_is_flat_at_zero(order):
    assert not get(fg.grad(lambda x: np.linalg.norm(x, order))(np.zeros((2, 3)))).any()


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (np.float32, 1e-22),
        (np.float32, 1e20),
        (np.float64, 1e-161),
        (np.float64, 1e200),
    ],
)
@np.errstate(over="ignore")
def test_a_determinant_out_of_range_still_has_its_gradient(dtype, scale):
    a = np.array([[3, 1], [2, 5]], dtype) * scale
    cofactors = a[::-1, ::-1] * np.array([[1, -1], [-1, 1]], dtype)
    assert_close(fg.grad(np.linalg.det)(a), cofactors, 1e-5, 0)
