"""Which array library holds the tensors, and which kernels run on an array."""

import functools
import os
import sys
from typing import Any

import numpy as np

from fastgrad.backend import Array, imported, lock
from fastgrad.backend.device.tracing import Tracer, recording
from fastgrad.kernels import interface
from fastgrad.kernels.expression import trace

_NAMES = {
    "cpu": "cpu",
    "numba": "cpu",
    "cuda": "cuda",
    "cupy": "cuda",
    "gpu": "cuda",
    "numpy": "numpy",
    "auto": "auto",
}


@functools.cache
def get_backend() -> str:
    """Return "cpu", "cuda" or "numpy", as chosen by `FASTGRAD_BACKEND` on first use."""
    text = os.environ.get("FASTGRAD_BACKEND", "")
    name = _NAMES.get(text.strip().lower() or "cpu")
    if name is None:
        raise ValueError(f"FASTGRAD_BACKEND is {text!r}; set it to one of {', '.join(_NAMES)}.")
    if name == "auto":
        name = "cpu" if _cuda_obstacle() else "cuda"
    elif name == "cuda" and (obstacle := _cuda_obstacle()):
        raise RuntimeError(
            f"FASTGRAD_BACKEND is {text!r}, but {obstacle}, or set FASTGRAD_BACKEND to cpu or auto."
        )
    return _on_host() if name == "cpu" else name


def _on_host() -> str:
    """Our CPU kernels exist only compiled, so the reference stands in when Numba's JIT is off."""
    return "cpu" if os.environ.get("NUMBA_DISABLE_JIT", "").strip() in ("", "0") else "numpy"


def _cuda_obstacle() -> str | None:
    try:
        import cupy
    except ImportError as error:
        return f"CuPy is missing ({error}). Install fastgrad with its cuda12 or cuda13 extra"
    try:
        reason = None if cupy.cuda.runtime.getDeviceCount() else "none is visible"
    except RuntimeError as error:  # CuPy imports with no driver, and fails only here.
        reason = str(error)
    if reason:
        return f"no CUDA device answers ({reason}). Check the driver and CUDA_VISIBLE_DEVICES"
    try:
        _try_device(cupy)
    except Exception as error:  # The compiler, the loader and the driver each have their own.
        return (
            f"no kernel can be compiled and run ({type(error).__name__}: {error}). Install the "
            "cuda12 or cuda13 extra that suits the driver, which brings the CUDA libraries"
        )
    return None


def _try_device(cupy: Any) -> None:
    """Run one of our kernels, one of CuPy's, and cuBLAS."""
    ones, out = cupy.ones((2, 2), np.float32), cupy.empty(4, np.float32)
    twos = (ones @ ones).reshape(-1)
    _kernels("cuda").elementwise(trace(lambda x: x - 1, out.dtype), [twos], out)
    if out.tolist() != [1] * 4:
        raise RuntimeError(f"a trial gave {out.tolist()} for four ones")


@functools.cache
def untraced_library() -> Any:
    """Return the module, NumPy or CuPy, whose arrays hold this process's tensors."""
    return imported("cupy") if get_backend() == "cuda" else np


def library() -> Any:
    """Return that module, or while `fg.jit` records, one like it that makes tracers."""
    return tape.library(untraced_library()) if (tape := recording()) else untraced_library()


def on_device(array: object) -> bool:
    """Return whether `array` is a CuPy array, without importing CuPy."""
    cupy = None if type(array) is np.ndarray else sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def library_of(array: Array) -> Any:
    """Return the module that `array` belongs to."""
    if type(array) is np.ndarray:
        return np
    module = sys.modules["cupy"] if on_device(array) else np
    return recording().library(module) if isinstance(array, Tracer) else module


def kernels_for(array: Array) -> interface.Kernels:
    """Return the kernels that run where `array` lives."""
    name = get_backend()
    kernels = _kernels("cuda" if on_device(array) else _on_host() if name == "cuda" else name)
    return tape.kernels(kernels) if (tape := recording()) else kernels


def host_kernels() -> interface.Kernels:
    """Return the kernels for NumPy's arrays, unseen by any recording."""
    return _kernels(_on_host() if get_backend() == "cuda" else get_backend())


def reference_kernels() -> interface.Kernels:
    """Return the kernels in plain NumPy, which need no compiling."""
    get_backend()  # A bad choice is refused, whatever the size of the first call.
    return tape.kernels(_kernels("numpy")) if (tape := recording()) else _kernels("numpy")


@functools.cache
def _kernels(name: str) -> interface.Kernels:
    # Imported late, because Numba and CuPy each take longer to load than all the rest.
    with lock:
        if name == "cuda":
            from fastgrad.kernels import cuda

            return cuda
        if name == "cpu":
            from fastgrad.kernels import cpu

            return cpu
        from fastgrad.kernels import reference

        return reference
