"""The NumPy functions whose namesakes in CuPy give other values.

Each is NumPy's own on the host. On a device it is put together from calls on which the two agree.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import kernels_for, library_of, on_device
from fastgrad.backend.device.tracing import recording
from fastgrad.kernels.formulas import elementary
from fastgrad.kernels.reference.statistics import running_product

Function = Callable[..., Array]


def _in_place_of(numpys: Function) -> Callable[[Function], Function]:
    """Make a function that runs the decorated one if an operand is on a device, else `numpys`."""

    def decorate(devices: Function) -> Function:
        @functools.wraps(devices)
        def function(*operands: Any) -> Array:
            if not any(map(on_device, operands)):
                return numpys(*operands)
            return tape.call(devices, *operands) if (tape := recording()) else devices(*operands)

        return function

    return decorate


def _promoted(ufunc: np.ufunc, *operands: Any) -> tuple[Array, ...]:
    """Return the operands as device arrays in the dtype that `ufunc` would compute in."""
    xp = library_of(next(filter(on_device, operands)))
    kinds = [type(x) if type(x) in (int, float) else np.result_type(x) for x in operands]
    dtype = ufunc.resolve_dtypes((*kinds, None))[0]
    return tuple(
        x.astype(dtype, copy=False) if on_device(x) else xp.full((), np.array(x, dtype)[()], dtype)
        for x in operands
    )


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype == np.float16 else x


@_in_place_of(np.remainder)
def remainder(x: Any, y: Any) -> Array:
    """CuPy's is `x - floor(x / y) * y`, which loses every digit once the quotient is large."""
    x, y = _promoted(np.remainder, x, y)
    return elementary.remainder(x, y) if x.dtype.kind == "f" else np.remainder(x, y)


@_in_place_of(np.floor_divide)
def floor_divide(x: Any, y: Any) -> Array:
    """CuPy's is `floor(x / y)`, one too many where the quotient rounds up to a whole number."""
    x, y = _promoted(np.floor_divide, x, y)
    if (dtype := x.dtype).kind != "f":
        return np.floor_divide(x, y)
    return elementary.floor_divide(_widened(x), _widened(y)).astype(dtype, copy=False)


