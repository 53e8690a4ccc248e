"""Masked reductions and softmax. Each peer gets its own best form of input."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.special

import fastgrad as fg
from benchmarks.harness import Contenders, check, peer, race, row

TARGETS = {"sum": None, "mean": 5, "var": 6, "max": 2, "softmax": 4}
OF_A_STREAM = 0.9  # The target of a large sum, which memory limits.
SQUARE = (4096, 4096)


class Workload(NamedTuple):
    name: str
    shape: tuple[int, ...] = SQUARE
    axis: int = 1
    target: float | None = 1
    valid: float = 0.5
    dtype: str = "float32"
    order: str = "C"

    def __str__(self) -> str:
        notes = [f"{self.valid:.0%} valid"] * (self.valid != 0.5)
        notes += [self.dtype] * (self.dtype != "float32")
        notes += ["Fortran order"] * (self.order == "F")
        size = " x ".join(f"{n:,}" for n in self.shape)
        return ", ".join([f"masked {self.name}", size, f"axis {self.axis}", *notes])

    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return data and a mask. No slice is empty, as peers disagree about those."""
        rng = np.random.default_rng(0)
        mask = rng.random(self.shape, np.float32) < self.valid
        np.moveaxis(mask, self.axis, 0)[0] |= ~mask.any(self.axis)
        data = rng.standard_normal(self.shape).astype(self.dtype, self.order)
        return data, mask.copy(self.order)


WORKLOADS = [
    *[Workload(name, target=target) for name, target in TARGETS.items()],
    *[Workload(name, (4000, 4100), 0, 5 if name == "mean" else 1) for name in TARGETS],
    *[Workload(name, (512, 512)) for name in ("sum", "var", "softmax")],
    *[Workload(name, (10**6, 8)) for name in ("sum", "max", "softmax")],
    Workload("sum", (10**6, 8), 0),
    *[Workload(name, valid=0.99) for name in ("sum", "mean")],
    *[Workload(name, dtype="float64") for name in ("sum", "var", "softmax")],
]


def in_jax(jax: Any, name: str, axis: int) -> Callable[[Any, Any], Any]:
    """Return the workload as a function of data and mask."""
    function = jax.nn.softmax if name == "softmax" else getattr(jax.numpy, name)
    options = {"initial": -np.inf} if name == "max" else {}
    return lambda x, mask: function(x, axis, where=mask, **options)


def in_torch(torch: Any, name: str, x: Any, holed: Any, mask: Any, axis: int) -> Contenders:
    """Return the workload in `torch.masked` and by hand. `holed` has NaN where it is hidden."""
    masked = getattr(torch.masked, "amax" if name == "max" else name)
    options = {"unbiased": False} if name == "var" else {}
    count = mask.sum(axis, keepdim=True)

    def variance() -> Any:
        deviations = (x - holed.nansum(axis, keepdim=True) / count).where(mask, 0)
        return deviations.square().sum(axis) / count.squeeze(axis)

    label, by_hand = {
        "sum": ("torch.nansum", lambda: holed.nansum(axis)),
        "mean": ("torch.nanmean", lambda: holed.nanmean(axis)),
        "var": ("PyTorch by hand", variance),
        "max": ("PyTorch by hand", lambda: x.where(mask, -np.inf).amax(axis)),
        "softmax": ("PyTorch by hand", lambda: x.where(mask, -np.inf).softmax(axis)),
    }[name]
    return {"torch.masked": lambda: masked(x, axis, mask=mask, **options), label: by_hand}


def _peers(name: str, data: np.ndarray, mask: np.ndarray, axis: int) -> Contenders:
    holed = np.where(mask, data, np.nan)
    if name == "softmax":
        peers = {"SciPy": lambda: scipy.special.softmax(np.where(mask, data, -np.inf), axis)}
    else:
        peers = {"numpy.ma": partial(getattr(np.ma.array(data, mask=~mask), name), axis)}
        options = {"ddof": 0} if name == "var" else {}
        for package in ("bottleneck", "numbagg"):
            if module := peer(package):
                peers[package] = partial(getattr(module, f"nan{name}"), holed, axis=axis, **options)
    if jax := peer("jax"):
        jax.config.update("jax_enable_x64", data.dtype == np.float64)
        arrays, jitted = jax.device_put((data, mask)), jax.jit(in_jax(jax, name, axis))
        peers["JAX"] = lambda: jitted(*arrays).block_until_ready()
    if torch := peer("torch"):
        peers |= in_torch(torch, name, *map(torch.from_numpy, (data, holed, mask)), axis)
    return peers


def rows_of(workload: Workload) -> Iterator[str]:
    name, axis, (data, mask) = workload.name, workload.axis, workload.inputs()
    holed, function = np.where(mask, data, np.nan), getattr(fg.masked, name)
    ours = {
        "byte mask": lambda: function(data, axis, where=mask),
        "NaN as missing": lambda: function(holed, axis),
    }
    peers = _peers(name, data, mask, axis)
    if name == "softmax":
        expected = scipy.special.softmax(np.where(mask, data.astype(np.float64), -np.inf), axis)
    else:
        expected = getattr(np, f"nan{name}")(holed.astype(np.float64), axis)
    check(ours, expected, max(1e-6, np.finfo(data.dtype).eps))
    check(peers, expected, 1e-6 if name == "softmax" else 0.1)  # Some add float32 one by one.

    limit = {}
    if workload == WORKLOADS[0] and (torch := peer("torch")):
        limit["torch.sum"] = torch.ones((data.nbytes + mask.nbytes) // 4).sum
    times = race({**ours, **peers, **limit})
    time, beside = times["byte mask"], {"ours on NaN": times["NaN as missing"]}
    yield row(str(workload), time, {p: times[p] for p in peers}, workload.target, beside)
    if limit:
        label = "the same, beside a streaming read of its bytes"
        yield row(label, time, {p: times[p] for p in limit}, OF_A_STREAM)


def rows() -> Iterator[str]:
    for workload in WORKLOADS:
        yield from rows_of(workload)
    if jax := peer("jax"):
        jax.config.update("jax_enable_x64", False)
