"""A whole training step with Adam: on a quiet machine, and on a crowded one."""

import contextlib
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.special

import fastgrad as fg
from benchmarks.harness import check, peer, race, row

SMALL, LARGE = ((32, 64, 4), 64), ((784, 512, 256, 10), 256)
LR, CHECKED_STEPS = 1e-4, 5

Step = Callable[[], float]


def mlp(nn: Any, widths: tuple[int, ...]) -> Any:
    layers = [(nn.Linear(m, n), nn.ReLU()) for m, n in itertools.pairwise(widths)]
    return nn.Sequential(*[*itertools.chain(*layers)][:-1])


def eager_step(library: Any, model: Any, x: np.ndarray, y: np.ndarray, **options: Any) -> Step:
    optimizer = library.optim.Adam(model.parameters(), lr=LR, **options)
    x, y = library.tensor(x), library.tensor(y)

    def step() -> float:
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def jax_step(
    jax: Any, value_and_grad: Callable, params: list[np.ndarray], x: np.ndarray, y: np.ndarray
) -> tuple[Step, Callable[[], list]]:
    """Return the step, and a function that gives the parameters as they now are."""

    def loss(params: list, x: Any, y: Any) -> Any:
        for i in range(0, len(params), 2):
            x = (jax.nn.relu(x) if i else x) @ params[i].T + params[i + 1]
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1).mean()

    def adam(state: tuple, x: Any, y: Any) -> tuple:
        params, means, squares, count = state
        (value, grads), count = value_and_grad(loss)(params, x, y), count + 1
        means = [0.9 * m + 0.1 * g for m, g in zip(means, grads, strict=True)]
        squares = [0.999 * s + 0.001 * g * g for s, g in zip(squares, grads, strict=True)]
        rate, bias = LR / (1 - 0.9**count), 1 - 0.999**count
        parts = zip(params, means, squares, strict=True)
        params = [p - rate * m / (jax.numpy.sqrt(s / bias) + 1e-8) for p, m, s in parts]
        return (params, means, squares, count), value

    zeros = [[np.zeros_like(p) for p in params] for _ in range(2)]
    state = jax.tree.map(jax.numpy.array, (params, *zeros, np.float32(0)))
    jitted, data = jax.jit(adam, donate_argnums=0), jax.device_put((x, y))

    def step() -> float:
        nonlocal state
        state, value = jitted(state, *data)
        return float(value)

    return step, lambda: state[0]


def steps(widths: tuple[int, ...], batch: int) -> dict[str, Step]:
    """Return each library's step, once all have given the same losses from the same start."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((batch, widths[0]), np.float32), rng.integers(widths[-1], size=batch)
    fg.manual_seed(0)
    model = mlp(fg.nn, widths)
    start = {name: np.array(value) for name, value in model.state_dict().items()}
    found = {"fastgrad": eager_step(fg, model, x, y)}
    if torch := peer("torch"):
        for name, fused in ("PyTorch", False), ("PyTorch fused", True):
            twin = mlp(torch.nn, widths)
            twin.load_state_dict({name: torch.tensor(value) for name, value in start.items()})
            found[name] = eager_step(torch, twin, x, y, fused=fused)
    if jax := peer("jax"):
        found["jitted JAX"], _ = jax_step(jax, jax.value_and_grad, list(start.values()), x, y)
    losses = {name: lambda f=f: [f() for _ in range(CHECKED_STEPS)] for name, f in found.items()}
    check(losses, losses.pop("fastgrad")(), 1e-4)
    return found


def label(widths: tuple[int, ...], batch: int) -> str:
    return f"training step with Adam, MLP {'-'.join(map(str, widths))}, batch {batch}"


@contextlib.contextmanager
def crowd(count: int) -> Iterator[None]:
    """Keep that many other processes busy. Each ends by itself if this one dies."""
    code = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def crowded() -> str:
    """A median of single steps would leave out the time that the scheduler takes away."""
    calls = {name: lambda f=f: [f() for _ in range(20)] for name, f in steps(*LARGE).items()}
    with crowd(2):
        times = {name: time / 20 for name, time in race(calls, rounds=5).items()}
    workload = f"{label(*LARGE)}, beside two busy processes"
    return row(workload, times.pop("fastgrad"), times, 0.67)


def _product_then_softmax() -> str:
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((1024, 64), np.float32), rng.standard_normal((64, 1024), np.float32)
    left, right, scores = map(fg.tensor, (a, b, a @ b))
    calls = {
        "together": lambda: (left @ right).softmax(1),
        "product": lambda: left @ right,
        "softmax": lambda: scores.softmax(1),
    }
    check({"together": calls["together"]}, scipy.special.softmax(a @ b, 1))
    together, *apart = race(calls).values()
    workload = "a 1,024 x 64 x 1,024 product, and then its softmax"
    return row(workload, together, {"the two apart": sum(apart)}, None)


def rows() -> Iterator[str]:
    for size, target, turns in (SMALL, 1, (40, 0.005, 0.015)), (LARGE, 1.1, (15, 0.05, 0.06)):
        eager = {name: step for name, step in steps(*size).items() if "JAX" not in name}
        times = race(eager, *turns)
        yield row(label(*size), times.pop("fastgrad"), times, target)
    yield crowded()
    yield _product_then_softmax()
