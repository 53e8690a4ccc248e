"""SciPy's special functions, for arrays on either side, with NumPy's result dtypes."""

import importlib

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.choice import library_of, on_device


def special(name: str, x: Array) -> Array:
    """Apply the function of that name in `scipy.special`, or "trigamma"."""
    module = importlib.import_module("cupyx.scipy.special" if on_device(x) else "scipy.special")
    xp = library_of(x)
    x = xp.asarray(x)
    dtype = np.promote_types(x.dtype, np.float16)
    wide = x.astype(np.promote_types(dtype, np.float32), copy=False)
    if name == "trigamma":
        result = module.polygamma(xp.ones((), np.int32), wide)
    else:
        result = getattr(module, name)(wide)
    return result.astype(dtype, copy=False)
