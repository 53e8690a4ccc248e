"""Row sums that skip NaN, at the sizes where a call's own cost shows."""

import timeit
from collections.abc import Callable, Iterator

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, peer, race, row

TARGETS = {8: 0.15, 64: 1, 256: 0.9, 512: 0.9}
CALLS = 20  # In one timing, since reading the clock takes a tenth of the quickest.


def _contenders(x: np.ndarray) -> dict[str, Callable[[], object]]:
    calls = {"fastgrad": lambda: fg.masked.sum(x, 1), "np.nansum": lambda: np.nansum(x, 1)}
    if bottleneck := peer("bottleneck"):
        calls["bottleneck"] = lambda: bottleneck.nansum(x, 1)
    if torch := peer("torch"):
        tensor = torch.from_numpy(x)
        calls["torch.nansum"] = lambda: tensor.nansum(1)
    check(calls, np.nansum(x.astype(np.float64), 1))
    return calls


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    for n, target in TARGETS.items():
        x = np.where(rng.random((n, n)) < 0.5, rng.standard_normal((n, n), np.float32), np.nan)
        timers = {name: timeit.Timer(call) for name, call in _contenders(x).items()}
        turns = {name: lambda timer=timer: timer.timeit(CALLS) for name, timer in timers.items()}
        times = {name: time / CALLS for name, time in race(turns, 21, 0.02, 0.02).items()}
        ours = times.pop("fastgrad")
        yield row(f"NaN-skipping row sum, {n} x {n}", ours, times, target)
        if n == min(TARGETS):
            yield row("the same, beside NumPy", ours, {"np.nansum": times["np.nansum"]}, 3)
