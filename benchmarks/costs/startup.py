"""How long a new process takes to get going, beside importing PyTorch."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import peer, row

FIRST_SUM = "import fastgrad as fg, numpy as np; fg.masked.sum(np.ones((99, 99), 'f4'), 1)"


def _milliseconds(code: str, cache: str) -> float:
    timed = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
    variables = {**os.environ, "NUMBA_CACHE_DIR": cache}
    return 1e3 * float(subprocess.check_output([sys.executable, "-c", timed], env=variables))


def rows() -> Iterator[str]:
    # The first sum of a round finds the cache empty, and fills it for the second.
    workloads = [
        ("import", "import fastgrad", 4),
        ("import and a first masked sum, cold cache", FIRST_SUM, 0.5),
        ("import and a first masked sum, warm cache", FIRST_SUM, 1.67),
    ]
    codes = [code for _, code, _ in workloads] + ["import torch"] * bool(peer("torch"))
    rounds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([_milliseconds(code, cache) for code in codes])
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    peers = {"import torch": times[-1]} if len(times) > len(workloads) else {}
    for (workload, _, target), time in zip(workloads, times, strict=False):
        yield row(workload, time, peers, target)