@_in_place_of(np.fmod)
def fmod(x: Any, y: Any) -> Array:
    """CuPy takes integers through float64."""
    x, y = _promoted(np.fmod, x, y)
    if x.dtype.kind == "f":
        return np.fmod(x, y)
    rest = np.remainder(x, y)
    return np.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _as_float(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


@_in_place_of(np.sinc)
def sinc(x: Array) -> Array:
    """CuPy's gives 1 for NaN."""
    angle = math.pi * _as_float(x)
    return np.where(angle == 0, angle.dtype.type(1), np.sin(angle) / angle)


@_in_place_of(np.angle)
def angle(x: Array) -> Array:
    """CuPy's gives pi for NaN, and 0 for a negative zero."""
    return np.arctan2(0, x)


@_in_place_of(np.i0)
def i0(x: Array) -> Array:
    """CuPy's takes small integers to a narrow float, and gives no NaN for an infinity."""
    x = _as_float(x)
    return np.i0(x) + (x - x)


@_in_place_of(np.logaddexp2)
def logaddexp2(x: Any, y: Any) -> Array:
    """CuPy's loses a term that is small beside 1."""
    x, y = _promoted(np.logaddexp2, x, y)
    return elementary.logaddexp2(_widened(x), _widened(y)).astype(x.dtype, copy=False)


@_in_place_of(np.nextafter)
def nextafter(x: Any, y: Any) -> Array:
    """CuPy's gives NaN from a float16 infinity."""
    x, y = _promoted(np.nextafter, x, y)
    inward = np.where(x == y, x, np.copysign(np.finfo(x.dtype).max, x))
    return np.where(np.isinf(x) & (y == y), inward, np.nextafter(x, y))


def _logical(ufunc: np.ufunc) -> Function:
    """CuPy's compare signed with unsigned integers as they would for `<`."""
    return _in_place_of(ufunc)(functools.wraps(ufunc)(lambda x, y: ufunc(x != 0, y != 0)))


def _shift(ufunc: np.ufunc) -> Function:
    """CuPy's are C's, which leaves a count that is negative or past the width undefined."""

    @functools.wraps(ufunc)
    def shift(x: Any, count: Any) -> Array:
        x, count = _promoted(ufunc, x, count)
        last = 8 * x.itemsize - 1
        fits = (count >= 0) & (count <= last)
        shifted = ufunc(x, np.where(fits, count, count.dtype.type(last)))
        return np.where(fits, shifted, ufunc(shifted, 1))

    return _in_place_of(ufunc)(shift)


logical_and, logical_xor = _logical(np.logical_and), _logical(np.logical_xor)
left_shift, right_shift = _shift(np.left_shift), _shift(np.right_shift)


@_in_place_of(np.round)
def round(x: Array, decimals: int) -> Array:
    """CuPy's passes integers through int32 and float32, and narrow floats through float64."""
    if not decimals or x.dtype == bool or (x.dtype.kind != "f" and decimals > 0):
        return np.round(x)
    scale, real = np.power(10.0, abs(decimals)).item(), _as_float(x)
    rounded = np.rint(real * scale) / scale if decimals > 0 else np.rint(real / scale) * scale
    return rounded.astype(x.dtype, copy=False)


def _one_nan(x: Array) -> Array:
    """CuPy sorts a vector by its bits, which puts a NaN whose sign is set first."""
    return np.where(x == x, x, x.dtype.type(np.nan)) if x.dtype.kind == "f" and x.ndim == 1 else x


@_in_place_of(np.sort)
def sort(x: Array, axis: int) -> Array:
    return np.sort(_one_nan(x), axis)


@_in_place_of(functools.partial(np.argsort, kind="stable"))
def stable_argsort(x: Array, axis: int) -> Array:
    return np.argsort(_one_nan(x), axis, kind="stable")


@_in_place_of(np.matmul)
def matmul(a: Array, b: Array) -> Array:
    """For a single result, CuPy's rounds each term to float16."""
    if np.result_type(a, b) != np.float16 or a.size > a.shape[-1] or b.size > a.shape[-1]:
        return np.matmul(a, b)
    return np.matmul(a.astype(np.float32), b.astype(np.float32)).astype(np.float16)


@_in_place_of(np.convolve)
def convolve(a: Array, v: Array, mode: Any) -> Array:
    """CuPy's takes floats through an FFT, in which one NaN or outlier spoils every output."""
    dtype, xp = np.result_type(a, v), library_of(a)
    if dtype.kind != "f":
        return np.convolve(a, v, mode)
    wide = np.promote_types(dtype, np.float32)
    short, long = (xp.ascontiguousarray(x, wide) for x in sorted((a, v), key=len))
    spare = len(short) - 1
    first, extra = {"full": (0, spare), "same": (spare // 2, 0), "valid": (spare, -spare)}[mode]
    out = xp.empty(len(long) + extra, wide)
    kernels_for(out).convolve_vectors(long, short, first, out)
    return out.astype(dtype, copy=False)


def cumprod(rows: Array) -> Array:
    """The running product along the last axis. CuPy's uses a tree, whose branches may overflow.

    So it is held as mantissas and exponents on a GPU, and wherever NumPy's leaves the range.
    """
    if rows.dtype.kind != "f" or not isinstance(rows, library_of(rows).ndarray):
        return rows.cumprod(-1)
    if tape := recording():
        return tape.call(cumprod, rows)
    if not on_device(rows):
        with contextlib.suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
            return rows.cumprod(-1)
    return np.ldexp(*running_product(rows)).astype(rows.dtype, copy=False)


def sign(x: Array) -> Array:
    """CuPy's accepts booleans, which NumPy's refuses."""
    return np.sign(*_promoted(np.sign, x)) if on_device(x) else np.sign(x)
