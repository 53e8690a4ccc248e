"""Three models as their users write them, in plain NumPy: value and gradient, with and without jit.

Each peer gets the model in its own best form.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import check_replayed, peer, race, row

jax, jnp, torch = peer("jax"), peer("jax.numpy"), peer("torch")

STATES = 8


def _emissions(theta: Any, series: Any, lib: Any) -> Any:
    means, log_scales = theta[-2], theta[-1]
    seen = ~lib.isnan(series)[:, :, None]
    z = (lib.where(seen, series[:, :, None], 0) - means) / lib.exp(log_scales)
    return lib.where(seen, -(z**2) / 2 - log_scales, 0)


def hidden_markov(theta: Any, series: Any, lib: Any = np, logsumexp: Any = None) -> Any:
    """The forward algorithm, for Gaussian emissions. Each column is a sequence with gaps."""
    logsumexp = logsumexp or np.logaddexp.reduce
    transition = theta[:STATES] - logsumexp(theta[:STATES], 1)[:, None]
    alpha, *emissions = _emissions(theta, series, lib)
    for emission in emissions:
        alpha = logsumexp(alpha[:, :, None] + transition, 1) + emission
    return -logsumexp(alpha, 1).sum()


def _hidden_markov_in_jax(theta: Any, series: Any) -> Any:
    transition, emissions = jax.nn.log_softmax(theta[:STATES]), _emissions(theta, series, jnp)

    def turn(alpha: Any, emission: Any) -> tuple:
        return jax.nn.logsumexp(alpha[:, :, None] + transition, 1) + emission, None

    return -jax.nn.logsumexp(jax.lax.scan(turn, emissions[0], emissions[1:])[0], 1).sum()


def cox(theta: Any, x: Any, clinic: Any, time: Any, event: Any, lib: Any = np) -> Any:
    """The partial likelihood of proportional hazards, with a random effect for each clinic."""
    slopes, effects = theta[: x.shape[1]], theta[x.shape[1] :]
    order = lib.argsort(-time)
    risk = (x @ slopes + effects[clinic])[order]
    at_risk = lib.cumsum(lib.exp(risk), 0)
    return (effects**2).sum() / 2 - (event[order] * (risk - lib.log(at_risk))).sum()


def _add_at(total: Any, places: Any, values: Any) -> Any:
    np.add.at(total, places, values)
    return total


def graph_network(
    weights: Any,
    h: Any,
    points: Any,
    senders: Any,
    receivers: Any,
    lib: Any = np,
    add: Any = _add_at,
) -> Any:
    """Nodes pass messages along edges, which fade with their length."""
    lengths = lib.linalg.norm(points[senders] - points[receivers], axis=1)
    for weight in weights:
        sent = h @ weight
        messages = sent[senders] * lib.exp(-lengths)[:, None]
        h = h + lib.tanh(add(lib.zeros_like(sent), receivers, messages))
    return (h**2).mean()


def _sequences(rng: np.random.Generator) -> tuple:
    series = np.where(rng.random((100, 64)) < 0.1, np.nan, rng.normal(size=(100, 64)))
    return rng.normal(size=(STATES + 2, STATES)) / 2, series


def _patients(rng: np.random.Generator, n: int = 50_000) -> tuple:
    data = rng.normal(size=(n, 20)), rng.integers(500, size=n), rng.exponential(size=n)
    return rng.normal(size=520) / 10, *data, rng.random(n) < 0.7


def _graph(rng: np.random.Generator, nodes: int = 5000) -> tuple:
    normal = partial(rng.standard_normal, dtype=np.float32)
    edges = rng.integers(nodes, size=(2, 10 * nodes))
    return normal((3, 32, 32)) / 8, normal((nodes, 32)), normal((nodes, 3)), *edges


# What makes the arguments, and the model for fastgrad, for JAX and for PyTorch.
MODELS: dict[str, tuple[Callable[..., Any], ...]] = {
    "hidden Markov model, 8 states, 64 sequences of 100": (
        _sequences,
        hidden_markov,
        _hidden_markov_in_jax,
        partial(hidden_markov, lib=torch, logsumexp=torch and torch.logsumexp),
    ),
    "Cox model, 50,000 patients in 500 clinics": (
        _patients,
        cox,
        partial(cox, lib=jnp),
        partial(cox, lib=torch),
    ),
    "graph network, 3 layers of 32, 50,000 edges, float32": (
        _graph,
        graph_network,
        partial(graph_network, lib=jnp, add=lambda total, at, x: total.at[at].add(x)),
        partial(graph_network, lib=torch, add=lambda total, at, x: total.index_add_(0, at, x)),
    ),
}


def _in_jax(model: Callable, theta: np.ndarray, *data: np.ndarray) -> Callable[[], tuple]:
    jitted, data = jax.jit(jax.value_and_grad(model)), jax.device_put(data)
    return lambda: tuple(map(np.asarray, jitted(theta, *data)))


def _in_pytorch(model: Callable, *args: np.ndarray) -> Callable[[], tuple]:
    theta, *data = map(torch.tensor, args)
    theta.requires_grad_()

    def value_and_grad() -> tuple:
        value = model(theta, *data)
        return value.item(), torch.autograd.grad(value, theta)[0].numpy()

    return value_and_grad


def _times(make: Callable, ours: Callable, in_jax: Callable, in_pytorch: Callable) -> dict:
    args = make(np.random.default_rng(0))
    eager, is_wide = fg.value_and_grad(ours), args[0].dtype == np.float64
    with jax.enable_x64(is_wide) if jax else contextlib.nullcontext():
        check_replayed(jitted := fg.jit(eager), *args)
        contenders = {"eager": partial(eager, *args), "jit": partial(jitted, *args)}
        contenders |= {"JAX": _in_jax(in_jax, *args)} if jax else {}
        contenders |= {"PyTorch": _in_pytorch(in_pytorch, *args)} if torch else {}
        expected = eager(*args)
        for name, call in contenders.items():
            for found, wanted in zip(call(), expected, strict=True):
                error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
                if not error <= (1e-9 if is_wide else 1e-4):
                    raise AssertionError(f"{name} differs from eager fastgrad by {error:.1e}.")
        return race(contenders)


def rows() -> Iterator[str]:
    for workload, model in MODELS.items():
        times = _times(*model)
        eager, jitted = times.pop("eager"), times.pop("jit")
        yield row(f"jit, {workload}", jitted, times, 1)
        times.pop("JAX", None)
        yield row("the same without jit, against eager PyTorch", eager, times, 1)
