"""SciPy's special functions, for NumPy or CuPy arrays, with NumPy's result dtypes."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, imported
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.tracing import recording
from fastgrad.kernels.expression import Expr, call


def special(name: str, x: Any, order: int | None = None) -> Any:
    """Apply the function of that name in `scipy.special`, with its `order` if it has one."""
    if isinstance(x, Expr):
        return call(name, x)
    if order is None and type(x) is np.ndarray and x.dtype.char in "fd":
        return getattr(imported("scipy.special"), name)(x)
    if (tape := recording()) and order is not None:
        return tape.call(special, name, x, order)
    # SciPy's ufuncs pass a tracer's call on to CuPy's.
    module = imported("cupyx.scipy.special" if on_device(x) and not tape else "scipy.special")
    xp = library_of(x)
    x = xp.asarray(x)
    dtype = np.promote_types(x.dtype, np.float16)
    wide = x.astype(np.promote_types(dtype, np.float32), copy=False)
    first = () if order is None else (xp.full((), order, np.int32),)
    result = getattr(module, name)(*first, wide)
    return result.astype(dtype, copy=False)


@np.errstate(over="ignore", under="ignore")
def logistic(x: Array) -> Array:
    """Return SciPy's `expit`. Its formula in NumPy's vector loops is several times quicker."""
    if type(x) is not np.ndarray or x.dtype.char not in "fd" or not x.ndim:
        return special("expit", x)
    out = np.negative(x)
    np.exp(out, out)
    out += 1
    return np.reciprocal(out, out)


def log_odds(x: Array) -> Array:
    """Return SciPy's `logit`. CuPy's rounds the odds, and near 1 that loses every digit."""
    result = special("logit", x)
    if not on_device(x):
        return result
    lead = 2 * x.astype(result.dtype) - 1
    return np.where(np.abs(lead) < 0.5, 2 * np.arctanh(lead), result)


def decay(x: Any) -> Any:
    """Return `exp(x)` for `x <= 0`, for which kernels have a quicker form."""
    return call("decay", x) if isinstance(x, Expr) else np.exp(x)


def log1p_decay(x: Any) -> Any:
    """Return `logaddexp(x, 0)` for `x <= 0`. NumPy's own would take one entry at a time."""
    return np.logaddexp(x, 0) if isinstance(x, Expr) else np.log1p(np.exp(x))


def soft_ramp(x: Any) -> Any:
    """Return `logaddexp(x, 0)`."""
    return np.maximum(x, 0) + log1p_decay(-np.abs(x))


def hyperbolic_secant(x: Any) -> Any:
    """Return `1 / cosh(x)`: in the fewest NumPy calls, or for a kernel, with one division."""
    if isinstance(x, Expr):
        return 2 * (small := decay(-abs(x))) / (1 + small * small)
    return np.reciprocal(np.cosh(x))
