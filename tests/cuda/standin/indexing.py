"""Reading and writing through an index."""

import numpy as np

from . import stream
from .array import Hazard, adopt, check_apart, check_writable, ndarray, to_device
from .calls import SCALARS, offered_array, unsupported


def _host_key(key) -> tuple[tuple, bool]:
    """The key for NumPy, and whether it holds arrays. CuPy uploads those that are on the host."""
    parts = [_host_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if any(array.dtype == np.bool_ for array in arrays):
        stream.wait("boolean indexing")
    if not arrays and not any(part is Ellipsis for part in parts):
        parts.append(Ellipsis)  # one element is then a 0-d view
    return tuple(parts), bool(arrays)


def _host_part(part):
    part = offered_array(part)
    if isinstance(part, ndarray):
        return part._host
    if isinstance(part, list | tuple | bool | np.bool_):
        array = np.asarray(part)
        return array if array.size else array.astype(np.intp)
    if part is None or part is Ellipsis or isinstance(part, slice | int | np.integer | np.ndarray):
        return part
    raise IndexError(f"a {type(part).__name__} is not a valid index")


def in_range(gather, *args, **kwargs):
    """Call a NumPy function that checks its index arrays, as CuPy's counterpart does not."""
    try:
        return gather(*args, **kwargs)
    except IndexError as error:
        if str(error).startswith("index ") and "out of bounds" in str(error):
            raise Hazard(f"{error}; CuPy would wrap it around") from None
        raise


def get_item(array: ndarray, key) -> ndarray:
    key, has_arrays = _host_key(key)
    if has_arrays:
        stream.note("launch", "indexing")
        return to_device(in_range(array._host.__getitem__, key))
    return adopt(array._host[key], [array])


def host_value(value):
    """The scalar or device array on the right of an assignment."""
    value = offered_array(value)
    if isinstance(value, ndarray):
        return value._host
    if not isinstance(value, SCALARS):
        raise unsupported("assignment", value)
    return value


def set_item(array: ndarray, key, value) -> None:
    key, has_arrays = _host_key(key)
    value = host_value(value)
    stream.note("launch", "assignment")
    if has_arrays:
        check_scatter(array._host, key, value)
    else:
        check_writable(array._host[key])
        check_apart(array._host[key], value)
    with np.errstate(all="ignore"):
        array._host[key] = value


def check_scatter(target: np.ndarray, key: tuple, value) -> None:
    check_writable(target)
    written = np.zeros(target.shape, bool)
    writes = in_range(written.__getitem__, key).size
    written[key] = True
    if np.size(value) > 1 and np.count_nonzero(written) < writes:
        raise Hazard("an assignment with repeated indices: which value wins is undefined")
    _check_not_read_while_written(target, value)


def scatter(ufunc: np.ufunc, array: ndarray, key, value) -> None:
    """`ufunc.at`, for which repeated indices are fine."""
    key, has_arrays = _host_key(key)
    value = host_value(value)
    check_writable(array._host)
    _check_not_read_while_written(array._host, value)
    stream.note("launch", "at")
    with np.errstate(all="ignore"):
        value = np.asarray(value).astype(array.dtype)
        if has_arrays:
            ufunc = np.fmax if ufunc is np.maximum else ufunc  # CuPy's atomic one skips a NaN.
            in_range(ufunc.at, array._host, key, value)
        else:
            ufunc(array._host[key], value, out=array._host[key])


def _check_not_read_while_written(target: np.ndarray, value) -> None:
    if isinstance(value, np.ndarray) and np.shares_memory(target, value):
        raise Hazard("the source of a scatter overlaps its target: copy the source first")
