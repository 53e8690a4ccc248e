"""Whole programs as their authors would write them: plain NumPy, with no thought of `fg.jit`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fastgrad as fg
from benchmarks.nn.training import LARGE, LR, SMALL, mlp

DT, DIFFUSION, SWEEPS, MAX_NORM = 0.05, 0.2, 10, 3.0


class Program(NamedTuple):
    function: Callable[..., Any]
    args: tuple = ()
    params: Callable[[], list] = list  # Gives the parameters that a call updates.

    def __call__(self) -> Any:
        return self.function(*self.args)


def poisson_regression(weights: Any, x: Any, counts: Any, lib: Any = np) -> Any:
    scores = x @ weights
    return lib.sum(lib.exp(scores) - counts * scores)


def robust_likelihood(theta: Any, table: Any) -> Any:
    """Student's t with four degrees of freedom, around a row's effect plus a column's."""
    rows, columns, log_scale = theta[: len(table)], theta[len(table) : -1], theta[-1]
    z = (table - rows[:, None] - columns) / np.exp(log_scale)
    return np.nansum(2.5 * np.log1p(z**2 / 4) + log_scale)


def kalman_filter(theta: Any, series: Any, loadings: Any) -> Any:
    """Three states that fade, seen through two noisy series with gaps."""
    transition = np.diag(np.tanh(theta[:3])) + 0.1 * np.eye(3, k=1)
    shocks, noise = np.diag(np.exp(theta[3:6])), np.exp(theta[6:])
    state, covariance, total = np.zeros(3), np.eye(3), 0.0
    for y in series:
        state = transition @ state
        covariance = transition @ covariance @ transition.T + shocks
        seen = ~np.isnan(y)
        observe = loadings * seen[:, None]
        innovation = np.where(seen, y, 0) - observe @ state
        spread = observe @ covariance @ observe.T + np.diag(np.where(seen, noise, 1))
        precision = np.linalg.inv(spread)
        gain = covariance @ observe.T @ precision
        state = state + gain @ innovation
        covariance = covariance - gain @ observe @ covariance
        total += (innovation @ precision @ innovation + np.log(np.linalg.det(spread))) / 2
    return total


def lotka_volterra(theta: Any, observed: Any) -> Any:
    """The squared error of the path that RK4 takes from `theta[4:]`."""
    birth, predation, death, growth = theta[:4]

    def slope(state: Any) -> Any:
        prey, predators = state
        return np.stack(
            [prey * (birth - predation * predators), predators * (growth * prey - death)]
        )

    state, path = theta[4:], []
    for _ in range(len(observed)):
        k1 = slope(state)
        k2 = slope(state + DT / 2 * k1)
        k3 = slope(state + DT / 2 * k2)
        k4 = slope(state + DT * k3)
        state = state + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path.append(state)
    return np.sum((np.stack(path) - observed) ** 2)


def laplacian(u: Any) -> Any:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def diffusion(initial: Any, observed: Any) -> Any:
    u = initial.copy()
    for _ in range(SWEEPS):
        u[1:-1, 1:-1] += DIFFUSION * laplacian(u)
    return np.sum((u - observed) ** 2)


def adam(param: Any, grad: Any, mean: Any, square: Any, count: Any) -> None:
    count += 1
    mean *= 0.9
    mean += 0.1 * grad
    square *= 0.999
    square += 0.001 * grad**2
    param -= LR / (1 - 0.9**count) * mean / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)


def _glm() -> Program:
    rng = np.random.default_rng(0)
    args = rng.normal(size=5) / 10, rng.normal(size=(100, 5)), 1.0 * rng.poisson(2, 100)
    return Program(fg.value_and_grad(poisson_regression), args)


def _table() -> Program:
    rng = np.random.default_rng(0)
    table = rng.standard_t(4, (2000, 2000)).astype(np.float32)
    table[rng.random(table.shape) < 0.3] = np.nan
    theta = rng.standard_normal(sum(table.shape) + 1, np.float32) / 4
    return Program(fg.value_and_grad(robust_likelihood), (theta, table))


def _kalman() -> Program:
    rng = np.random.default_rng(0)
    series = np.where(rng.random((500, 2)) < 0.1, np.nan, rng.normal(size=(500, 2)))
    args = rng.normal(size=8) / 2, series, rng.normal(size=(2, 3))
    return Program(fg.value_and_grad(kalman_filter), args)


def _rk4() -> Program:
    observed = np.random.default_rng(0).uniform(1, 5, (200, 2))
    return Program(fg.value_and_grad(lotka_volterra), (np.array([1.5, 1, 3, 1, 2, 1]), observed))


def _stencil() -> Program:
    initial, observed = np.random.default_rng(0).normal(size=(2, 256, 256))
    return Program(fg.value_and_grad(diffusion), (initial.copy(), observed.copy()))


def _training(widths: tuple[int, ...], batch: int, clipped: bool = False) -> Program:
    fg.manual_seed(0)
    model, cross_entropy = mlp(fg.nn, widths), fg.nn.functional.cross_entropy
    optimizer = fg.optim.Adam(model.parameters(), lr=LR)

    def step(x: np.ndarray, y: np.ndarray) -> fg.Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def clipped_step(x: np.ndarray, y: np.ndarray) -> fg.Tensor:
        losses = cross_entropy(model(x), y, reduction="none")
        grads = fg.per_sample_grads(losses, model.parameters())
        optimizer.step([total / batch for total in grads.clipped_sum(MAX_NORM)])
        return losses.detach().mean()

    rng = np.random.default_rng(0)
    data = rng.standard_normal((batch, widths[0]), np.float32), rng.integers(widths[-1], size=batch)
    return Program(clipped_step if clipped else step, data, lambda: [*model.state_dict().values()])


def _adam() -> Program:
    grad = np.random.default_rng(0).standard_normal(2**24, np.float32)
    param, mean, square = (np.zeros_like(grad) for _ in range(3))
    return Program(adam, (param, grad, mean, square, np.zeros((), np.float32)), lambda: [param])


# Each call makes a new program, not yet jitted, with the same numbers.
WORKLOADS: dict[str, Callable[[], Program]] = {
    "glm": _glm,
    "table": _table,
    "kalman": _kalman,
    "rk4": _rk4,
    "stencil": _stencil,
    "small_step": partial(_training, *SMALL),
    "large_step": partial(_training, *LARGE),
    "clipped_step": partial(_training, *SMALL, clipped=True),
    "adam": _adam,
}
