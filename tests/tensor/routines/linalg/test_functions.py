"""The exponential of defective, stiff and large matrices; powers; chains of products."""

import numpy as np
import pytest
import scipy.linalg

import fastgrad as fg
from fastgrad.tensor.routines.linalg.products import _cheapest_cuts
from tests.support import assert_close, assert_equal
from tests.tensor.routines.linalg.matrices import assert_smooth


@pytest.mark.parametrize("scale", [0, 1e-9, 0.1, 1, 30])
def test_expm_and_its_gradient_are_scipys(rng, scale):
    a, seed = rng.normal(size=(2, 6, 6)) * [[[scale]], [[1]]]
    leaf = fg.tensor(a, requires_grad=True)
    (result := fg.linalg.expm(leaf)).backward(seed)
    expected = scipy.linalg.expm(a), scipy.linalg.expm_frechet(a.T, seed)[1]
    for actual, wanted in zip((result, leaf.grad), expected, strict=True):
        assert_close(actual, wanted, 0, 1e-12 * abs(wanted).max())


@pytest.mark.parametrize("a", [np.zeros((2, 2)), np.eye(3), np.eye(3, k=1) * 2 - np.eye(3)])
def test_expm_is_smooth_at_repeated_eigenvalues(a):
    assert_smooth(fg.linalg.expm, a)


@pytest.mark.parametrize(
    ("x", "y", "link"), [(1, -1, 1e12), (-1e12, -0.5, 1e12), (-300, -2, 1), (1e-9, 50, 1e-200)]
)
def test_expm_keeps_small_entries_beside_large_ones(x, y, link):
    corner = link * (np.exp(x) - np.exp(y)) / (x - y)
    expected = [[np.exp(x), corner], [0, np.exp(y)]]
    assert_close(fg.linalg.expm([[x, link], [0, y]]), expected, 1e-12, 0)
    slopes = fg.grad(lambda a: fg.linalg.expm(a)[1, 1])(np.array([[x, link], [0, y]], float))
    assert_close(slopes[1, 1], np.exp(y), 1e-12, 0)


def test_expm_of_one_matrix_does_not_mind_the_others_in_its_stack(rng):
    a = rng.normal(size=(3, 3))
    stack = np.stack([a, -1e100 * np.eye(3), a * np.nan])
    assert_close(fg.linalg.expm(stack), [scipy.linalg.expm(a), 0 * a, a * np.nan], 1e-12)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2)], ids=str)
def test_expm_of_nothing(shape):
    assert fg.grad(lambda a: fg.linalg.expm(a).sum())(np.zeros(shape)).shape == shape


def test_expm_under_jit_follows_the_norm(rng):
    jitted, a = fg.jit(fg.linalg.expm), rng.normal(size=(3, 3))
    for scale in (0.01, 0.01, 0.02, 20, 0.01):
        assert_close(jitted(fg.tensor(a * scale)), scipy.linalg.expm(a * scale))


def test_a_first_power_is_a_copy():
    a = fg.eye(2)
    np.linalg.matrix_power(a, 1)[...] = 5
    assert_equal(a, np.eye(2))


def test_a_chain_is_multiplied_in_the_cheapest_order():
    assert _cheapest_cuts([50, 2, 50, 2])[0, 3] == 1
    assert _cheapest_cuts([2, 50, 2, 50])[0, 3] == 2
    column = fg.ones((200_000, 1))  # From the left, this would take 320 GB.
    assert_equal(np.linalg.multi_dot([column, column.T, column]), column * 200_000)


def test_cho_solve_takes_stacks_and_reads_one_triangle(rng):
    root, b = np.tril(rng.normal(size=(3, 3, 3))) + 4 * np.eye(3), rng.normal(size=3)
    spoiled = root + np.triu(np.full((3, 3), np.nan), 1)
    for pair in (spoiled, True), (spoiled.mT, False):
        assert_close(fg.linalg.cho_solve(pair, b), np.linalg.solve(root @ root.mT, b))
    for unpaired in np.eye(2), np.eye(2).tolist():
        with pytest.raises(TypeError, match="pair"):
            fg.linalg.cho_solve(unpaired, np.ones(2))
