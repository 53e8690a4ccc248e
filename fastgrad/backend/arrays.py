"""How data becomes an array that kernels can take, and how it moves to and from a device."""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.backend import Array, checks
from fastgrad.backend.choice import library, on_device
from fastgrad.backend.memory import address

_DLPACK_CUDA = 2
_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return `dtype` in native byte order, or raise TypeError if fastgrad lacks it."""
    found = np.dtype(dtype)
    if found.kind not in "biuf" or found.itemsize > 8:
        raise TypeError(
            f"fastgrad has no dtype {found}; convert the data to bool, an integer type, "
            "float16, float32 or float64."
        )
    return found if found.isnative else found.newbyteorder("=")


def view_of(data: Any) -> Array | None:
    """Return an array on the very memory of `data`, or None if it exports none."""
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    if on_device(data):
        return data
    if not hasattr(data, "__dlpack__"):
        return None
    if is_torch(data):
        if data.is_neg():  # DLPack would drop the sign.
            raise TypeError("This PyTorch tensor is negated lazily; pass its resolve_neg().")
        data = data.detach()
    if data.__dlpack_device__()[0] != _DLPACK_CUDA:
        return np.from_dlpack(data)
    import cupy

    return cupy.from_dlpack(data)


def is_torch(data: object) -> bool:
    """Return whether `data` is a PyTorch tensor, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def is_scipy_sparse(data: object) -> bool:
    """Return whether `data` is a SciPy sparse array or matrix, without importing SciPy."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(data))


def split_mask(data: Any) -> tuple[Any, NDArray[np.bool_] | None]:
    """Return the values of a `numpy.ma` array and its mask, True where valid; else `data, None`."""
    if type(data) is np.ndarray:
        return data, None
    if not _is_numpy_ma(data):
        if not (isinstance(data, list | tuple) and _holds_numpy_ma(data)):
            return data, None
        data = np.ma.stack([_as_numpy_ma(item) for item in data])
    return data.data, np.asarray(~np.ma.getmaskarray(data))


def _is_numpy_ma(data: object) -> bool:
    return "numpy.ma" in sys.modules and isinstance(data, np.ma.MaskedArray)


def _holds_numpy_ma(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return _is_numpy_ma(data)
    return not set(map(type, data)) <= {bool, int, float} and any(map(_holds_numpy_ma, data))


def _as_numpy_ma(data: Any) -> Any:
    values, valid = split_mask(data)
    return np.ma.array(values, mask=False if valid is None else ~valid)


def as_array(data: Any, dtype: DTypeLike | None = None) -> Array:
    """Return `data` as an aligned, native array where it lives, sharing its memory if possible."""
    if type(data) is np.ndarray and dtype is None and data.dtype in _DTYPES and data.flags.aligned:
        return data
    data, valid = split_mask(data)
    if valid is not None and not valid.all():
        raise TypeError(
            "This argument cannot have hidden entries, but got a numpy.ma array with some; "
            "pass its filled(value) or compressed()."
        )
    wanted = None if dtype is None else checked_dtype(dtype)
    array = view_of(data)
    if array is None:
        if is_scipy_sparse(data):
            raise TypeError("This argument cannot be sparse; pass its toarray().")
        array = _from_pandas(data) if _is_pandas(data) else np.asarray(data)
        checked_dtype(array.dtype)
        if wanted is not None and isinstance(data, int | float | list | tuple):
            array = np.asarray(data, wanted)  # Refuses integers that do not fit, where casts wrap.
    native = checked_dtype(array.dtype)
    array = array.astype(native if wanted is None else wanted, copy=False)
    return array if on_device(array) or array.flags.aligned else array.copy("K")


def _is_pandas(data: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        data, pandas.DataFrame | pandas.Series | pandas.api.extensions.ExtensionArray
    )


def _from_pandas(table: Any) -> NDArray[Any]:
    columns = dict(table.dtypes) if table.ndim == 2 else {getattr(table, "name", 0): table.dtype}
    for name, dtype in columns.items():
        if dtype.kind not in "biuf":
            raise TypeError(
                f"Column {name!r} holds {dtype}, which is not numeric; "
                'keep the others with select_dtypes("number").'
            )
    declared = list(table.dtypes) if table.ndim == 2 else [table.dtype]
    plain = [getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in declared]
    common = np.result_type(*plain) if plain else np.dtype(float)
    if plain == declared or not np.asarray(table.isna()).any():
        return np.asarray(table.to_numpy(common))
    return np.asarray(table.to_numpy(common if common.kind == "f" else float, na_value=np.nan))


def to_host(array: Array) -> NDArray[Any]:
    """Return `array` as a NumPy array: itself, or a download."""
    if on_device(array):
        checks.settle()
        array = array.get(order="A")
    return np.asarray(array)


def to_library(array: Array, target: Any) -> Array:
    """Return `array` as an array of `target`, which is NumPy or CuPy."""
    if target is np:
        return to_host(array)
    if not isinstance(array, np.ndarray):
        return target.asarray(array)
    if not array.ndim:  # `asarray` would lose the sign of a zero.
        return target.full((), array[()], array.dtype)
    # CuPy would read pinned memory later, by when its owner may have refilled it.
    is_pinned = array.size and target.cuda.pinned_memory.is_memory_pinned(address(array))
    return target.asarray(array.copy("K") if is_pinned else array)


def to_backend(data: Any, dtype: DTypeLike | None = None) -> Array:
    """Return `data` as an array of the kind that tensors hold."""
    return to_library(as_array(data, dtype), library())


def is_writable(array: Array) -> bool:
    """Return whether the array library allows writes; CuPy always does."""
    return on_device(array) or bool(array.flags.writeable)


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view of a host array that refuses writes."""
    view = array.view()
    view.setflags(write=False)
    return view
