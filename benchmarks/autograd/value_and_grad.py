"""What `scipy.optimize` would call: from NumPy parameters to a value and a NumPy gradient.

All contenders run the same float64 code. PyTorch alone is told that a factor is triangular, and
MyGrad has no linear algebra. fastgrad copies a bare array that its gradient needs, since it cannot
see writes to one, so it also runs on data that was made a tensor beforehand, as PyTorch's is.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, peer, race, row


def _logistic_regression(lib: Any, weights: Any, x: Any, y: Any) -> Any:
    scores = x @ weights[1:] + weights[0]
    return lib.mean(lib.log1p(lib.exp(scores)) - y * scores) + 1e-3 * lib.sum(weights**2)


def _gaussian_process(lib: Any, theta: Any, distances: Any, eye: Any, y: Any) -> Any:
    scale, length, noise = lib.exp(theta)
    lower = lib.linalg.cholesky(scale * lib.exp(distances * (-0.5 / length**2)) + noise * eye)
    if lib.__name__ == "torch":
        whitened = lib.linalg.solve_triangular(lower, y[:, None], upper=False)[:, 0]
    else:
        whitened = lib.linalg.solve(lower, y)
    return lib.sum(whitened**2) / 2 + lib.sum(lib.log(lib.diag(lower)))


def _by_backward(loss: Callable, lib: Any, leaf: Callable, data: tuple) -> Callable:
    def value_and_grad(start: np.ndarray) -> tuple:
        parameters = leaf(start)
        value = loss(lib, parameters, *data)
        value.backward()
        return value.item(), np.asarray(parameters.grad)

    return value_and_grad


def _race(
    workload: str, loss: Callable, start: np.ndarray, *data: np.ndarray, small: bool
) -> Iterator[str]:
    shared = tuple(map(fg.tensor, data))
    functions = {
        "bare": fg.value_and_grad(lambda p: loss(np, p, *data)),
        "wrapped": fg.value_and_grad(lambda p: loss(np, p, *shared)),
    }
    if autograd := peer("autograd"):
        wrapped = peer("autograd.numpy")
        functions["autograd"] = autograd.value_and_grad(lambda p: loss(wrapped, p, *data))
    if (mygrad := peer("mygrad")) and loss is _logistic_regression:
        functions["MyGrad"] = _by_backward(loss, mygrad, mygrad.tensor, data)
    if torch := peer("torch"):
        tensors = tuple(map(torch.from_numpy, data))
        functions["PyTorch"] = _by_backward(
            loss, torch, lambda p: torch.tensor(p, requires_grad=True), tensors
        )
    contenders = {name: lambda f=f: np.append(*f(start)) for name, f in functions.items()}
    slopes = [
        loss(np, start + h, *data) - loss(np, start - h, *data) for h in np.eye(len(start)) / 1e5
    ]
    check(contenders, np.append(loss(np, start, *data), np.array(slopes) * 1e5 / 2), 1e-5)
    times = race(contenders, rounds=60, pause=0, turn=0.015) if small else race(contenders)
    bare, once = times.pop("bare"), times.pop("wrapped")
    yield row(f"value_and_grad, {workload}", bare, times, 1 if small else None)
    yield row("the same, with the data copied once by `fg.tensor`", once, times, None)


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    for n, width in ((100, 5), (200_000, 50)):
        x, y = rng.normal(size=(n, width)), 1.0 * rng.integers(0, 2, n)
        start, workload = rng.normal(size=width + 1) / 10, f"logistic regression, {n:,} by {width}"
        yield from _race(workload, _logistic_regression, start, x, y, small=n < 500)
    for n in (30, 1000):
        t = rng.uniform(0, 10, n)
        data = np.subtract.outer(t, t) ** 2, np.eye(n), np.sin(t) + rng.normal(size=n) / 10
        start, workload = np.array([0.0, 0.5, -3.0]), f"Gaussian process, {n:,} points"
        yield from _race(workload, _gaussian_process, start, *data, small=n < 500)
