"""What a released fastgrad saved still resumes."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import fastgrad as fg
from tests.checkpoint import released
from tests.support import assert_close


@pytest.fixture(scope="module")
def state():
    return fg.load(Path(__file__).with_name("release-96e02b5.safetensors"))


@pytest.mark.parametrize("run", released.RUNS)
def test_a_run_goes_on_as_it_would_have(state, run):
    (model, optimizer), saved = released.build(run), state[run]
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for own, stored in zip(
        optimizer.state_dict()["state"], saved["optimizer"]["state"], strict=True
    ):
        np.testing.assert_equal({name: own[name] for name in stored}, stored)
    for name, tensor in released.train(model, optimizer).items():
        tolerance = 16 * np.finfo(run.split()[1]).eps
        assert_close(tensor, saved["three steps on"][name], tolerance, tolerance)


def test_a_private_run_keeps_what_it_has_spent(state):
    (model, private), saved = released.build_private(), state["private"]
    model.load_state_dict(saved["model"])
    private.load_state_dict(saved["optimizer"])
    assert (private.steps, private.epsilon(1e-5)) == (3, pytest.approx(saved["epsilon"]))
    for rows in private.batches(1):
        private.step(lambda rows: model(released.X[rows])[:, 0] ** 2, rows)
    assert private.steps == 5
    assert private.epsilon(1e-5) > saved["epsilon"]


def test_optimizers_that_it_pickled_step():
    model, private = pickle.loads(Path(__file__).with_name("release-96e02b5.pickle").read_bytes())
    private.step(lambda rows: model(released.X[rows])[:, 0] ** 2, [0, 1])
    assert (private.steps, private.optimizer.check_finite) == (4, True)


@pytest.mark.parametrize(
    "path",
    [
        "backend.choice.get_backend",
        "tensor.calculus.check.check_grad",
        "tensor.calculus.custom.custom_vjp",
        "tensor.calculus.transforms.value_and_grad",
        "tensor.routines.calculus.polyval",
        "tensor.routines.contractions.cov",
        *(
            f"tensor.routines.picking.{name}"
            for name in ("argsort", "diag", "sort", "trace", "tril", "triu")
        ),
    ],
)
def test_functions_that_it_pickled_are_found(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"cfastgrad.{module}\n{name}\n.".encode()) is getattr(fg, name)


def test_results_of_linear_algebra_that_it_pickled_are_found():
    for result in fg.linalg.eigh(np.eye(2)), fg.linalg.slogdet(np.eye(2)):
        name = f"cfastgrad.tensor.routines.linalg\n{type(result).__name__}\n."
        assert pickle.loads(name.encode()) is type(result)
