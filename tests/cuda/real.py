"""Reaches the real CuPy package, also while the stand-in holds its name."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

_set_aside: dict[str, ModuleType] = {}


def _take_out_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in ("cupy", "cupyx")]
    return {name: sys.modules.pop(name) for name in names}


def displace(modules: dict[str, ModuleType]) -> None:
    """Give CuPy's names to `modules`, keeping the real package within reach of `active`."""
    if not _set_aside:
        _packages()
        _set_aside.update(_take_out_modules())
    sys.modules.update(modules)


@contextlib.contextmanager
def active() -> Iterator[ModuleType]:
    """Yield the real `cupy`, with its names restored: its code imports itself as it runs."""
    if not _set_aside:
        yield _packages().cupy
        return
    stand_ins = _take_out_modules()
    sys.modules.update(_set_aside)
    try:
        yield _packages().cupy
    finally:
        _set_aside.update(_take_out_modules())
        sys.modules.update(stand_ins)


@functools.cache
def _packages() -> SimpleNamespace:
    importlib.import_module("cupyx.scipy.special")
    return SimpleNamespace(cupy=sys.modules["cupy"], cupyx=sys.modules["cupyx"])


def find(path: str) -> Any:
    """The real object at a dotted path such as "cupy.add.at", or None."""
    try:
        return functools.reduce(getattr, path.split("."), _packages())
    except AttributeError:
        return None


@functools.cache
def signature(path: str) -> inspect.Signature:
    """The parameters of a real function, class or method, `self` included."""
    target = find(path)
    if target is None:
        raise AttributeError(f"CuPy has no {path}")
    with contextlib.suppress(ValueError):
        return inspect.signature(target)
    # Compiled functions give their signature only as the first line of their docstring.
    declared = re.match(r"[\w.]+\((.*)\)", target.__doc__)[1]
    without_c_types = re.sub(r"\w+ (?=\w)", "", declared).replace("\\", "")
    return inspect.signature(eval(f"lambda {without_c_types}: None"))
