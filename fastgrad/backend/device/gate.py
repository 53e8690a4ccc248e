"""Converts other libraries' arrays: pandas, xarray, PyTorch, Arrow and the rest.

What an array means beyond its values (a mask, units, named axes, a gradient) is honoured or
refused, never stripped. No library is imported here: one that is not loaded has made no array.
"""

import itertools
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.tracing import Tracer

Mask: TypeAlias = NDArray[np.bool_] | None

_DLPACK_CUDA = 2
_PLAIN = frozenset({bool, int, float, np.ndarray, *np.sctypeDict.values()})
PLAIN_TYPES: set[type] = set(_PLAIN)
"""Types that have no labels and no arithmetic of their own. Tensor adds itself."""
_PROTOCOLS = "__array_ufunc__", "__array_function__", "__array_namespace__"


def _is(data: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    if loaded is None or type(data) in _PLAIN:
        return False
    return any(isinstance(data, getattr(loaded, name, ())) for name in classes)


def is_torch(data: object) -> bool:
    """Return whether `data` is a PyTorch tensor."""
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_numpy_ma(data: object) -> bool:
    """Return whether `data` is a `numpy.ma` array."""
    return _is(data, "numpy.ma", "MaskedArray")


def is_scipy_sparse(data: object) -> bool:
    """Return whether `data` is a SciPy sparse array or matrix."""
    return _is(data, "scipy.sparse", "sparray", "spmatrix")


def is_dask(data: object) -> bool:
    """Return whether `data` is a Dask array."""
    return _is(data, "dask.array", "Array")


def is_matrix(data: object) -> bool:
    """Return whether `*` means a matrix product for `data`."""
    return isinstance(data, np.matrix) or _is(data, "scipy.sparse", "spmatrix")


def _is_ours(data: object) -> bool:
    return on_device(data) or isinstance(data, Tracer)


def is_pandas(data: object) -> bool:
    """Return whether `data` is a table, an index or an array of pandas's."""
    if type(data) in PLAIN_TYPES:
        return False
    is_labelled = _is(data, "pandas", "DataFrame", "Series", "Index")
    return is_labelled or _is(data, "pandas.api.extensions", "ExtensionArray")


def _has_named_axes(data: object) -> bool:
    return _is(data, "xarray", "DataArray", "Variable")


def unlabelled(data: Any) -> Any:
    """Strip xarray's axis names from a function's only array, which has nothing to align with."""
    return data.data if type(data) not in PLAIN_TYPES and _has_named_axes(data) else data


def axis_names(data: Any) -> tuple[Any, ...]:
    """Return xarray's names for the axes, or none for any other array."""
    return tuple(data.dims) if _has_named_axes(data) else ()


def coded(data: Any) -> tuple[Any, int | None]:
    """Return a Categorical's codes and its number of categories; for the rest, `data` and None."""
    if is_pandas(data) and str(getattr(data, "dtype", "")) == "category":
        values = getattr(data, "array", data)
        return values.codes, len(values.categories)
    return data, None


def scalar_data(data: Any) -> Any:
    """Return what a DataArray with no axes holds, which may be a tensor; else `data`."""
    return data.data if _has_named_axes(data) and not data.ndim else data


def _has_labels(data: object) -> bool:
    return type(data) not in PLAIN_TYPES and _is(data, "pandas", "DataFrame", "Series")


def _require_in_place(own: Any, other: Any) -> None:
    """Raise if two indexes of pandas's have a label in common, at different positions."""
    if (len(own), own.nlevels) == (len(other), other.nlevels) and not own.equals(other):
        shared = own.isin(other)
        if shared.any() and not own[shared].equals(other[shared]):
            raise ValueError(
                "These pandas objects have labels in different orders. To pair them by position, "
                "pass their to_numpy(). To pair them by label, reindex one with the other's."
            )


def require_one_order(*arrays: Any) -> None:
    """Refuse to pair pandas objects by position, where pandas would pair them otherwise."""
    for a, b in itertools.combinations(filter(_has_labels, arrays), 2):
        for own, other in zip(a.axes[::-1], b.axes[::-1], strict=False):
            _require_in_place(own, other)


def require_same_rows(*arrays: Any) -> None:
    """Do `require_one_order` for arrays that are paired along their first axes alone."""
    for a, b in itertools.combinations(filter(_has_labels, arrays), 2):
        _require_in_place(a.index, b.index)


def require_same_terms(a: Any, b: Any) -> None:
    """Do `require_one_order` for the axes that `a @ b` sums over."""
    if _has_labels(a) and _has_labels(b):
        _require_in_place(a.axes[-1], b.index)


def lined_up(data: Any, mask: Any) -> tuple[Any, Any]:
    """Return an array and its mask. Two DataArrays are matched by name, and lose their names."""
    if _is(data, "xarray", "DataArray") and _is(mask, "xarray", "DataArray"):
        if extra := set(mask.dims) - set(data.dims):
            raise ValueError(f"The mask has axes that the data lacks: {sorted(map(str, extra))}.")
        sys.modules["xarray"].align(data, mask, join="exact", copy=False)
        mask = mask.variable.set_dims(dict(data.sizes)).data
    require_one_order(data, mask)
    return unlabelled(data), mask


def detached(data: Any) -> Any:
    """Return `data`, detached if it is a PyTorch tensor: saved state needs no gradient."""
    return data.detach() if is_torch(data) else data


def split_mask(data: Any, *, nan: bool = True) -> tuple[Any, Mask]:
    """Return the plain values of anything, and its mask, True where valid, if it has one.

    With `nan`, missing numbers in pandas become NaN and are not masked, unless floats would round
    the rest. Numbers, lists of them and sparse arrays come back as they are.
    """
    if type(data) in _PLAIN or _is_ours(data) or is_scipy_sparse(data):
        return data, None
    if isinstance(data, list | tuple):
        return _from_list(data, nan)
    if (inner := scalar_data(data)) is not data:
        return split_mask(inner)
    if is_dask(data):
        return split_mask(data.compute())
    if is_pandas(data):
        return _from_pandas(data, nan)
    if _is(data, "pyarrow", "Array", "ChunkedArray") or _is(data, "polars", "Series"):
        return _from_arrow(data)
    if _is(data, "pyarrow", "Table", "RecordBatch"):
        return _joined([_from_arrow(column) for column in data.columns], 1)
    if _is(data, "polars", "DataFrame"):
        return _joined([_from_arrow(column) for column in data.get_columns()], 1)
    if is_torch(data) and data.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise TypeError(
            "This PyTorch tensor requires grad, and fastgrad cannot pass one back to PyTorch. "
            "If it needs none, pass its detach(), or compute it under torch.no_grad()."
        )
    if str(getattr(data, "dtype", "")).endswith("bfloat16"):  # DLPack cannot bring it to NumPy.
        data = data.float() if is_torch(data) else data.astype(np.float32)
    if not _exports_memory(data):
        if not _is_fastgrads(data):  # Ours raise their own errors.
            _require_plain(data)
        data = np.asanyarray(data)  # A netCDF variable gives a masked array.
    if is_numpy_ma(data):
        return split_mask(data.data)[0], np.asarray(~np.ma.getmaskarray(data))
    return view_of(data), None


def _is_fastgrads(data: object) -> bool:
    return type(data).__module__.startswith("fastgrad.")


def _exports_memory(data: object) -> bool:
    return isinstance(data, np.ndarray) or (hasattr(data, "__dlpack__") and not _is_fastgrads(data))


def view_of(data: Any) -> Array | None:
    """Return an array on the very memory of `data`, or None if it exports none."""
    if type(data) is np.ndarray or _is_ours(data):
        return data
    if not _exports_memory(data):
        return None
    _require_plain(data)
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    if is_torch(data):
        if data.is_neg():  # DLPack would drop the sign.
            raise TypeError("This PyTorch tensor is negated lazily; pass its resolve_neg().")
        if data._is_zerotensor():  # Some gradients are, and DLPack would show stray memory.
            data = data.new_zeros(()).expand(data.shape)
        data = data.detach()
    return from_dlpack(data)


def from_dlpack(data: Any) -> Array:
    """Return a NumPy or CuPy array on the memory that `data` exports, whatever else it means."""
    if data.__dlpack_device__()[0] != _DLPACK_CUDA:
        return np.from_dlpack(data)
    import cupy

    return cupy.from_dlpack(data)


def _require_plain(data: Any) -> None:
    """Refuse what has arithmetic of its own, and so may mean more than its values."""
    kind = type(data)
    if _has_named_axes(data):
        raise TypeError(
            f"A {kind.__name__} lines up by name, but a tensor by position. Put its axes in the "
            "other array's order, with broadcast_like and transpose, and pass its values."
        )
    if is_torch(data):
        own = sys.modules["torch"].Tensor.__torch_dispatch__ is not kind.__torch_dispatch__
        own = own or any(getattr(data, "names", ()))
    else:
        usual = {name: getattr(np.ndarray, name) for name in _PROTOCOLS}
        own = any(getattr(kind, name, ours) is not ours for name, ours in usual.items())
    if own and not _is(data, "jax", "Array"):
        raise TypeError(
            f"A {kind.__module__.partition('.')[0]} {kind.__name__} has arithmetic of its own, and "
            "its plain values may lose a mask or units. Convert it to a NumPy array in the unit "
            "that you mean, or to a numpy.ma array if it hides entries."
        )


def _from_list(items: Any, nan: bool) -> tuple[Any, Mask]:
    if set(map(type, items)) <= _PLAIN:
        return items, None
    parts = [split_mask(item, nan=nan) for item in items]
    if all(valid is None for _, valid in parts):
        if device := next((library_of(x) for x, _ in parts if on_device(x)), None):
            return np.stack([device.asarray(values) for values, _ in parts]), None
        return [values for values, _ in parts], None
    return _joined(parts, 0)


def _joined(parts: list[tuple[Any, Mask]], axis: int) -> tuple[NDArray[Any], Mask]:
    values = np.stack([values for values, _ in parts], axis)
    if all(valid is None for _, valid in parts):
        return values, None
    masks = [np.ones(np.shape(x), bool) if valid is None else valid for x, valid in parts]
    return values, np.stack(masks, axis)


def _from_arrow(column: Any) -> tuple[NDArray[Any], Mask]:
    """Take a column of PyArrow's or polars's, in its own dtype."""
    if inner := getattr(getattr(column, "dtype", None), "shape", ()):  # polars's Array.
        values, known = _from_arrow(column.reshape((-1,)))
        return values.reshape(-1, *inner), None if known is None else known.reshape(-1, *inner)
    valid = ~np.asarray(column.is_null())
    if valid.all():
        return np.asarray(column), None
    present = np.asarray(column.filter(valid))
    untyped = present.dtype == object and not present.size
    values = np.zeros(len(valid), float if untyped else present.dtype)
    values[valid] = present
    return values, valid


def _from_pandas(table: Any, nan: bool) -> tuple[NDArray[Any], Mask]:
    names = table.columns if table.ndim == 2 else [getattr(table, "name", 0)]
    declared = list(table.dtypes) if table.ndim == 2 else [table.dtype]
    for name, dtype in zip(names, declared, strict=True):
        if dtype.kind not in "biuf":
            fault = f"holds {dtype}, which is not numeric."
            fault = (
                f'Column {name!r} {fault} Keep the others with select_dtypes(["number", "bool"], '
                '"timedelta").'
                if table.ndim == 2
                else f"This {type(table).__name__} {fault}"
            )
            raise TypeError(f"{fault} {advice_for(dtype.kind)}".strip())
    plain = [getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in declared]
    common = np.result_type(*plain) if plain else np.dtype(float)
    if plain == declared or (valid := ~np.asarray(table.isna())).all():
        return np.asarray(table.to_numpy(common)), None
    if common.kind == "f":
        return np.asarray(table.to_numpy(common, na_value=np.nan)), None if nan else valid
    values = np.asarray(table.to_numpy(common, na_value=common.type(0)))
    if nan and common.kind != "b" and -(2**53) <= int(values.min()) <= int(values.max()) <= 2**53:
        return np.where(valid, values, np.nan), None
    return values, valid


def advice_for(kind: str) -> str:
    """Return how to get real numbers from a kind of dtype, where a cast would give wrong ones."""
    if kind in "mM":
        return 'For times, (t - start) / numpy.timedelta64(1, "s") gives seconds, and NaN for NaT.'
    if kind in "OSU":
        return "For numbers held as text or objects, use astype(float); for labels, fg.factorize."
    return "For complex numbers, pass the real and the imaginary part apart." if kind == "c" else ""
