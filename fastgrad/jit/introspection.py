"""Reads classes, instances and closures without running any of the user's code."""

import gc
import threading
import types
from collections.abc import Iterable
from functools import partial
from typing import Any, Generic

from fastgrad.jit.snapshot import MISSING

# These read a class through `type`'s own descriptors, which a metaclass cannot intercept.
mro = vars(type)["__mro__"].__get__


def class_dict(cls: Any) -> dict[str, Any]:
    return gc.get_referents(vars(type)["__dict__"].__get__(cls))[0]


def class_attribute(cls: Any, name: str) -> Any:
    return next((space[name] for space in map(class_dict, mro(cls)) if name in space), None)


def class_name(cls: Any) -> str:
    module = vars(type)["__module__"].__get__(cls)
    return f"{module if type(module) is str else ''}.{vars(type)['__name__'].__get__(cls)}"


def is_native(cls: Any) -> bool:
    """Return whether `cls` is written in C, so that it may hold state outside of attributes."""
    heap, immutable, no_instances = 1 << 9, 1 << 8, 1 << 7
    flags = vars(type)["__flags__"].__get__(cls) & (heap | immutable | no_instances)
    own_new = type(class_dict(cls).get("__new__")) is types.BuiltinFunctionType
    return (flags != heap or own_new) and cls is not Generic  # Generic holds nothing.


def dict_getter(value: Any) -> Any:
    """Return the call that gives the `__dict__` of `value`, or None if it has none."""
    if issubclass(type(value), threading.local):
        return partial(threading.local.__getattribute__, value, "__dict__")
    for space in map(class_dict, mro(type(value))):
        kind: type = type(space.get("__dict__"))
        if kind is types.GetSetDescriptorType or kind is types.MemberDescriptorType:
            return partial(space["__dict__"].__get__, value)
    return None


def accessors(owner: Any, name: str) -> list[Any]:
    return [partial(function, owner, name) for function in (getattr, setattr, delattr)]


def cells_of(function: Any) -> Iterable[tuple[str, Any]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def cell_value(cell: Any) -> Any:
    return next(iter(gc.get_referents(cell)), MISSING)
