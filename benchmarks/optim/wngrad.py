"""Fused WNGrad updates of float32, beside the same arithmetic by hand."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

import fastgrad as fg
from benchmarks.allocation import allocated
from benchmarks.harness import Contenders, peer, race, row

LR, EPSILON = -0.01, 1e-5


def _check_first_step(contenders: Contenders, expected: np.ndarray, b: float) -> None:
    for name, step in contenders.items():
        param, new_b = step()
        np.testing.assert_allclose(param, expected, 1e-5, 1e-7, err_msg=name)
        np.testing.assert_allclose(np.asarray(new_b).item(), b, 1e-2, err_msg=name)


def _by_hand(param: object, add: Callable, squares: Callable, epsilon: float) -> Callable:
    state = [1.0]

    def step() -> tuple:
        add(param, LR / (state[0] + EPSILON))
        state[0] += float(squares()) / (state[0] + epsilon)
        return param, state[0]

    return step


def _dense() -> Iterator[str]:
    grad = np.random.default_rng(0).standard_normal(2**25, np.float32)
    param, b = np.zeros_like(grad), np.ones(1)
    ours = {"fastgrad": lambda: fg.optim.wngrad(param, b, grad, LR)}
    peers = {
        "NumPy": _by_hand(
            np.zeros_like(grad),
            lambda p, rate: p.__iadd__(rate * grad),
            lambda: grad @ grad,
            EPSILON,
        )
    }
    limit = {}
    if torch := peer("torch"):
        g, other = torch.from_numpy(grad), torch.from_numpy(np.zeros_like(grad))
        peers["PyTorch add_ and dot"] = _by_hand(
            torch.from_numpy(np.zeros_like(grad)),
            lambda p, rate: p.add_(g, alpha=rate),
            lambda: g.dot(g),
            EPSILON,
        )
        limit["PyTorch p += g"] = lambda: other.add_(g)
    if jax := peer("jax"):

        def update(p: object, b: object, g: object) -> tuple:
            return p + LR / (b + EPSILON) * g, b + g @ g / (b + EPSILON)

        jitted = jax.jit(update, donate_argnums=(0, 1))
        state, on_jax = [jax.numpy.zeros(len(grad)), jax.numpy.ones(())], jax.device_put(grad)

        def jax_step() -> list:
            state[:] = jax.block_until_ready(jitted(*state, on_jax))
            return state

        peers["JAX"] = jax_step
    squares = np.square(grad, dtype=np.float64).sum()
    _check_first_step({**ours, **peers}, LR / (1 + EPSILON) * grad, 1 + squares / (1 + EPSILON))
    times = race({**ours, **peers, **limit})
    workload = allocated("wngrad, 2²⁵ elements", ours["fastgrad"], param.nbytes)
    yield row(workload, times["fastgrad"], {p: times[p] for p in peers}, None)
    workload = "the same, beside a streaming update"
    yield row(workload, times["fastgrad"], {p: times[p] for p in limit}, 0.9)


def _sparse() -> Iterator[str]:
    rng = np.random.default_rng(0)
    batches = rng.permutation(2**20).reshape(64, 16_384)  # No row is still in the cache.
    grad = rng.standard_normal((16_384, 64), np.float32)
    table, b, ours_next = np.ones((2**20, 64), np.float32), np.ones(1), itertools.cycle(batches)
    ours = {"fastgrad": lambda: fg.optim.sparse_wngrad(table, b, next(ours_next), grad, LR)}
    peers = {}
    if torch := peer("torch"):
        g, theirs_next = torch.from_numpy(grad), itertools.cycle(torch.from_numpy(batches))
        peers["PyTorch index_add_ and dot"] = _by_hand(
            torch.from_numpy(table.copy()),
            lambda p, rate: p.index_add_(0, next(theirs_next), g, alpha=rate),
            lambda: g.ravel().dot(g.ravel()),
            0,
        )
    expected = table.copy()
    expected[batches[0]] += LR / (1 + EPSILON) * grad
    _check_first_step({**ours, **peers}, expected, 1 + np.square(grad, dtype=np.float64).sum())
    times = race({**ours, **peers})
    workload = allocated("sparse_wngrad, 16,384 rows of 2²⁰ x 64", ours["fastgrad"], grad.nbytes)
    yield row(workload, times.pop("fastgrad"), times, 2)


def rows() -> Iterator[str]:
    yield from _dense()
    yield from _sparse()
