import pytest

from tests.support import run_python

pytestmark = pytest.mark.own_process


def figures_of(example, *arguments):
    output = run_python(f"import runpy; runpy.run_path('examples/{example}.py')['main']{arguments}")
    return [float(line.split(": ")[1]) for line in output.splitlines() if ": " in line]


def test_mnist_is_learnt_at_epsilon_8():
    _, epsilon, accuracy = figures_of("private_mnist", 0)
    assert 7.99 <= epsilon <= 8
    assert accuracy >= 0.86


def test_gradient_norms_find_most_of_250_flipped_labels():
    _, among_250, among_500 = figures_of("flipped_labels")
    assert among_250 >= 190
    assert among_500 >= 235


def test_projections_rank_digits_nearly_as_their_gradients_do():
    found, scores, ranks, gradients, projections = figures_of("influence")
    assert found >= 15
    assert scores >= 0.98
    assert ranks >= 0.88
    assert projections < gradients / 100
