import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend.device import lapack


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [11, 12, 40, 128, 200])
def test_triangular_and_nearly_triangular_systems(rng, n, dtype):
    lower = (np.tril(rng.normal(size=(n, n))) / n + np.eye(n)).astype(dtype)
    nearly, b = lower.copy(), rng.normal(size=(n, 1)).astype(dtype)
    nearly[1, 2] = 0.5
    for a in lower, lower.T, lower.T.copy(), nearly, nearly.T:
        np.testing.assert_allclose(lapack.solve(a, b), np.linalg.solve(a, b), 0, 1e-5, strict=True)
    expected = np.linalg.inv(lower.T)
    np.testing.assert_allclose(lapack.invert_upper(lower.T), expected, 0, 1e-5, strict=True)


def test_a_singular_triangle_raises():
    a = np.tri(20)
    a[7, 7] = 0
    with pytest.raises(np.linalg.LinAlgError, match="ingular"):
        lapack.solve(a, np.ones((20, 1)))


def test_the_gradient_of_a_gaussian_likelihood(rng):
    root, y = rng.normal(size=(30, 30)), rng.normal(size=30)
    covariance = root @ root.T + 30 * np.eye(30)

    def likelihood(a):
        lower = np.linalg.cholesky((a + a.T) / 2)
        return (np.linalg.solve(lower, y) ** 2).sum() / 2 + np.log(np.diag(lower)).sum()

    inverse = np.linalg.inv(covariance)
    expected = (inverse - np.outer(inverse @ y, inverse @ y)) / 2
    np.testing.assert_allclose(fg.grad(likelihood)(covariance), expected, atol=1e-14)
