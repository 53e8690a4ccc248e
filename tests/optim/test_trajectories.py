"""A hundred steps beside PyTorch's optimizers, and beside WNGrad's and Lion's formulas."""

import numpy as np
import pytest
import torch

import fastgrad as fg
from tests.support import assert_close, assert_equal, get, put

STEPS = 100
SHAPES = [(5, 7), (33,), (), (2, 3, 4)]
PYTORCHS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "dampening": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "amsgrad": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3, "amsgrad": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}),
    ("Adagrad", {"lr": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01, "momentum": 0.5, "centered": True, "maximize": True}),
]


def gradients(rng, params):
    """Gradients that depend on the parameters, so that an error grows. Some are missing."""
    return [
        None if rng.random() < 0.1 else np.asarray(np.sin(p) + rng.normal(size=p.shape), p.dtype)
        for p in params
    ]


@pytest.mark.parametrize(("dtype", "max_norm"), [("f8", None), ("f4", 7.0)])
@pytest.mark.parametrize(("name", "options"), PYTORCHS)
def test_pytorchs_trajectory(rng, name, options, dtype, max_norm):
    starts = [np.asarray(rng.normal(size=shape), dtype) for shape in SHAPES]
    ours, theirs = [put(start) for start in starts], [torch.tensor(start) for start in starts]

    def groups(params):
        return [{"params": params[:3]}, {"params": params[3:], "lr": 0.02}]

    optimizer = getattr(fg.optim, name)(groups(ours), **options, max_grad_norm=max_norm)
    peer = getattr(torch.optim, name)(groups(theirs), **options)
    for step in range(STEPS):
        if step == 50:
            for stepped in (optimizer, peer):
                stepped.param_groups[0]["lr"] /= 2
        seed = rng.integers(2**32)
        optimizer.step(gradients(np.random.default_rng(seed), map(get, ours)))
        for param, grad in zip(
            theirs, gradients(np.random.default_rng(seed), map(get, theirs)), strict=True
        ):
            param.grad = None if grad is None else torch.tensor(grad)
        if max_norm:
            torch.nn.utils.clip_grad_norm_(theirs, max_norm)
        peer.step()
    tolerance = 1e-10 if dtype == "f8" else 1e-4
    for param, twin, start in zip(ours, theirs, starts, strict=True):
        assert_close(param, twin, rtol=tolerance, atol=tolerance)
        assert not np.allclose(twin, start, atol=1e-3)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("variant", ["paper", "caffe2"])
def test_wngrad_clips_then_decays_then_measures_then_adds_momentum(rng, variant, per_row):
    lr, epsilon, momentum, decay, max_norm = 0.7, 0.1, 0.8, 0.05, 7.0
    expected = [np.asarray(rng.normal(size=shape)) for shape in SHAPES]
    params = [put(start) for start in expected]
    optimizer = fg.optim.WNGrad(
        params,
        lr,
        b0=2,
        variant=variant,
        epsilon=epsilon,
        momentum=momentum,
        weight_decay=decay,
        per_row=per_row,
        max_grad_norm=max_norm,
    )
    bs, velocities = [2.0] * len(params), [0.0] * len(params)
    for _ in range(STEPS):
        grads = gradients(rng, expected)
        optimizer.step(grads)
        norm = np.sqrt(sum((grad**2).sum() for grad in grads if grad is not None))
        for i, given in enumerate(grads):
            if given is None:
                continue
            grad = given * min(1, max_norm / (norm + 1e-6)) + decay * expected[i]
            squares = np.sum(grad**2, tuple(range(per_row, grad.ndim)), keepdims=True)
            velocities[i] = momentum * velocities[i] + grad
            if variant == "paper":
                bs[i] = bs[i] + lr**2 * squares / bs[i]
            expected[i] = expected[i] - lr * velocities[i] / (bs[i] + epsilon)
            if variant == "caffe2":
                bs[i] = bs[i] + squares / (bs[i] + epsilon)
    for param, state, value, b in zip(
        params, optimizer.state_dict()["state"], expected, bs, strict=True
    ):
        assert_close(param, value)
        assert_close(state["b"], np.ravel(b))


@pytest.mark.parametrize("maximize", [False, True])
def test_lion_follows_its_equations(rng, maximize):
    lr, beta1, beta2, decay = 0.01, 0.8, 0.95, 0.3
    expected, mean = rng.normal(size=40), np.zeros(40)
    param = put(expected)
    optimizer = fg.optim.Lion([param], lr, (beta1, beta2), decay, maximize=maximize)
    for _ in range(STEPS):
        grad = np.sin(expected) + rng.normal(size=40)
        grad[0] = 0  # Its sign is 0, so it only decays.
        optimizer.step([-grad if maximize else grad])
        expected = expected - lr * (np.sign(beta1 * mean + (1 - beta1) * grad) + decay * expected)
        mean = beta2 * mean + (1 - beta2) * grad
    assert_close(param, expected)
    assert_close(optimizer.state_dict()["state"][0]["exp_avg"], mean)


def test_a_centered_variance_that_rounds_below_zero_gives_no_nan():
    param, grad = put(np.zeros(64, "f4")), np.linspace(1, 2, 64, dtype="f4")
    optimizer = fg.optim.RMSprop([param], alpha=0.1, centered=True)
    for _ in range(20):
        optimizer.step([grad])
    assert (get(param) < 0).all()


@pytest.mark.parametrize("name", ["WNGrad", "SGD", "Adam", "Adagrad"])
def test_float16_computes_and_keeps_its_state_in_float32(rng, name):
    options = {"momentum": 0.9} if name in ("WNGrad", "SGD") else {}
    half = put(rng.normal(size=40).astype("f2"))
    single = half.astype("f4")
    optimizers = [getattr(fg.optim, name)([param], **options) for param in (half, single)]
    for _ in range(5):
        grad = (rng.normal(size=40) * 1000).astype("f2")  # Its squares overflow float16.
        for optimizer in optimizers:
            optimizer.step([grad])
        assert_equal(half, single.astype("f2"))
    narrow, wide = (optimizer.state_dict()["state"][0] for optimizer in optimizers)
    assert_equal(get(half) + narrow["remainder"], single)
    for key, value in wide.items():
        assert narrow[key].dtype == value.dtype
        assert_equal(narrow[key], value)
