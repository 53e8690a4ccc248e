"""Scores: the Jacobian of a likelihood's many terms in its few parameters, in float64.

Eager calls race PyTorch's forward mode, and jitted ones JAX's, whose recursion is a `scan`.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, check_replayed, peer, race, row

jax, jnp, torch = map(peer, ("jax", "jax.numpy", "torch"))


def _turn(lib: Any, theta: Any) -> Callable:
    """Return a step of the Kalman filter for a fading level, seen through noise and gaps."""
    mean, memory, shock, noise = theta[0], lib.tanh(theta[1]), *lib.exp(theta[2:4])

    def turn(state: tuple, y: Any) -> tuple:
        level, variance = memory * state[0], memory * memory * state[1] + shock
        seen = y == y
        error, spread = lib.where(seen, y, 0) - mean - level, variance + noise
        gain = seen * variance / spread
        term = seen * (error * error / spread + lib.log(spread)) / 2
        return (level + gain * error, variance - gain * variance), term

    return turn


def _looped(theta: Any, series: Any, lib: Any = np) -> Any:
    turn, state, terms = _turn(lib, theta), (theta[4], 1.0), []
    for y in series:
        state, term = turn(state, y)
        terms.append(term)
    return lib.stack(terms)


def _scanned(theta: Any, series: Any, unroll: int) -> Any:
    return jax.lax.scan(_turn(jnp, theta), (theta[4], 1.0), series, unroll=unroll)[1]


def _regression(theta: Any, x: Any, y: Any, lib: Any = np) -> Any:
    z = (y - x @ theta[:-1]) * lib.exp(-theta[-1])
    return 2.5 * lib.log1p(z * z / 4) + theta[-1]


def _in_jax(terms: Callable, theta: np.ndarray, *data: np.ndarray) -> Callable:
    jitted, data = jax.jit(jax.jacfwd(terms)), jax.device_put(data)
    return lambda: np.asarray(jitted(theta, *data))


def _first_call(make: Callable[[], Callable]) -> float:
    times = []
    for call in [make() for _ in range(3)]:
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def _race(
    workload: str, terms: Callable, in_jax: dict[str, Callable], *args: np.ndarray
) -> Iterator[str]:
    theta, *data = args
    makers = {"jit": lambda: partial(fg.jit(fg.jacobian(terms)), *args)}
    makers |= {name: partial(_in_jax, f, *args) for name, f in in_jax.items() if jax}
    compiled = {name: make() for name, make in makers.items()}
    eager = {"eager": partial(fg.jacobian(terms), *args)}
    if torch:
        tensors = map(torch.from_numpy, args)
        eager["PyTorch"] = partial(torch.func.jacfwd(partial(terms, lib=torch)), *tensors)
    steps = 1e-30j * np.eye(len(theta))
    expected = np.stack([terms(theta + step, *data).imag * 1e30 for step in steps], -1)
    check(eager | compiled, expected, 1e-9)
    check_replayed(compiled["jit"].func, *args)
    times = race(eager, rounds=3)
    yield row(f"jacobian, {workload}", times.pop("eager"), times, None)
    times = race(compiled)
    yield row("the same under jit", times.pop("jit"), times, None)
    if len(data[0]) == 500:
        times = {name: _first_call(make) for name, make in makers.items()}
        yield row("the same, first call", times.pop("jit"), times, None)


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    theta = rng.normal(size=5) / 2
    scans = {"JAX": partial(_scanned, unroll=1), "JAX unrolled": partial(_scanned, unroll=4)}
    with jax.enable_x64() if jax else contextlib.nullcontext():
        for n in (50, 500):
            series = np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n))
            yield from _race(f"a filter of {n} steps, 5 parameters", _looped, scans, theta, series)
        x, y = rng.normal(size=(200_000, 4)), rng.normal(size=200_000)
        workload, in_jax = "robust regression, 200,000 terms", partial(_regression, lib=jnp)
        yield from _race(f"{workload}, 5 parameters", _regression, {"JAX": in_jax}, theta, x, y)
