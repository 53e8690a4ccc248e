"""The allowed functions and methods that do not behave as NumPy's of the same name.

Unless marked `on_device_arrays`, each receives NumPy arrays in place of device arrays.
"""

import numpy as np
import scipy.special

from . import numerics, stream, transfers
from .array import Hazard, check_apart, check_writable, ndarray, poison
from .calls import SCALARS, on_device_arrays, unsupported
from .indexing import check_scatter, in_range


def _require(name: str, values, kinds=np.ndarray) -> None:
    """Refuse lists and the like, which NumPy would convert."""
    for value in values:
        if not isinstance(value, kinds):
            raise unsupported(name, value)


def _poisoned(create):
    def create_poisoned(*args, **kwargs):
        values = create(*args, **kwargs)
        poison(values)
        return values

    return create_poisoned


def _joining(join):
    def join_arrays(tup, *args, **kwargs):
        _require(join.__name__, tup)
        return join(tup, *args, **kwargs)

    return join_arrays


def where(condition, *choices):
    if not choices:
        stream.wait("where")
    _require("where", choices, (np.ndarray, *SCALARS))
    return np.where(condition, *choices)


def clip(a, a_min, a_max, out=None):
    _require("clip", (a_min, a_max), (np.ndarray, type(None), *SCALARS))
    if any(np.any(bound != bound) for bound in (a_min, a_max)):
        raise Hazard("CuPy's clip ignores a bound that is NaN")
    return np.clip(a, a_min, a_max, out=out)


def copyto(dst, src, casting="same_kind", where=None):
    _require("copyto", [src], (np.ndarray, *SCALARS))
    check_writable(dst)
    check_apart(dst, src)
    np.copyto(dst, src, casting, True if where is None else where)


def flip(a, axis=None):
    return np.flip(a, axis) if a.ndim else a.view()  # NumPy would give a scalar


def fill(self, value):
    if np.ndim(value):
        raise ValueError("a non-scalar array cannot be used for fill")
    check_writable(self)
    self.fill(value or type(value)(0))  # Zeros are set byte by byte, which loses the sign.


def einsum(subscripts, *operands, dtype=None, optimize=False):
    if isinstance(subscripts, str):
        _require("einsum", operands)
    casts = {} if dtype is None else {"dtype": dtype, "casting": "unsafe"}
    return np.einsum(subscripts, *operands, optimize=optimize, **casts)


def astype(self, dtype, order="K", *, copy=True):
    return self.astype(dtype, order, copy=copy)


def _check_sort_kind(kind) -> None:
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")


def sort(a, axis=-1, kind=None):
    _check_sort_kind(kind)
    return numerics.FUNCTIONS["sort"](a, axis, kind="stable")


def argsort(a, axis=-1, kind=None):
    _check_sort_kind(kind)
    return numerics.FUNCTIONS["argsort"](a, axis, kind="stable")


def take(a, indices, axis=None, out=None):
    return in_range(np.take, a, indices, axis, out)


def take_along_axis(a, indices, axis):
    return in_range(np.take_along_axis, a, indices, axis)


def put_along_axis(arr, indices, values, axis):
    key = list(np.indices(arr.shape, sparse=True))
    key[axis] = indices
    check_scatter(arr, tuple(key), values)
    arr[tuple(key)] = values


def repeat(a, repeats, axis=None):
    if isinstance(repeats, np.ndarray):
        stream.wait("repeat")
    return np.repeat(a, repeats, axis)


def quantile(a, q, *args, **kwargs):
    if isinstance(q, np.ndarray):
        stream.wait("quantile")
    return np.quantile(a, q, *args, **kwargs)


def array_equal(a1, a2, equal_nan=False):
    if equal_nan:
        stream.wait("array_equal")
    return np.array_equal(a1, a2, equal_nan)


def polygamma(n, x):
    _require("polygamma", (n, x))
    # CuPy computes with n + 1.0, so an integer order makes the result float64.
    return scipy.special.polygamma(n, x).astype(np.result_type(n + 1.0, x, np.float32))


@on_device_arrays
def as_strided(x, shape=None, strides=None):
    shape = x.shape if shape is None else shape
    return ndarray(shape, x.dtype, x.data, x.strides if strides is None else tuple(strides))


FUNCTIONS = {
    **numerics.FUNCTIONS,
    "argsort": argsort,
    "array": transfers.array,
    "array_equal": array_equal,
    "asanyarray": transfers.asarray,
    "asarray": transfers.asarray,
    "asnumpy": transfers.asnumpy,
    "clip": clip,
    "concatenate": _joining(np.concatenate),
    "copyto": copyto,
    "einsum": einsum,
    "empty": _poisoned(np.empty),
    "empty_like": _poisoned(np.empty_like),
    "flip": flip,
    "from_dlpack": transfers.from_dlpack,
    "hstack": _joining(np.hstack),
    "put_along_axis": put_along_axis,
    "quantile": quantile,
    "repeat": repeat,
    "sort": sort,
    "stack": _joining(np.stack),
    "take": take,
    "take_along_axis": take_along_axis,
    "vstack": _joining(np.vstack),
    "where": where,
}

METHODS = {
    "argsort": argsort,
    "astype": astype,
    "cumprod": numerics.FUNCTIONS["cumprod"],
    "fill": fill,
    "get": transfers.get,
    "repeat": repeat,
    "set": transfers.set_,
    "take": take,
}
