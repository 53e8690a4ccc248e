"""SciPy's special functions, for NumPy or CuPy arrays, with NumPy's result dtypes."""

import functools
import inspect
import math
from typing import Any

import numpy as np

from fastgrad.backend import Array, imported
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.tracing import Tracer, recording
from fastgrad.kernels.expression import Expr, call


@functools.cache
def scipy_ufunc(name: str) -> Any:
    """Return that ufunc of `scipy.special`, without the wrapper that SCIPY_ARRAY_API puts on it."""
    return inspect.unwrap(getattr(imported("scipy.special"), name))


def special(name: str, *args: Any) -> Any:
    """Apply the function of that name in `scipy.special`."""
    x = args[0]
    if isinstance(x, Expr):
        return call(name, *args)
    if len(args) == 1 and type(x) is np.ndarray and x.dtype.char in "fd":
        return scipy_ufunc(name)(x)
    x = max(args, key=lambda arg: (on_device(arg), isinstance(arg, Tracer)))
    dtype = np.result_type(*(getattr(arg, "dtype", arg) for arg in args))
    dtype = np.promote_types(dtype, np.float16)
    wide = (library_of(x).asarray(arg, np.promote_types(dtype, np.float32)) for arg in args)
    return _function(name, x)(*wide).astype(dtype, copy=False)


def _function(name: str, x: Any) -> Any:
    if on_device(x) and not recording():  # SciPy's ufuncs pass a tracer's call on to CuPy's.
        return getattr(imported("cupyx.scipy.special"), name)
    return scipy_ufunc(name)


def polygamma(order: int, x: Array) -> Array:
    """Return SciPy's `polygamma`, which is no ufunc, in the float dtype of `x`."""
    if tape := recording():
        return tape.call(polygamma, order, x)
    xp = library_of(x)
    wide = xp.asarray(x, np.promote_types(x.dtype, np.float32))
    return _function("polygamma", x)(xp.full((), order, np.int32), wide).astype(x.dtype, copy=False)


@np.errstate(all="ignore")
def i0_derivative(order: int, x: Array) -> Array:
    """Return the derivative of `i0` of that order."""
    if order == 1:
        return special("i1", x)
    if order == 2:
        level = special("i0", x)
        return np.where((abs(x) <= 1e-9) | np.isinf(level), level / 2, level - special("i1", x) / x)
    if tape := recording():
        return tape.call(i0_derivative, order, x)
    host = to_host(x)  # CuPy has no other orders of the Bessel functions.
    total: Any = 0
    for k in range(order + 1):
        n = abs(order - 2 * k)
        bessel = special(f"i{n}", host) if n < 2 else special("iv", n, host)
        total += math.comb(order, k) / 2**order * bessel
    return library_of(x).asarray(total)


def _deviance(n: Array, x: Array) -> Array:
    """Return `x - n - n * log(x / n)`, which is small where `x` is near `n`."""
    excess = (x - n) / n
    return n * (excess - np.where(excess < -0.5, np.log(x / n), np.log1p(excess)))


@np.errstate(all="ignore")
def incomplete_gamma(name: str, a: Any, x: Any) -> Array:
    """Return "gammainc" or "gammaincc".

    SciPy and CuPy cut a series short in the left tail of a large `a`: at 1e7 they are 4% off. Two
    terms of Temme's uniform expansion stand in there.
    """
    result = special(name, a, x)
    a, x = (library_of(result).asarray(side, np.float64) for side in (a, x))
    deviance, u = _deviance(a, x), a / (a - x)
    v = np.sqrt(a / 2 / deviance)
    correction = u - v + (v**3 - u**3 + u * u - u / 12) / a
    scaled = special("erfcx", np.sqrt(deviance)) / 2 + correction / np.sqrt(2 * math.pi * a)
    lower = np.exp(-deviance) * scaled
    is_tail = (a > 1e5) & (x < a) & (deviance > 8) & (deviance < 1000)
    return np.where(is_tail, lower if name == "gammainc" else 1 - lower, result).astype(
        result.dtype
    )


@np.errstate(all="ignore")
def gamma_density(a: Array, x: Array) -> Array:
    """Return `x**(a - 1) * exp(-x) / gamma(a)`, for float64."""
    n = a - 1
    direct = np.where((n == 0) & (x >= 0), 0, n * np.log(x)) - x - special("gammaln", a)
    # For a large `a` those terms cancel. With Stirling's series they do so on paper.
    u = 1 / (n * n)
    stirling = np.log(2 * math.pi * n) / 2 + (1 / 12 - u * (1 / 360 - u / 1260)) / n
    density = np.exp(np.where(n > 100, -_deviance(n, x) - stirling, direct))
    is_flat = ((x == math.inf) & (a > 0)) | ((a == math.inf) & (x >= 0))
    return np.where(a < 0, math.nan, np.where(is_flat, 0, density))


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
