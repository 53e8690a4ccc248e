"""The value and gradient of a loss through each factorisation, in float64, from NumPy and back.

Everyone calls LAPACK, so a small matrix measures overhead, and a large one the gradient's
arithmetic. JAX is jitted, and counts against `fg.jit`; PyTorch counts against both.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, check_replayed, peer, race, row


def _low_rank(lib: Any, a: Any) -> Any:
    u, s, vh = lib.linalg.svd(a, full_matrices=False)
    return u[:, :2] * s[:2] @ vh[:2]


def _expm(lib: Any, a: Any) -> Any:
    return fg.linalg.expm(a) if lib is np else lib.linalg.matrix_exp(a)


WORKLOADS = {  # The function, and the ratio of rows to columns.
    "svd, to rank 2": (_low_rank, 2),
    "nuclear norm": (lambda lib, a: lib.linalg.matrix_norm(a, ord="nuc"), 2),
    "qr": (lambda lib, a: lib.linalg.qr(a)[0], 2),
    "pinv": (lambda lib, a: lib.linalg.pinv(a), 2),
    "lstsq": (lambda lib, a: lib.linalg.lstsq(a[:, 1:], a[:, :1])[0], 2),
    "expm": (_expm, 1),
}


def _contenders(f: Callable, a: np.ndarray) -> dict[str, Callable]:
    def loss(lib: Any, x: Any, f: Callable = f) -> Any:
        return lib.sum(lib.cos(f(lib, x)))

    eager = fg.grad(lambda x: loss(np, x))
    check_replayed(jitted := fg.jit(eager), a)
    contenders = {"eager": lambda: eager(a), "jitted": lambda: jitted(a)}
    if torch := peer("torch"):

        def by_backward() -> np.ndarray:
            leaf = torch.tensor(a, requires_grad=True)
            return torch.autograd.grad(loss(torch, leaf), leaf)[0].numpy()

        contenders["PyTorch"] = by_backward
    if jax := peer("jax"):
        theirs = (lambda _, x: peer("jax.scipy.linalg").expm(x)) if f is _expm else f
        compiled = jax.jit(jax.grad(lambda x: loss(jax.numpy, x, theirs)))

        def in_float64() -> np.ndarray:
            with jax.enable_x64():
                return np.asarray(compiled(a))

        contenders["JAX"] = in_float64
    return contenders


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    for name, (f, ratio) in WORKLOADS.items():
        for n in (5, 300):
            a = rng.normal(size=(n * ratio, n)) / n**0.5
            contenders = _contenders(f, a)
            check(contenders, contenders["eager"](), 1e-6)
            times = race(contenders, rounds=20, pause=0, turn=0.01) if n < 50 else race(contenders)
            eager, jitted = times.pop("eager"), times.pop("jitted")
            uncompiled = {peer: time for peer, time in times.items() if peer != "JAX"}
            yield row(f"gradient through {name}, {n * ratio} by {n}", eager, uncompiled, None)
            yield row("the same under `fg.jit`", jitted, times, None)
