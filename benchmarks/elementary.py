"""Elementary functions, powers and running sums of large arrays, against PyTorch."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.special

import fastgrad as fg
from benchmarks.harness import check, peer, race, row

SHAPE = 2000, 2000
_EXACT = SimpleNamespace(erf=scipy.special.erf, logaddexp=np.logaddexp)

# Each takes the library, normal entries `x` and `y`, and positive ones `p`.
WORKLOADS: dict[str, Callable[..., Any]] = {
    "erf": lambda lib, x, y, p: lib.erf(x),
    "logaddexp": lambda lib, x, y, p: lib.logaddexp(x, y),
    "x ** 3, either sign": lambda lib, x, y, p: x**3,
    "x ** 7, either sign": lambda lib, x, y, p: x**7,
    "x ** 1.7": lambda lib, x, y, p: p**1.7,
    "x ** y": lambda lib, x, y, p: p**y,
    "2.5 ** y": lambda lib, x, y, p: 2.5**y,
    "cumsum along rows": lambda lib, x, y, p: p.cumsum(1),
    "cumsum down columns": lambda lib, x, y, p: p.cumsum(0),
    "cumsum, flat": lambda lib, x, y, p: p.reshape(-1).cumsum(0),
}


def _race(name: str, dtype: str, arrays: list[np.ndarray]) -> str:
    workload, ours = WORKLOADS[name], [fg.tensor(array) for array in arrays]
    contenders = {"fastgrad": lambda: workload(fg, *ours)}
    if torch := peer("torch"):
        theirs = [torch.tensor(array) for array in arrays]
        contenders["PyTorch"] = lambda: workload(torch, *theirs)
    check(contenders, workload(_EXACT, *(array.astype(float) for array in arrays)), 1e-5)
    times = race(contenders)
    return row(f"{name}, {dtype}, 2,000 x 2,000", times.pop("fastgrad"), times, 1)


def rows() -> Iterator[str]:
    x, y = np.random.default_rng(0).normal(size=(2, *SHAPE))
    for dtype in ("float32", "float64"):
        arrays = [array.astype(dtype) for array in (x, y, abs(x) + 0.01)]
        for name in WORKLOADS:
            yield _race(name, dtype, arrays)
