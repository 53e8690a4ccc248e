"""How NumPy's and SciPy's functions reach the stand-in when they are given a device array."""

import numpy as np

from .. import real
from . import allowed, departures, numerics
from .array import ndarray
from .calls import offer, offers_array
from .ufuncs import SPECIAL_UFUNCS, UFUNCS

FUNCTIONS = {
    name: offer(f"cupy.{name}", departures.FUNCTIONS.get(name) or getattr(np, name), rule)
    for name, rule in allowed.FUNCTIONS.items()
}
LINALG = {
    name: offer(f"cupy.linalg.{name}", numerics.in_float64(getattr(np.linalg, name)), rule)
    for name, rule in allowed.LINALG.items()
}
FFT = {
    name: offer(f"cupy.fft.{name}", getattr(np.fft, name), rule)
    for name, rule in allowed.FFT.items()
}

_BY_MODULE = {"numpy": FUNCTIONS | UFUNCS, "numpy.fft": FFT, "numpy.linalg": LINALG}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def not_offered(path: str) -> str:
    return f"CuPy has {path}, but the stand-in does not offer it: see its allowed.py"


def _decline(*paths: str):
    """Let NumPy raise as it does for real CuPy, unless the gap is only the stand-in's."""
    for path in paths:
        if real.find(path) is not None:
            raise AssertionError(not_offered(path))
    return NotImplemented


def array_function(self, function, types, args, kwargs):
    if not all(issubclass(kind, ndarray | np.ndarray) for kind in types):
        return NotImplemented
    module, name = function.__module__, function.__name__
    ours = _BY_MODULE.get(module, {}).get(name)
    if ours is None:
        return _decline(f"{module.replace('numpy', 'cupy', 1)}.{name}")
    return ours(*args, **kwargs)


def array_ufunc(self, ufunc, method, *inputs, **kwargs):
    outputs = kwargs.get("out", ())
    for operand in inputs + outputs:
        # An operand that offers an array gets no turn, even in matmul, which then refuses it.
        accepted = isinstance(operand, ndarray | np.ndarray) or offers_array(operand)
        if hasattr(operand, "__array_ufunc__") and not accepted:
            return NotImplemented
    if len(outputs) > 1:
        raise ValueError("The 'out' parameter must have exactly one array value")
    if outputs:
        kwargs["out"] = outputs[0]
    name = ufunc.__name__
    # By name alone, so SciPy's i0 reaches cupy.i0.
    ours = UFUNCS.get(name) or SPECIAL_UFUNCS.get(name)
    if ours is None:
        return _decline(f"cupy.{name}", f"cupyx.scipy.special.{name}")
    if not hasattr(ours, method):
        raise AssertionError(not_offered(f"cupy.{name}.{method}"))
    if ufunc in _COMPARISONS:  # NumPy turns a scalar on the left of one into a 0-d array
        inputs = [x[()] if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in inputs]
    return getattr(ours, method)(*inputs, **kwargs)
