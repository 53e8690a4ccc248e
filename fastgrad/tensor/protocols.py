"""How NumPy's functions reach fastgrad's."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fastgrad.backend.device.arrays import WEAK_TYPES, read_only, to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.special import scipy_ufunc
from fastgrad.ops.base import takes_no_sparse
from fastgrad.tensor import elementwise, ufuncs
from fastgrad.tensor.callers import advice_for_xarray, xarrays_calls
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import bare_array, operand
from fastgrad.tensor.shapes import astype

_OVERRIDES: dict[Any, Callable[..., Any]] = {}

_METADATA_ONLY = (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj)
# These give positions, counts, booleans or steps, so running NumPy's own loses no gradient.
_NO_GRADIENT = {
    *(np.allclose, np.array_equal, np.array_equiv, np.isclose, np.isin, np.isneginf, np.isposinf),
    *(np.argpartition, np.argwhere, np.digitize, np.flatnonzero, np.lexsort, np.searchsorted),
    *(np.diag_indices_from, np.tril_indices_from, np.triu_indices_from),
    *(np.count_nonzero, np.spacing),
}
_WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)
_NULL_TESTS = {np.isnan, np.full_like}  # xarray's, for floats and for the rest.
_ABOUT_NULLS = {*_NULL_TESTS, np.sum, np.prod}
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce")

_SPECIAL_NAMES = """
    beta betaln digamma entr erf erfc erfinv expit expm1 gamma gammainc gammaincc gammaln i0 i1
    log1p log_expit log_ndtr logit ndtr xlog1py xlogy
"""
SPECIAL = {name: (vars(ufuncs) | vars(elementwise))[name] for name in _SPECIAL_NAMES.split()}
"""The ufuncs of `scipy.special` that fastgrad has, by the names that they give themselves."""
SPECIAL["psi"] = SPECIAL.pop("digamma")


def override_namesakes(*modules: ModuleType, within: ModuleType = np) -> None:
    """Make NumPy's functions, given a tensor, run the public ones of the same name here."""
    for module in modules:
        for name in getattr(module, "__all__", vars(module)):
            if not name.startswith("_") and name in vars(within):
                theirs, ours = getattr(within, name), getattr(module, name)
                _OVERRIDES[theirs] = ours
                for method in vars(ours).keys() & _UFUNC_METHODS:
                    _OVERRIDES[getattr(theirs, method)] = getattr(ours, method)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[int, frozenset[str]]:
    """Return how many arguments one of fastgrad's functions takes by position, and its keywords."""
    spec = inspect.getfullargspec(inspect.unwrap(function))
    options = ("keepdims", "where", "dtype", "out") if spec.varkw else ()  # Those of a reduction.
    count = sys.maxsize if spec.varargs else len(spec.args)
    return count, frozenset((*spec.args, *spec.kwonlyargs, *options))


@functools.cache
def _defaults(function: Any) -> dict[str, Any]:
    """Return the parameters of one of NumPy's functions, in order, if it says what they are."""
    try:
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}
    except ValueError:
        return {}


