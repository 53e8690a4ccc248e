import numpy as np
import pytest

import fastgrad as fg
from fastgrad import nn
from fastgrad.privacy import check_independent

ROWS = np.array([4, 1, 7, 2, 9])


@pytest.fixture(params=[np.float32, np.float64])
def problem(request, rng):
    x = rng.normal(size=(10, 6)).astype(request.param)
    return x, fg.tensor(rng.normal(size=(6, 3)).astype(request.param), requires_grad=True)


def test_independent_rows_pass_and_leave_no_gradient(problem, rng):
    (x, w), y = problem, rng.integers(3, size=10)

    def loss_fn(rows):
        logits = 5 * fg.tanh((x[rows] - x.mean(0)) @ w)
        losses = nn.functional.cross_entropy(logits, y[rows], reduction="none")
        return fg.as_masked_tensor(losses, np.asarray(rows) != 7)

    for rows in (ROWS, ROWS.tolist(), range(10)):
        assert check_independent(loss_fn, rows, w) is None
    assert w.grad is None


def only_in_the_gradient(x, w):
    h = (x @ w).sum(1)
    return (h - h.detach()) * x.mean()


@pytest.mark.parametrize(
    ("losses", "found"),
    [
        (lambda x, w: ((x - x.mean(0)) @ w).sum(1), "the loss of"),
        (lambda x, w: ((x @ w) - (x @ w).detach().mean(0)).sum(1) ** 2, "the loss of"),
        (lambda x, w: ((x @ w) - (x @ w).mean(0)).sum(1) ** 2, "the loss of"),
        (lambda x, w: (x @ w).sum(1) / len(x), "the loss of"),
        (lambda x, w: (x @ w).sum(1) * (1 + 0.01 * (np.arange(len(x)) == 4)), r"rows\[4\]"),
        (only_in_the_gradient, "the gradient of"),
    ],
)
def test_mixing_that_a_backward_pass_cannot_see_is_found(problem, losses, found):
    x, w = problem
    with pytest.raises(RuntimeError, match=f"mixes samples.*{found}"):
        check_independent(lambda rows: losses(x[rows], w), ROWS, [w])


def test_randomness_is_not_taken_for_mixing(problem, rng):
    x, w = problem
    with pytest.raises(RuntimeError, match=r"^loss_fn gives other results.*assume_independent"):
        check_independent(lambda rows: (x[rows] @ w).sum(1) * rng.random(len(rows)), ROWS, w)


def test_a_check_that_could_show_nothing_is_refused(problem):
    x, w = problem
    with pytest.raises(ValueError, match="at least 2 rows"):
        check_independent(lambda rows: (x[rows] @ w).sum(1), ROWS[:1], w)
    with pytest.raises(ValueError, match="one loss for each row"):
        check_independent(lambda rows: (x @ w).sum(1), ROWS, w)
    with pytest.raises(ValueError, match="not finite"):
        check_independent(lambda rows: (x[rows] @ w).sum(1) + np.inf, ROWS, w)
