"""Run the named benchmarks, or all of them, and print a Markdown table."""

import importlib
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import fastgrad as fg
from benchmarks.harness import HEADER
from fastgrad.backend.choice import _cuda_obstacle

CPU = ("reduce", "wngrad", "outer", "engine", "startup")
PACKAGES = "fastgrad numpy numba torch jax numbagg bottleneck opacus mygrad autograd"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} not run"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def main() -> None:
    names = sys.argv[1:] or [*CPU, "gpu"]
    if unknown := set(names) - {*CPU, "gpu"}:
        sys.exit(f"No benchmark is named {', '.join(unknown)}; choose from {', '.join(CPU)}, gpu.")
    # Tensors stay on the CPU. The GPU's benchmarks use plain arrays, which run where they live.
    os.environ["FASTGRAD_BACKEND"] = "cpu"

    print(f"{_processor()}, {fg.get_num_threads()} threads, Python {platform.python_version()}")
    print(", ".join(map(_version, PACKAGES.split())), end="\n\n")
    if names != ["gpu"]:
        print(HEADER)
    for name in (name for name in CPU if name in names):
        for row in importlib.import_module(f"benchmarks.{name}").rows():
            print(row, flush=True)
    if "gpu" in names and not _cuda_obstacle():
        importlib.import_module("benchmarks.gpu").main()
    elif "gpu" in names:
        print("\nGPU: not run, as CuPy finds no device.")


main()
