"""Templates: nested arguments and results, with a `Ref` in the place of each array."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import Pattern
from fastgrad.jit.steps import Ref

Builder: TypeAlias = Callable[[list[Any]], Any]
"""Makes a value from the memory of a replay."""

_NESTS = tuple, list, dict

HOLDERS = Partition, Pattern
"""The library's immutable objects that hold arrays."""


class Slot(NamedTuple):
    """Stands for one of the objects that a replay is given, or has made."""

    number: int


class Shell(NamedTuple):
    """Stands for an object of a class, by its attributes."""

    kind: type
    attributes: dict[str, Any]


def filled(kind: type, attributes: dict[str, Any]) -> Any:
    """Return the object that a shell stands for."""
    made: Any = object.__new__(kind)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def is_named_tuple(value: Any) -> bool:
    """Return whether `value` is a named tuple with no further state."""
    kind = type(value)
    return issubclass(kind, tuple) and hasattr(kind, "_make") and not hasattr(value, "__dict__")


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to all that is in nested tuples, lists and dicts, and keep the nesting."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(
            [  # Most items are leaves, for which the call is saved.
                mapped(function, x)
                if type(x) is not Ref and issubclass(type(x), _NESTS)
                else function(x)
                for x in value
            ]
        )
    if kind is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if issubclass(kind, tuple) and kind is not Ref and kind is not Slot and is_named_tuple(value):
        return type(value)._make([mapped(function, item) for item in value])
    return function(value)


def leaves(value: Any) -> list[Any]:
    """Return all that `mapped` visits."""
    found: list[Any] = []
    mapped(found.append, value)
    return found


def refs_in(template: Any) -> list[Ref]:
    """Return the views that a template names."""
    return [leaf for leaf in leaves(template) if type(leaf) is Ref]


def builder(template: Any, leaf: Callable[[Ref | Slot], Builder]) -> Builder:
    """Return the function that fills a template, given the one for each `Ref` and `Slot`."""
    kind = type(template)
    if kind is Ref or kind is Slot:
        return leaf(template)
    if kind is dict:
        named = [(key, builder(item, leaf)) for key, item in template.items()]
        return lambda memory: {key: build(memory) for key, build in named}
    if kind is not tuple and kind is not list and not is_named_tuple(template):
        return lambda memory: template
    parts = [builder(item, leaf) for item in template]
    if kind is Shell:
        return lambda memory: filled(template.kind, parts[1](memory))
    make = getattr(kind, "_make", kind)
    return lambda memory: make([build(memory) for build in parts])
