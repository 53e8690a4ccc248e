"""Assembles the parts into modules under CuPy's names."""

from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np

from .. import real
from . import allowed, departures, dispatch, kernels, methods, stream, transfers, ufuncs
from .allowed import Rule
from .array import MemoryPointer, ndarray
from .calls import offer

_CONTENTS = {
    "cupy": {
        **{name: getattr(np, name) for name in allowed.SHARED_WITH_NUMPY},
        **dispatch.FUNCTIONS,
        **ufuncs.UFUNCS,
        "__version__": real.find("cupy.__version__"),
        "ndarray": ndarray,
        "RawKernel": kernels.RawKernel,
        "RawModule": kernels.RawModule,
    },
    "cupy.cuda": {
        "Device": stream.Device,
        "Event": stream.Event,
        "MemoryPointer": MemoryPointer,
        "get_current_stream": stream.get_current_stream,
        "get_elapsed_time": stream.get_elapsed_time,
    },
    "cupy.cuda.runtime": {
        "CUDARuntimeError": stream.CUDARuntimeError,
        "getDeviceCount": stream.getDeviceCount,
        "getDeviceProperties": stream.getDeviceProperties,
    },
    "cupy.cuda.pinned_memory": {"is_memory_pinned": transfers.is_memory_pinned},
    "cupy.fft": dispatch.FFT,
    "cupy.lib": {},
    "cupy.lib.stride_tricks": {
        "as_strided": offer("cupy.lib.stride_tricks.as_strided", departures.as_strided, Rule()),
    },
    "cupy.linalg": dispatch.LINALG,
    "cupyx": {"empty_pinned": transfers.empty_pinned, "errstate": real.find("cupyx.errstate")},
    "cupyx.scipy": {},
    "cupyx.scipy.special": {
        **ufuncs.SPECIAL_UFUNCS,
        "polygamma": offer("cupyx.scipy.special.polygamma", departures.polygamma, Rule(arrays=2)),
    },
}


class _Module(ModuleType):
    def __getattr__(self, name: str):
        path = f"{self.__name__}.{name}"
        if name.startswith("_") or real.find(path) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        raise AttributeError(dispatch.not_offered(path))


def _assemble() -> dict[str, ModuleType]:
    protocols = {
        "__array_function__": dispatch.array_function,
        "__array_ufunc__": dispatch.array_ufunc,
    }
    for name, member in (methods.MEMBERS | protocols).items():
        setattr(ndarray, name, member)
    modules: dict[str, ModuleType] = {}
    for path, contents in _CONTENTS.items():
        module = modules[path] = _Module(path)
        # An empty path keeps imports from finding the real package's submodules.
        vars(module).update(contents, __path__=[], __spec__=ModuleSpec(path, None))
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(modules[parent], name, module)
    return modules


MODULES = _assemble()
cupy = MODULES["cupy"]
cupyx = MODULES["cupyx"]
