"""`python -m fastgrad`: what is installed, where it runs, and whether it gives right answers."""

import platform
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

import fastgrad as fg
from fastgrad.backend.device.choice import library

SHAPE = (64, 80)  # Large enough to reach the compiled kernels.


def _device() -> str:
    if fg.get_backend() != "cuda":
        return f"CPU ({platform.machine()})"
    cupy = library()
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    return f"{name}, through CuPy {cupy.__version__}"


def _masked_mean(x: Any) -> tuple[Any, Any]:
    return fg.as_masked_tensor(x, x > 0).mean(1).filled(0), x.mean(1, where=x > 0)


def _sparse_product(x: Any) -> tuple[Any, Any]:
    return fg.tensor(x.clip(0)).to_sparse_csr() @ x.T, x.clip(0) @ x.T


def _per_sample_norms(x: Any) -> tuple[Any, Any]:
    w = fg.ones(SHAPE[1], x.dtype, requires_grad=True)
    return fg.per_sample_grads(x @ w, [w]).norms(), np.linalg.norm(x, axis=1)


def _optimizer_step(x: Any) -> tuple[Any, Any]:
    w = fg.tensor(x, requires_grad=True)
    (w**2).sum().backward()
    fg.optim.SGD([w], lr=0.25).step()
    return w, x / 2


CHECKS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "masked mean": _masked_mean,
    "sparse product": _sparse_product,
    "per-sample norms": _per_sample_norms,
    "optimizer step": _optimizer_step,
}


def main() -> int:
    """Print the report, and return 0 if every check agrees with NumPy."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("NumPy", "Numba", "SciPy"))
    print(f"fastgrad {fg.__version__} on Python {platform.python_version()}, {versions}")
    try:
        print(f"backend: {fg.get_backend()}\nthreads: {fg.get_num_threads()}\ndevice: {_device()}")
    except (ValueError, RuntimeError) as error:
        print(error, file=sys.stderr)
        return 1
    x, failures = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32), 0
    for name, check in CHECKS.items():
        print(f"{name}: ", end="", flush=True)  # A first run compiles.
        ours, expected = check(x)
        agrees = np.allclose(ours.numpy(), expected, rtol=1e-4, atol=1e-4)
        print("ok" if agrees else "DIFFERS from NumPy")
        failures += not agrees
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
