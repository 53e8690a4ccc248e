"""Run the named benchmarks, or all of them, and print a Markdown table."""

import importlib
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import fastgrad as fg
from benchmarks.harness import HEADER
from fastgrad.backend.device.choice import _cuda_obstacle

CPU = (
    "reduce",
    "reduce_gradient",
    "shapes",
    "series",
    "groups",
    "small",
    "sparse",
    "picking",
    "chunked",
    "wngrad",
    "optimizers",
    "outer",
    "elementary",
    "special",
    "layers",
    "training",
    "noise",
    "private",
    "minilm",
    "queries",
    "engine",
    "value_and_grad",
    "linalg",
    "jacobian",
    "programs",
    "startup",
    "scaling",
)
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
    # A process has one backend, so the GPU's benchmarks get one of their own.
    os.environ["FASTGRAD_BACKEND"] = "cpu"

    print(f"{_processor()}, {fg.get_num_threads()} threads, Python {platform.python_version()}")
    print(", ".join(map(_version, PACKAGES.split())), end="\n\n")
    if names != ["gpu"]:
        print(HEADER)
    for name in (name for name in CPU if name in names):
        for row in importlib.import_module(f"benchmarks.{name}").rows():
            print(row, flush=True)
    if "gpu" in names and not _cuda_obstacle():
        sys.stdout.flush()
        on_device = {**os.environ, "FASTGRAD_BACKEND": "cuda"}
        subprocess.run([sys.executable, "-m", "benchmarks.gpu"], env=on_device, check=True)
    elif "gpu" in names:
        print("\nGPU: not run, as CuPy finds no device.")


main()
