"""Turns a NumPy function into its CuPy counterpart, held to the real signature."""

import functools
import warnings
from collections.abc import Callable

import numpy as np

from .. import real
from . import allowed, stream
from .allowed import Rule
from .array import adopt, check_writable, ndarray

SCALARS = (int, float, complex, np.number, np.bool_)


def check_signature(path: str, args: tuple, kwargs: dict) -> None:
    """Raise TypeError unless the real function at `path` could be called this way."""
    _bind(path, len(args), tuple(kwargs))


@functools.cache
def _bind(path: str, positional: int, keywords: tuple[str, ...]) -> None:
    try:
        real.signature(path).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{path}{real.signature(path)}: {error}") from None


def unsupported(path: str, value: object) -> TypeError:
    return TypeError(f"Unsupported type {type(value)}: {path} needs a device array here")


def offers_array(value) -> bool:
    return hasattr(value, "__cupy_get_ndarray__")


def offered_array(value):
    """The device array that `value` offers, or else `value`. Only some of CuPy's calls ask."""
    return value.__cupy_get_ndarray__() if offers_array(value) else value


def unwrap(path: str, value, operands: list[ndarray]):
    """Swap device arrays for their NumPy arrays, noting each in `operands`; refuse host arrays."""
    if isinstance(value, ndarray):
        operands.append(value)
        return value._host
    if type(value) in (tuple, list):
        return type(value)(unwrap(path, item, operands) for item in value)
    if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
        raise unsupported(path, value)
    return value


def run(path: str, function: Callable, rule: Rule, args: tuple, kwargs: dict):
    """Call a function of NumPy arrays on device arrays."""
    operands: list[ndarray] = []
    args = unwrap(path, args, operands)
    kwargs = {name: unwrap(path, value, operands) for name, value in kwargs.items()}
    out = kwargs.get("out")
    if out is not None:
        if not isinstance(out, np.ndarray):
            raise unsupported(path, out)
        check_writable(out)
    with np.errstate(all="ignore"):
        if rule.warns:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
    if rule.on_host:
        return result
    result = adopt(result, operands, rule.keeps_order)
    first = result[0] if isinstance(result, tuple | list) and result else result
    is_view = any(getattr(first, "data", None) and first.data.mem is x.data.mem for x in operands)
    is_ufunc = path.rpartition(".")[2] in allowed.UFUNCS
    if "empty" not in path and (is_ufunc or out is not None or not is_view):
        stream.note("launch", path)
    return result


def on_device_arrays(function: Callable) -> Callable:
    """Mark a departure that takes its arguments as they come, host arrays included."""
    function.takes_device_arrays = True
    return function


def offer(path: str, function: Callable, rule: Rule) -> Callable:
    """The stand-in's version of the CuPy function or method at `path`."""
    direct = getattr(function, "takes_device_arrays", False)

    def call(*args, **kwargs):
        check_signature(path, args, kwargs)
        for value in args[: rule.arrays]:
            if not isinstance(value, ndarray):
                raise unsupported(path, value)
        if rule.waits:
            stream.wait(call.__name__)
        return function(*args, **kwargs) if direct else run(path, function, rule, args, kwargs)

    call.__name__ = path.rpartition(".")[2]
    return call
