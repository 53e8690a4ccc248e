"""Masked reductions and softmax, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, peer, race, row
from benchmarks.masked.reduce import TARGETS, Workload, in_jax, in_torch

WORKLOADS = [Workload(name) for name in TARGETS]


def _expected(name: str, x: np.ndarray, mask: np.ndarray, seed: np.ndarray) -> np.ndarray:
    x, count = np.where(mask, x.astype(np.float64), np.nan), mask.sum(1, keepdims=True)
    if name == "softmax":
        y = np.exp(x) / np.nansum(np.exp(x), 1, keepdims=True)
        return np.where(mask, y * (seed - np.nansum(seed * y, 1, keepdims=True)), 0)
    if name == "max":
        hits = x == np.nanmax(x, 1, keepdims=True)
        return seed[:, None] * hits / hits.sum(1, keepdims=True)
    slope = 2 * (x - np.nanmean(x, 1, keepdims=True)) if name == "var" else 1
    return np.where(mask, seed[:, None] * slope / (1 if name == "sum" else count), 0)


def rows_of(workload: Workload) -> Iterator[str]:
    name, axis, (data, mask) = workload.name, workload.axis, workload.inputs()
    shape = data.shape if name == "softmax" else data.shape[:1]
    seed = np.random.default_rng(1).standard_normal(shape, np.float32)
    leaf = fg.masked_tensor(data, mask, requires_grad=True)

    def ours() -> Any:
        leaf.grad = None
        getattr(leaf, name)(axis).backward(seed)
        return leaf.grad.get_data()

    peers = {}
    if jax := peer("jax"):

        @jax.jit
        def both(x: Any, valid: Any, seed: Any) -> Any:
            result, pull_back = jax.vjp(lambda x: in_jax(jax, name, axis)(x, valid), x)
            return result, *pull_back(seed)

        arrays = jax.device_put((data, mask, seed))
        peers["JAX"] = lambda: jax.block_until_ready(both(*arrays))[1]
    if torch := peer("torch"):
        x, holed = (
            torch.tensor(a, requires_grad=True) for a in (data, np.where(mask, data, np.nan))
        )

        def backward(forward: Callable[[], Any]) -> Any:
            x.grad = holed.grad = None
            forward().backward(torch.from_numpy(seed))
            return holed.grad if x.grad is None else x.grad

        for label, forward in in_torch(torch, name, x, holed, torch.from_numpy(mask), axis).items():
            peers[label] = partial(backward, forward)

    check({"fastgrad": ours, **peers}, _expected(name, data, mask, seed), 1e-5)
    times = race({"fastgrad": ours, **peers})
    yield row(f"{workload}, with backward", times.pop("fastgrad"), times, workload.target)


def rows() -> Iterator[str]:
    for workload in WORKLOADS:
        yield from rows_of(workload)