def _by_name(function: Any, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the arguments after the first `count` as keywords, less those at their defaults."""
    defaults = _defaults(function)
    named = dict(zip(list(defaults)[count : len(args)], args[count:], strict=True)) | kwargs
    return {
        name: value
        for name, value in named.items()
        if name not in defaults
        or type(value) is not type(defaults[name])
        or value != defaults[name]
    }


def _special(function: Any) -> Any:
    """Return fastgrad's form of one of SciPy's ufuncs, if it has one, without importing SciPy."""
    name = function.__name__
    is_scipys = name in SPECIAL and "scipy.special" in sys.modules and function is scipy_ufunc(name)
    return SPECIAL[name] if is_scipys else None


def _in_scipys_dtype(ufunc: np.ufunc, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the operands in the dtype that a ufunc of SciPy's would compute in."""
    values = [x if type(x) in WEAK_TYPES else operand(x) for x in args]
    dtype = ufunc.resolve_dtypes((*(getattr(x, "dtype", type(x)) for x in values), None))[-1]
    return tuple(x if type(x) in WEAK_TYPES else astype(x, dtype, copy=False) for x in values)


def _nulls_for_xarray(function: Any, x: Any) -> Tensor | None:
    """Return which entries are hidden or NaN, if that is what xarray asks by calling `function`."""
    if not isinstance(x, Tensor) or x._valid is None or not (calls := xarrays_calls()):
        return None
    has_min_count = any(calls.values())
    if "array_equiv" in calls:  # It would take a TypeError for "not equal".
        raise ValueError("xarray's equals would skip hidden entries; hold masked.filled(np.nan).")
    if function in _NULL_TESTS:
        # Any other sum needs no count, and stays hidden where all of its entries are.
        if "isnull" in calls and (has_min_count or "nansum" not in calls):
            if x._pattern is not None:
                raise takes_no_sparse("xarray's isnull")
            return wrap(library().asarray(~x._valid | (x._array != x._array)))
    elif has_min_count and not calls.keys() & {"nansum", "nanprod"}:
        raise TypeError("xarray would ignore min_count for this masked tensor; pass skipna=True.")
    return None


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a NumPy function or ufunc that was given a tensor."""
    if function is np.where and len(args) == 1:  # This form is another name for nonzero.
        function = np.nonzero
    if function in _ABOUT_NULLS and args:
        nulls = _nulls_for_xarray(function, args[0])
        if nulls is not None:
            return nulls
    ours = _OVERRIDES.get(function)
    if ours is None and (ours := _special(function)) is not None:
        args = _in_scipys_dtype(function, args)
    if ours is not None:
        count, keywords = _parameters(ours)
        if len(args) <= count and (not kwargs or keywords.issuperset(kwargs)):
            return ours(*args, **kwargs)
        named = _by_name(function, count, args, kwargs)
        if keywords.issuperset(named):
            return ours(*args[:count], **named)
    if function in _METADATA_ONLY and args:
        return function(*map(_placeholder, args), **kwargs)
    module = getattr(function, "__module__", None) or "numpy"
    name = f"{module}.{function.__name__}".removeprefix("numpy.")
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        name = f"{ufunc.__name__}.{function.__name__}"
    if ours is not None:
        name += f" with {', '.join(sorted(named.keys() - keywords))}="
    return _on_raw_data(function, name, args, kwargs)


def _placeholder(value: Any) -> Any:
    """Return a broadcast zero with a tensor's shape and dtype, for `np.shape` and the like."""
    if not isinstance(value, Tensor):
        return value
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _on_raw_data(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a function that fastgrad lacks on read-only host arrays, if that loses nothing."""

    def raw(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(raw, value))
        if not isinstance(value, Tensor):
            return value
        if value._pattern is not None:
            raise takes_no_sparse(f"NumPy's {name}")
        if value._valid is not None or (value.requires_grad and function not in _NO_GRADIENT):
            raise TypeError(
                f"fastgrad has no {name}, and NumPy's would lose this tensor's gradient or mask. "
                "If that is what you want, pass tensor.detach() or masked.filled(value)."
                + advice_for_xarray()
            )
        return read_only(to_host(value._array))

    out = kwargs.get("out")
    writes_first = name.endswith(".at") or function in _WRITERS
    targets = args[:1] if writes_first else out if isinstance(out, tuple) else (out,)
    if any(isinstance(target, Tensor) for target in targets):
        raise TypeError(f"fastgrad has no {name}, and NumPy's cannot write to a tensor; assign.")
    return function(*raw(args), **{key: raw(value) for key, value in kwargs.items()})


def call_cupy(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one of CuPy's ufuncs on the raw data, if that loses nothing and writes to no tensor."""
    if any(isinstance(x, Tensor) for x in (*args[kernel.nin :], *kwargs.values())):
        raise TypeError("CuPy cannot write to a tensor; call NumPy's function with out=.")
    raw = (bare_array(x, "CuPy") if isinstance(x, Tensor) else x for x in args)
    return kernel(*raw, **kwargs)
