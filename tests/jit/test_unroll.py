"""Sums over a tall table of few columns become loops over its rows."""

import numpy as np
import pytest

import fastgrad as fg
from tests.jit.support import assert_alike, assert_replayed

pytestmark = pytest.mark.skipif(fg.get_backend() != "cpu", reason="Only the CPU unrolls.")

ROWS = 1500


def squares(beta, x):
    return (1 - x @ beta) ** 2


CALLS = {
    "scores": fg.jacobian(squares),
    "gradient": fg.value_and_grad(lambda beta, x: squares(beta, x).sum()),
    "rows, columns and all": lambda beta, x: [(x * beta).sum(axis) for axis in (1, 0, None)],
    "counts": lambda beta, x: [(x > beta).sum(axis) for axis in (1, 0)],
    "backwards": lambda beta, x: x[::-1, ::-1] @ beta + x @ np.arange(3, dtype=x.dtype),
    "centred": lambda beta, x: (x - x.mean(0)) @ beta,
    "written between": lambda beta, x: (x @ beta, np.negative(x, out=x).sum(1), x.copy()),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_gives_what_the_function_does(rng, name, dtype):
    jitted = fg.jit(CALLS[name])
    for has_gaps in False, False, True:
        beta, x = (rng.integers(-4, 5, shape).astype(dtype) for shape in (3, (ROWS, 3)))
        if has_gaps:
            x[5, 1] = np.nan
        assert_alike(jitted(beta, x.copy()), CALLS[name](beta, x.copy()))
    assert_replayed(jitted, beta, x)


@pytest.mark.parametrize("name", ["scores", "gradient"])
def test_a_regression_is_one_pass_over_its_rows(name):
    args = np.ones(3), np.ones((ROWS, 3))
    (jitted := fg.jit(CALLS[name]))(*args)
    assert f"fused loops: 1\n  {ROWS}: " in jitted.explain(*args)
