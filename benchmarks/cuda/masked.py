"""The GPU benchmark's workloads on dense masks."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.cuda.workload import Workload


def plain(statistic: str, axis: int, xp: Any, data: Any, mask: Any) -> tuple[Any]:
    if statistic == "max":
        return (xp.amax(xp.where(mask, data, -math.inf), axis),)
    if statistic == "softmax":
        return (xp.where(mask, _softmax(xp, xp.where(mask, data, -math.inf), axis), 0),)
    total = xp.where(mask, data, 0).sum(axis, keepdims=True)
    if statistic == "sum":
        return (total.squeeze(axis),)
    count = mask.sum(axis, dtype=data.dtype, keepdims=True)
    if statistic == "var":
        deviations = xp.where(mask, data - total / count, 0)
        total = (deviations * deviations).sum(axis, keepdims=True)
    return ((total / count).squeeze(axis),)


def _softmax(xp: Any, data: Any, axis: int) -> Any:
    if xp.__name__ == "torch":
        return data.softmax(axis)
    terms = xp.exp(data - data.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def ours(statistic: str, axis: int, data: Any, mask: Any) -> tuple[Any]:
    fill = {"fill": -math.inf} if statistic == "max" else {}
    return (getattr(fg.masked, statistic)(data, axis, where=mask, **fill),)


def plain_backward(statistic: str, xp: Any, data: Any, mask: Any, seed: Any) -> tuple[Any, Any]:
    (result,) = plain(statistic, 1, xp, data, mask)
    if statistic == "softmax":
        return result, result * (seed - (seed * result).sum(1, keepdims=True))
    grad = seed[:, None]
    if statistic == "var":
        count = mask.sum(1, dtype=data.dtype, keepdims=True)
        mean = xp.where(mask, data, 0).sum(1, keepdims=True) / count
        grad = (data - mean) * (2 * grad / count)
    return result, xp.where(mask, grad, 0)


def our_backward(statistic: str, leaf: Any, seed: Any) -> tuple[Any, Any]:
    leaf.grad = None
    result = getattr(fg, statistic)(leaf, axis=1)
    result.backward(seed)
    return result.data, leaf.grad.data


def as_leaf(library: Any, data: Any, mask: Any, seed: Any) -> tuple[Any, ...]:
    if library is fg:
        return fg.masked_tensor(data, mask, requires_grad=True), seed
    return data, mask, seed


def workloads(rng: np.random.Generator, cut: Callable[..., int]) -> Iterator[Workload]:
    def masked(*shape: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.random(shape, np.float32), rng.random(shape, np.float32) < 0.5

    every = ("sum", "mean", "var", "max", "softmax")
    for shape, axis, names in [
        ((cut(4096), cut(4096)), 1, every),
        ((cut(4000), cut(4100)), 0, every),
        ((cut(10**6, 2), 8), 1, every),
        ((cut(10**6, 2), 8), 0, every),
        ((cut(10**8, 2),), 0, ("sum",)),
    ]:
        data, mask = masked(*shape)
        for name in names:
            written = data.nbytes if name == "softmax" else data.nbytes // shape[axis]
            yield Workload(
                f"masked {name}, {' x '.join(map(str, shape))}, axis {axis}",
                (data, mask),
                data.nbytes + mask.nbytes + written,
                functools.partial(ours, name, axis),
                functools.partial(plain, name, axis),
            )

    data, mask = masked(cut(4096), cut(4096))
    for name, sweeps in [("sum", 2), ("var", 3), ("softmax", 5)]:
        seed = rng.random(data.shape if name == "softmax" else len(data), np.float32)
        yield Workload(
            f"masked {name} and its gradient, {len(data)} x {len(data)}, axis 1",
            (data, mask, seed),
            sweeps * data.nbytes + 2 * mask.nbytes,
            functools.partial(our_backward, name),
            functools.partial(plain_backward, name),
            as_leaf,
        )
