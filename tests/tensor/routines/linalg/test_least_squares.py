"""`pinv`, `lstsq` and `polyfit` where singular vectors have no derivative, and on hard data."""

import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal
from tests.tensor.routines.linalg.matrices import SHAPES, assert_smooth, curvature, with_values


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "values", [[1, 1, 1, 1], [2, 2, 0, 0], [2, 2, 0.3, 0.3], [2, 1, 0.3, 0]], ids=str
)
def test_repeated_zero_and_dropped_values_are_smooth(rng, shape, values):
    a, b = with_values(rng, shape, values), rng.normal(size=(shape[0], 2))
    assert_close(np.linalg.pinv(fg.tensor(a), 0.25), np.linalg.pinv(a, 0.25))
    assert_smooth(lambda a: np.linalg.pinv(a, 0.25), a)
    assert_smooth(lambda a, b: np.linalg.lstsq(a, b, 0.25)[0], a, b)


def test_by_default_the_derivative_is_that_among_matrices_of_one_rank(rng):
    left, right, b = rng.normal(size=(6, 2)), rng.normal(size=(2, 4)), rng.normal(size=6)
    assert_smooth(lambda x, y: np.linalg.pinv(x @ y, rtol=None), left, right)
    assert_smooth(lambda x, y, b: np.linalg.lstsq(x @ y, b)[0], left, right, b)
    _, squares, rank, _ = np.linalg.lstsq(fg.tensor(left @ right), b)
    assert (squares.shape, int(rank)) == ((0,), 2)


def test_each_matrix_of_a_stack_has_its_own_rank(rng):
    stack = np.stack([with_values(rng, (4, 3), s) for s in ([2, 1, 1], [2, 0.1, 0])])
    assert_smooth(lambda a: np.linalg.pinv(a, 0.2), stack)
    assert_equal(fg.grad(lambda a: np.linalg.pinv(a).sum())(np.zeros((2, 3))), np.zeros((2, 3)))


def test_the_singular_values_of_lstsq_have_a_gradient(rng):
    assert_smooth(lambda a: np.linalg.lstsq(a, np.ones(5))[3], rng.normal(size=(5, 3)))


def test_an_ill_conditioned_system_does_not_have_its_condition_squared(rng):
    a, x = with_values(rng, (8, 3), [1, 1e-5, 1e-9]), rng.normal(size=3)
    found = np.linalg.lstsq(fg.tensor(a, requires_grad=True), a @ x)[0]
    assert_close(found, x, 0, 1e-6)
    assert_close(found @ a.T, a @ x, 0, 1e-14)


def test_a_column_whose_solution_is_not_used_is_dropped(rng):
    a, b = rng.normal(size=(3, 2)), np.array([[1, np.nan], [2, 3], [0, 1]])
    gradients = fg.grad(lambda a, b: np.linalg.lstsq(a, b * b)[0][:, 0].sum(), (0, 1))
    for pair in zip(gradients(a, b), gradients(a, np.nan_to_num(b)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (0, 0)], ids=str)
def test_an_empty_system(shape):
    a, b = np.zeros(shape), np.ones(shape[0])
    for pair in zip(np.linalg.lstsq(fg.tensor(a), b)[::2], np.linalg.lstsq(a, b)[::2], strict=True):
        assert_equal(*pair)
    assert curvature(lambda a: (np.linalg.lstsq(a, b)[0] ** 2).sum(), a).shape == shape


@pytest.mark.parametrize("shape", [(200_000, 2), (2, 200_000)], ids=str)
def test_no_square_of_the_long_side_is_formed(rng, shape):
    """That would take 320 GB."""
    a = with_values(rng, shape, [1, 0.1])
    gradient = fg.grad(lambda a: (np.linalg.pinv(a, 0.5) ** 2).sum() / 2)(a)
    assert_close(gradient, -np.linalg.pinv(a, 0.5).T)


def test_polyfit_warns_of_too_few_points_and_stays_right(rng):
    x, y = np.array([1.0, 2, 4]), rng.normal(size=3)
    with pytest.warns(np.exceptions.RankWarning):
        assert_smooth(lambda x, y: np.polyfit(x, y, 3), x, y)


def test_polyfit_takes_points_far_from_unit_scale(rng):
    x, y = np.linspace(1, 2, 9), rng.normal(size=9)
    scaled = np.polyfit(fg.tensor(x * 1e60), y, 3) * 1e60 ** np.arange(3, -1, -1)
    assert_close(scaled, np.polyfit(x, y, 3))


@pytest.mark.parametrize("f", [np.linalg.pinv, np.linalg.qr, lambda a: np.polyfit([0, 1], a, 1)])
def test_hidden_entries_are_refused(f):
    with pytest.raises(TypeError, match="does not take masked"):
        f(fg.masked_nan([[1, np.nan], [2, 3]]))
