"""Whole programs under `fg.jit`: a warm call, the wait for the first replay, and peak memory."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import fastgrad as fg
from benchmarks.harness import check_replayed, peer, race, row
from benchmarks.jit.peers import PEERS, installed
from benchmarks.jit.workloads import WORKLOADS, Program
from benchmarks.nn.training import LARGE, SMALL, label

# A description, and the target against the fastest peer.
TARGETS = {
    "glm": ("Poisson regression, 100 by 5", 1.5),
    "table": ("robust likelihood, 2,000² float32, 30% NaN", 3),
    "kalman": ("Kalman filter, 3 states, 500 turns", 1.5),
    "rk4": ("Lotka-Volterra fit, 200 steps of RK4", 1),
    "stencil": ("256² stencil, updated in place 10 times", 1),
    "small_step": (label(*SMALL), 1),
    "large_step": (label(*LARGE), 1.1),
    "clipped_step": (f"clipped {label(*SMALL)}", 1),
    "adam": ("Adam as in-place NumPy, 2²⁴ elements", 0.85),
}
COMPILE_TARGET = 2  # torch.compile has a row of its own.
CHECKED_CALLS = 4  # Enough that replays are checked, and not only recordings.
FIRST_CALLS = 2  # The last of these is the first replay.
STATUS, RESET_PEAK = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def jitted(program: Program) -> Program:
    return program._replace(function=fg.jit(program.function))


def _precision(ours: Program) -> contextlib.AbstractContextManager:
    """JAX computes in float64 only when told to."""
    jax = peer("jax")
    return jax.enable_x64(ours.args[0].dtype == np.float64) if jax else contextlib.nullcontext()


def _outcome(program: Program) -> list[np.ndarray]:
    """Return what some calls give, and then how far they moved each parameter."""
    start, found = [np.asarray(param).copy() for param in program.params()], []
    for _ in range(CHECKED_CALLS):
        if (result := program()) is not None:
            found += map(np.array, result if isinstance(result, tuple) else [result])
    return found + [
        np.asarray(now) - then for now, then in zip(program.params(), start, strict=True)
    ]


def _check(name: str, program: Program, expected: list[np.ndarray]) -> None:
    for found, wanted in zip(_outcome(program), expected, strict=True):
        tolerance = 1e-9 if wanted.dtype == np.float64 else 1e-3
        if not np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted):
            raise AssertionError(f"{name} gives {found}, where eager fastgrad gives {wanted}.")


def _times(name: str) -> dict[str, float]:
    eager, ours = WORKLOADS[name](), jitted(WORKLOADS[name]())
    with _precision(ours), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook")  # Opacus sets these off.
        programs = {who: build(ours) for who, build in PEERS[name].items() if installed(who)}
        expected = _outcome(eager)
        if compiled := programs.get("torch.compile"):
            try:
                compiled()
            except peer("torch._dynamo.exc").BackendCompilerFailed:  # It needs a C++ compiler.
                del programs["torch.compile"]
        programs["fastgrad"] = ours
        for who, program in programs.items():
            _check(who, program, expected)
        check_replayed(ours.function, *ours.args)
        programs["eager"] = eager
        return race({who: partial(p.function, *p.args) for who, p in programs.items()})


def warm(name: str) -> Iterator[str]:
    (workload, target), times = TARGETS[name], _times(name)
    ours, eager = times.pop("fastgrad"), {"fastgrad without jit": times.pop("eager")}
    compiled = {who: times.pop(who) for who in ["torch.compile"] if who in times}
    yield row(f"jit, {workload}", ours, times, target, eager)
    if "torch.compile" in PEERS[name]:
        yield row(f"jit, {workload}, against torch.compile", ours, compiled, COMPILE_TARGET, eager)


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+) kB", STATUS.read_text())[1]) * 1024 / 1e6


def first_calls(name: str, who: str) -> None:
    """Print the milliseconds that the first calls take, and the most megabytes that they add."""
    ours = WORKLOADS[name]()
    with _precision(ours):
        program = jitted(ours) if who == "fastgrad" else PEERS[name][who](ours)
        RESET_PEAK.write_text("5")  # Forget the peak of making the data.
        before, start = _megabytes("VmRSS"), time.perf_counter()
        for _ in range(FIRST_CALLS):
            program()
        print(1e3 * (time.perf_counter() - start), _megabytes("VmHWM") - before)


def _cold_then_warm(name: str, who: str) -> list[float]:
    """Return the figures of two new processes, of which the first fills the second's cache."""
    code = f"from benchmarks.jit.programs import first_calls; first_calls({name!r}, {who!r})"
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {
            "NUMBA_CACHE_DIR": cache,
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        run = partial(subprocess.check_output, [sys.executable, "-c", code], env=variables)
        return [float(figure) for _ in range(2) for figure in run().split()]


def first_replay(name: str, rounds: int = 3) -> Iterator[str]:
    names = ["fastgrad", *["JAX"] * installed("JAX")]
    figures = np.median([[_cold_then_warm(name, who) for who in names] for _ in range(rounds)], 0)
    workloads = [
        f"jit, {TARGETS[name][0]}: to the first replay, cold cache",
        "the same, peak memory in MB",
        "the same, warm cache",
        "the same, warm cache, peak memory in MB",
    ]
    for workload, (ours, *theirs) in zip(workloads, figures.T, strict=True):
        yield row(workload, ours, dict(zip(names[1:], theirs, strict=True)), None)


ROWS: dict[str, Callable[[], Iterator[str]]] = {name: partial(warm, name) for name in WORKLOADS}
if RESET_PEAK.exists():  # Linux.
    for name in ("table", "kalman", "large_step"):
        ROWS[f"{name}_first_replay"] = partial(first_replay, name)


def rows() -> Iterator[str]:
    for some in ROWS.values():
        yield from some()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(*ROWS[name](), sep="\n", flush=True)
