"""Per-sample gradients where they are hardest, against a loop of backward passes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, cost_row, peer, race, row
from benchmarks.per_sample.private import peak_megabytes, state_of, transformer

MAX_NORM = 1.0


def tower(library: Any, layers: int, width: int) -> Any:
    nn = library.nn
    parts = (part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(*parts)


def clipped(losses: Callable[[], fg.Tensor], model: Any) -> list[fg.Tensor]:
    return fg.per_sample_grads(losses(), model.parameters()).clipped_sum(MAX_NORM)


def clipped_in_a_loop(losses: Callable[[], Any], model: Any) -> list[Any]:
    """One forward pass, and a backward pass for each sample, in fastgrad or in PyTorch."""
    params = list(model.parameters())
    sums = [param.detach() * 0 for param in params]
    for loss in losses():
        for param in params:
            param.grad = None
        loss.backward(retain_graph=True)
        norm = sum(float(param.grad.norm()) ** 2 for param in params) ** 0.5
        for total, param in zip(sums, params, strict=True):
            total += min(1, MAX_NORM / norm) * param.grad
    return sums


def _flat(sums: Callable[[], list[Any]]) -> np.ndarray:
    return np.concatenate([np.asarray(total).ravel() for total in sums()])


def two_towers(workload: str, build: Callable[[Any], Any], own: Any, shared: Any) -> str:
    """Each sample is scored against rows that all share, which the same model encodes."""

    def losses(model: Any, tensor: Any) -> Callable[[], Any]:
        x, public = tensor(own), tensor(shared)
        return lambda: (model(x) @ model(public).T).logsumexp(1)

    fg.manual_seed(0)
    model = build(fg)
    calls = {
        "ours": partial(clipped, losses(model, fg.tensor), model),
        "our loop": partial(clipped_in_a_loop, losses(model, fg.tensor), model),
    }
    if torch := peer("torch"):
        twin = build(torch)
        twin.load_state_dict({name: torch.from_numpy(x) for name, x in state_of(model).items()})
        calls["PyTorch's loop"] = partial(clipped_in_a_loop, losses(twin, torch.tensor), twin)
    check({name: partial(_flat, call) for name, call in calls.items()}, _flat(calls["our loop"]))
    times = race(calls, rounds=5)
    return row(f"clipped sum, {workload}", times.pop("ours"), times, 1)


def uneven_users(rng: np.random.Generator) -> Iterator[str]:
    model, x = tower(fg, 3, 256), fg.tensor(rng.normal(size=(512, 256)), np.float32)

    def by_user(users: np.ndarray) -> Callable[[], fg.Tensor]:
        return lambda: fg.group_reduce((model(x) ** 2).sum(1), users, "sum")

    sizes = {"uneven": [449] + [1] * 63, "even": [8] * 64}
    losses = {name: by_user(rng.permutation(np.repeat(range(64), n))) for name, n in sizes.items()}
    calls = {name: partial(clipped, each, model) for name, each in losses.items()}
    for name, call in calls.items():
        check({name: partial(_flat, call)}, _flat(partial(clipped_in_a_loop, losses[name], model)))
    workload = "clipping 512 rows by 64 users, of whom one has 449"
    yield cost_row(workload, *race(calls).values(), "even users", 1.5)
    peaks = map(peak_megabytes, calls.values())
    yield cost_row("the same, peak memory in MB", *peaks, "even users", 1.5)


def products(rng: np.random.Generator) -> Iterator[str]:
    """The inner products of two batches' gradients, against forming those first."""
    model = tower(fg, 3, 256)
    params = list(model.parameters())
    first, second = (
        fg.per_sample_grads((model(x) ** 2).sum(1), params)
        for x in rng.normal(size=(2, 128, 256)).astype(np.float32)
    )

    def formed() -> fg.Tensor:
        return sum(first[p].reshape(128, -1) @ second[p].reshape(128, -1).T for p in params)

    calls = {"ours": partial(first.gram, second), "formed gradients": formed}
    check(calls, formed().numpy())
    times = race(calls | {"`project(1024)` of one batch": partial(first.project, 1024, 0)})
    ours, formed_time = times.pop("ours"), {"formed gradients": times.pop("formed gradients")}
    yield row("`gram(other)`, 128 x 128 samples, 200,000 weights", ours, formed_time, None, times)


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    for layers, own, shared in ((4, 32, 32), (8, 32, 32), (16, 32, 32), (8, 8, 512)):
        workload = f"{own} rows against a shared branch of {shared}, {layers} layers of 128"
        x, public = (rng.normal(size=(n, 128)).astype(np.float32) for n in (own, shared))
        yield two_towers(workload, partial(tower, layers=layers, width=128), x, public)
    x, public = (rng.integers(2000, size=(n, 32)) for n in (3, 16))
    yield two_towers("a tied transformer as two towers, 3 rows against 16", transformer, x, public)
    yield from uneven_users(rng)
    yield from products(rng)
