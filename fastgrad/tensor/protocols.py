"""How NumPy's functions reach fastgrad's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fastgrad.backend.arrays import read_only, to_host
from fastgrad.tensor import core
from fastgrad.tensor.dispatch import bare

_OVERRIDES: dict[Any, Callable[..., Any]] = {}

# These only answer a question, and so lose nothing: the first need no values at all.
_DESCRIPTIONS = (np.shape, np.ndim, np.size, np.result_type)
_QUESTIONS = (np.allclose, np.array_equal, np.isclose, np.argsort, np.nonzero)
_WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


def override_namesakes(*modules: ModuleType) -> None:
    """Make NumPy's functions, given a tensor, run the public ones of the same name here."""
    for module in modules:
        for name in getattr(module, "__all__", vars(module)):
            if not name.startswith("_") and name in vars(np):
                _OVERRIDES[getattr(np, name)] = getattr(module, name)


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    spec = inspect.getfullargspec(function)
    options = ("keepdims", "dtype", "out") if spec.varkw else ()  # Only reductions take **options.
    return frozenset((*spec.args, *spec.kwonlyargs, *options))


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a NumPy function or ufunc that was given a tensor."""
    if function is np.where and len(args) == 1:  # This form is another name for nonzero.
        function = np.nonzero
    ours = _OVERRIDES.get(function)
    if ours is not None and (not kwargs or _keywords(ours).issuperset(kwargs)):
        return ours(*args, **kwargs)
    if function in _DESCRIPTIONS and args:
        return function(*(x._array if isinstance(x, core.Tensor) else x for x in args), **kwargs)
    module = getattr(function, "__module__", None) or "numpy"
    name = f"{module}.{function.__name__}".removeprefix("numpy.")
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        name = f"{ufunc.__name__}.{function.__name__}"
    if ours is not None:
        name += f" with {', '.join(sorted(kwargs.keys() - _keywords(ours)))}="
    return _on_raw_data(function, name, args, kwargs)


def _on_raw_data(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a function that fastgrad lacks on read-only host arrays, if that loses nothing."""

    def raw(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(raw, value))
        if not isinstance(value, core.Tensor):
            return value
        if value._valid is not None or (value.requires_grad and function not in _QUESTIONS):
            raise TypeError(
                f"fastgrad has no {name}, and NumPy's would lose this tensor's gradient or mask. "
                "If that is what you want, pass tensor.detach() or masked.filled(value)."
            )
        return read_only(to_host(value._array))

    out = kwargs.get("out")
    writes_first = name.endswith(".at") or function in _WRITERS
    targets = args[:1] if writes_first else out if isinstance(out, tuple) else (out,)
    if any(isinstance(target, core.Tensor) for target in targets):
        raise TypeError(f"fastgrad has no {name}, and NumPy's cannot write to a tensor; assign.")
    return function(*raw(args), **{key: raw(value) for key, value in kwargs.items()})


def call_cupy(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one of CuPy's ufuncs on the raw data, if that loses nothing and writes to no tensor."""
    if any(isinstance(x, core.Tensor) for x in (*args[kernel.nin :], *kwargs.values())):
        raise TypeError("CuPy cannot write to a tensor; call NumPy's function with out=.")
    raw = (bare(x, "CuPy") if isinstance(x, core.Tensor) else x for x in args)
    return kernel(*raw, **kwargs)
