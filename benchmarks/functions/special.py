"""The special functions that have kernels, with their gradients, against PyTorch and jitted JAX."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special
import scipy.stats

import fastgrad as fg
from benchmarks.harness import check, peer, race, row

jax = peer("jax")

SIZE = 1_000_000

SLOPES = {
    "ndtr": scipy.stats.norm.pdf,
    "log_ndtr": lambda x: np.exp(scipy.stats.norm.logpdf(x) - scipy.special.log_ndtr(x)),
    "log_expit": lambda x: scipy.special.expit(-x),
}


def _backward(function: Any, x: Any, seed: Any) -> Any:
    x = x.detach().requires_grad_()
    function(x).backward(seed)
    return x.grad


def _race(name: str, x: np.ndarray, seed: np.ndarray) -> str:
    ours = getattr(fg, name), fg.tensor(x), fg.tensor(seed)
    contenders = {"fastgrad": lambda: _backward(*ours)}
    if torch := peer("torch"):
        function = getattr(torch.special, name, torch.nn.functional.logsigmoid)
        theirs = function, torch.tensor(x), torch.tensor(seed)
        contenders["PyTorch"] = lambda: _backward(*theirs)
    if jax:

        @jax.jit
        def both(x: Any, seed: Any) -> Any:
            value, pull = jax.vjp(getattr(peer("jax.scipy.special"), name, jax.nn.log_sigmoid), x)
            return value, *pull(seed)

        on_jax = jax.device_put((x, seed))
        contenders["JAX"] = lambda: jax.block_until_ready(both(*on_jax))[1]
    check(contenders, seed * SLOPES[name](x.astype(float)))
    times = race(contenders)
    return row(f"{name} and its gradient, {x.dtype}, 10⁶", times.pop("fastgrad"), times, None)


def rows() -> Iterator[str]:
    arrays = 2 * np.random.default_rng(0).normal(size=(2, SIZE))
    for dtype in (np.float32, np.float64):
        for name in SLOPES:
            with jax.enable_x64() if jax else contextlib.nullcontext():
                line = _race(name, *arrays.astype(dtype))
            yield line
