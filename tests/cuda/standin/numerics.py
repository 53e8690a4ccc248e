"""Where CuPy 14.2 computes other values than NumPy, by its source.

Each function follows CuPy's formula, or raises Hazard for the inputs on which the two part.
"""

import numpy as np
import scipy.signal

from .array import Hazard


def _refusing(function, differs, reason: str):
    def refuse(*args, **kwargs):
        if np.any(differs(*args, **kwargs)):
            raise Hazard(f"CuPy's {function.__name__} {reason}")
        return function(*args, **kwargs)

    return refuse


def _by_formula(ufunc: np.ufunc, kinds: str, formula):
    """Use `formula` for results of these kinds of dtype, with float16 widened as CuPy does."""

    def compute(*args, **kwargs):
        inputs = [np.array(x) if isinstance(x, np.ndarray) else x for x in args[: ufunc.nin]]
        result = ufunc(*args, **kwargs)
        if result.dtype.kind not in kinds:
            return result
        wide = np.float32 if result.dtype == np.float16 else result.dtype
        result = np.asarray(result)
        result[...] = formula(*(np.asarray(x, result.dtype).astype(wide) for x in inputs))
        return result

    return compute


def _power(base, exponent, *args, **kwargs):
    """An integer's negative power, which NumPy refuses, is rounded toward zero."""
    dtype = np.result_type(base, exponent)
    if dtype.kind == "i" and (negative := np.less(exponent, 0)).any():
        base = np.where(negative & ~np.isin(base, (1, -1)), 0, np.asarray(base, dtype))
        exponent = np.where(negative, 2 - np.asarray(exponent, dtype) % 2, exponent)
    return np.power(base, exponent, *args, **kwargs)


def _through_a_quotient(x, y, *_, **__):
    """Which value comes out depends on whether the compiler fuses the product."""
    return np.result_type(x, y).kind == "f" and x - np.floor(x / y) * y != np.remainder(x, y)


def i0(x):
    return np.where(np.isinf(x), np.inf, np.i0(x))


def _past_the_width(x, count, *_, **__):
    return (count < 0) | (count >= 8 * np.result_type(x, count).itemsize)


def _of_both_signs(x, y, *_, **__):
    return {np.result_type(x).kind, np.result_type(y).kind} == {"i", "u"}


def _nextafter(x, y):
    result = np.nextafter(x, y)
    return np.where(np.isinf(x), np.nan, result) if result.dtype == np.float16 else result


def _one_float16_result(a, b, **_):
    return np.result_type(a, b) == np.float16 and a.ndim and a.size == b.size == a.shape[-1] > 1


def _negative_nan_in_a_vector(a, *_, **__):
    return a.ndim == 1 and a.dtype.kind == "f" and np.isnan(a) & np.signbit(a)


def _a_branch_may_overflow(a, axis=None, *_, **__):
    if a.dtype.kind != "f" or not a.size:
        return False
    logs = np.log2(np.abs(a.astype(float)))
    return (
        np.ptp(np.where(np.isfinite(logs), logs, 0).cumsum(axis), axis) > np.finfo(a.dtype).maxexp
    )


def _convolve(a, v, mode="full"):
    if np.result_type(a, v).kind != "f":
        return np.convolve(a, v, mode)
    short, long = sorted((a, v), key=len)
    return scipy.signal.fftconvolve(long, short, mode)


UFUNCS = {
    "floor_divide": _by_formula(np.floor_divide, "f", lambda x, y: np.floor(x / y)),
    "remainder": _refusing(np.remainder, _through_a_quotient, "is x - floor(x / y) * y"),
    "fmod": _by_formula(np.fmod, "iu", lambda x, y: np.where(y == 0, 0, np.fmod(x * 1.0, y * 1.0))),
    "left_shift": _refusing(np.left_shift, _past_the_width, "is undefined for this count"),
    "right_shift": _refusing(np.right_shift, _past_the_width, "is undefined for this count"),
    "logical_and": _refusing(np.logical_and, _of_both_signs, "mistakes signed beside unsigned"),
    "logical_xor": _refusing(np.logical_xor, _of_both_signs, "mistakes signed beside unsigned"),
    "matmul": _refusing(np.matmul, _one_float16_result, "rounds each term to float16"),
    "nextafter": _nextafter,
    "power": _power,
}

FUNCTIONS = {
    "argsort": _refusing(np.argsort, _negative_nan_in_a_vector, "puts that NaN first"),
    "convolve": _convolve,
    "cumprod": _refusing(np.cumprod, _a_branch_may_overflow, "multiplies in a tree"),
    "round": _refusing(np.round, lambda a, decimals=0: decimals, "scales in another dtype"),
    "sort": _refusing(np.sort, _negative_nan_in_a_vector, "puts that NaN first"),
}


def in_float64(function):
    """NumPy's linear algebra computes in float64 whatever it is given, and CuPy's does not."""
    return _refusing(function, lambda a, *_, **__: a.dtype == np.float32, "stays in float32")
