"""A step of Adam on float32 tensors that hold their gradients: one large, and many small."""

from collections.abc import Callable, Iterator

import numpy as np

import fastgrad as fg
from benchmarks.allocation import allocated
from benchmarks.harness import peer, race, row

LR, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-8

Step = Callable[[], list]  # Takes a step, and returns the parameters.


def _stepping(optimizer: object, params: list) -> Step:
    def step() -> list:
        optimizer.step()
        return params

    return step


def _ours(grads: np.ndarray, check_finite: bool) -> Step:
    params = [fg.tensor(np.zeros_like(grad), requires_grad=True) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return _stepping(fg.optim.Adam(params, LR, check_finite=check_finite), params)


def _pytorch(torch: object, grads: np.ndarray, **form: bool) -> Step:
    params = [torch.zeros(len(grad)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)
    return _stepping(torch.optim.Adam(params, LR, **form), params)


def _jax(jax: object, grads: np.ndarray) -> Step:
    def update(params: list, means: list, squares: list, t: object, grads: list) -> tuple:
        means = [BETA1 * m + (1 - BETA1) * g for m, g in zip(means, grads, strict=True)]
        squares = [BETA2 * v + (1 - BETA2) * g * g for v, g in zip(squares, grads, strict=True)]
        rate, correction = LR / (1 - BETA1**t), 1 / (1 - BETA2**t)
        params = [
            p - rate * m / (jax.numpy.sqrt(v * correction) + EPS)
            for p, m, v in zip(params, means, squares, strict=True)
        ]
        return params, means, squares, t + 1

    jitted, on_jax = jax.jit(update, donate_argnums=(0, 1, 2, 3)), jax.device_put(list(grads))
    state = [
        *([jax.numpy.zeros(len(grad)) for grad in grads] for _ in range(3)),
        jax.numpy.ones(()),
    ]

    def step() -> list:
        state[:] = jax.block_until_ready(jitted(*state, on_jax))
        return state[0]

    return step


def _rows(workload: str, count: int, size: int) -> Iterator[str]:
    grads = np.random.default_rng(0).standard_normal((count, size), np.float32)
    steps = {"fastgrad": _ours(grads, True), "unchecked": _ours(grads, False)}
    if torch := peer("torch"):
        steps["PyTorch fused"] = _pytorch(torch, grads, fused=True)
        steps["PyTorch foreach"] = _pytorch(torch, grads, foreach=True)
    if jax := peer("jax"):
        steps["JAX"] = _jax(jax, grads)
    # Under a constant gradient, the corrected moments are that gradient and its square.
    expected = -2 * LR * grads / (np.abs(grads) + EPS)
    for name, step in steps.items():
        step()
        with fg.no_grad():
            found = np.stack([np.asarray(param) for param in step()])
        np.testing.assert_allclose(found, expected, 1e-4, err_msg=name)
    workload = allocated(workload, steps["fastgrad"], grads.nbytes)
    times = race(steps)
    checked, unchecked = times.pop("fastgrad"), times.pop("unchecked")
    yield row(workload, checked, times, 1)
    yield row("the same, with `check_finite=False`", unchecked, times, 1)


def rows() -> Iterator[str]:
    yield from _rows("Adam, 2²⁵ elements", 1, 2**25)
    yield from _rows("Adam, 200 tensors of 1,024", 200, 1024)
