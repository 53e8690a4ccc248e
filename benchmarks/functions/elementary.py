"""Elementary functions, powers, running sums and activations of large arrays, against PyTorch."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.special

import fastgrad as fg
from benchmarks.harness import check, peer, race, row

SIDE = 1000  # Much larger, and PyTorch's time would go on getting new pages for its result.
_EXACT = SimpleNamespace(erf=scipy.special.erf, logaddexp=np.logaddexp)

# Each takes the library, normal entries `x` and `y`, and positive ones `p`.
WORKLOADS: dict[str, Callable[..., Any]] = {
    "erf": lambda lib, x, y, p: lib.erf(x),
    "logaddexp": lambda lib, x, y, p: lib.logaddexp(x, y),
    "x ** 3, either sign": lambda lib, x, y, p: x**3,
    "x ** 7, either sign": lambda lib, x, y, p: x**7,
    "x ** 1.7": lambda lib, x, y, p: p**1.7,
    "x ** y": lambda lib, x, y, p: p**y,
    "2.5 ** y": lambda lib, x, y, p: 2.5**y,
    "cumsum along rows": lambda lib, x, y, p: p.cumsum(1),
    "cumsum down columns": lambda lib, x, y, p: p.cumsum(0),
    "cumsum, flat": lambda lib, x, y, p: p.reshape(-1).cumsum(0),
}
SLOPES: dict[str, Callable[..., Any]] = {
    "elu": lambda x: np.exp(np.minimum(x, 0)),
    "softplus": scipy.special.expit,
    "sigmoid": lambda x: scipy.special.expit(x) * scipy.special.expit(-x),
}


def _race(
    name: str, workload: Callable[..., Any], arrays: list[Any], expected: Any, target: float | None
) -> str:
    ours = [fg.tensor(array) for array in arrays]
    contenders = {"fastgrad": lambda: workload(fg, *ours)}
    if torch := peer("torch"):
        theirs = [torch.tensor(array) for array in arrays]
        contenders["PyTorch"] = lambda: workload(torch, *theirs)
    check(contenders, expected)
    times = race(contenders)
    return row(f"{name}, {arrays[0].dtype}, {SIDE:,}²", times.pop("fastgrad"), times, target)


def _gradient_of(name: str) -> Callable[..., Any]:
    def gradient(lib: Any, x: Any, seed: Any) -> Any:
        x = x.detach().requires_grad_()
        getattr(lib.nn.functional, name)(x).backward(seed)
        return x.grad

    return gradient


def rows() -> Iterator[str]:
    x, y = np.random.default_rng(0).normal(size=(2, SIDE, SIDE))
    exact = x, y, abs(x) + 0.01
    for dtype in (np.float32, np.float64):
        arrays = [array.astype(dtype) for array in exact]
        for name, workload in WORKLOADS.items():
            yield _race(name, workload, arrays, workload(_EXACT, *exact), 1)
    for name, slope in SLOPES.items():
        arrays = [x.astype(np.float32), y.astype(np.float32)]
        yield _race(f"{name} and its gradient", _gradient_of(name), arrays, y * slope(x), None)
