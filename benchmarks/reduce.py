"""Masked reductions of float32, half of it valid. Each peer gets its own best form of input."""

from collections.abc import Iterator

import numpy as np

import fastgrad as fg
from benchmarks.harness import Contenders, check, peer, race, row

# The statistic, the shape, the axis, and the target.
WORKLOADS = [
    ("sum", (4096, 4096), 1, 5),
    ("mean", (4096, 4096), 1, 5),
    ("var", (4096, 4096), 1, 6),
    ("sum", (4000, 4100), 0, 5),
    ("mean", (4000, 4100), 0, 5),
    ("sum", (512, 512), 1, 1),
    ("sum", (10**6, 8), 1, 1),
    ("sum", (10**6, 8), 0, 1),
]


def _peers(name: str, holed: np.ndarray, mask: np.ndarray, axis: int) -> Contenders:
    data = np.nan_to_num(holed, nan=7)
    masked = np.ma.array(data, mask=~mask)
    empty = 0 if name == "sum" else np.nan
    peers = {"numpy.ma": lambda: getattr(masked, name)(axis).filled(empty)}
    options = {"ddof": 0} if name == "var" else {}
    for package in ("bottleneck", "numbagg"):
        if module := peer(package):
            function = getattr(module, f"nan{name}")
            peers[package] = lambda function=function: function(holed, axis=axis, **options)
    if jax := peer("jax"):
        arrays = jax.device_put((data, mask))
        jitted = jax.jit(lambda x, m: getattr(jax.numpy, name)(x, axis, where=m))
        peers["JAX"] = lambda: jitted(*arrays).block_until_ready()
    if torch := peer("torch"):
        x, m, nans = map(torch.from_numpy, (data, mask, holed))
        options_of_torch = {"unbiased": False} if name == "var" else {}
        function = getattr(torch.masked, name)
        peers["torch.masked"] = lambda: function(x, axis, mask=m, **options_of_torch)
        if name == "var":
            peers["PyTorch by hand"] = lambda: (
                (nans - nans.nanmean(axis, True)).square_().nanmean(axis)
            )
        else:
            peers[f"torch.nan{name}"] = lambda: getattr(torch, f"nan{name}")(nans, axis)
    return peers


def _rows(name: str, shape: tuple[int, int], axis: int, target: float) -> Iterator[str]:
    rng = np.random.default_rng(0)
    data, mask = rng.standard_normal(shape, np.float32), rng.random(shape) < 0.5
    holed, function = np.where(mask, data, np.nan), getattr(fg.masked, name)
    ours = {
        "byte mask": lambda: function(data, axis, where=mask),
        "NaN as missing": lambda: function(holed, axis),
    }
    peers = _peers(name, holed, mask, axis)
    expected = getattr(np, f"nan{name}")(holed.astype(np.float64), axis)
    check(ours, expected, 1e-6)
    check(peers, expected, 0.1)  # Some add a million float32 one by one.

    limit = {}
    if name == "sum" and shape == (4096, 4096) and (torch := peer("torch")):
        limit["torch.sum"] = torch.ones((data.nbytes + mask.nbytes) // 4).sum
    times = race({**ours, **peers, **limit})
    workload = f"masked {name}, {shape[0]:,} x {shape[1]:,}, axis {axis}"
    for form in ours:
        yield row(f"{workload}, {form}", times[form], {p: times[p] for p in peers}, target)
    if limit:
        workload = "the same with a byte mask, beside a streaming read of its bytes"
        yield row(workload, times["byte mask"], {p: times[p] for p in limit}, 0.75)


def rows() -> Iterator[str]:
    for workload in WORKLOADS:
        yield from _rows(*workload)
