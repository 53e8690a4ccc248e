"""What a call's arguments are to a recording: its inputs, and a key made of all the rest."""

import enum
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.tracing import Unrecordable
from fastgrad.backend.layout.masks import is_all_true
from fastgrad.jit.templates import is_named_tuple, leaves
from fastgrad.tensor.core import CLASSES, Tensor

_VALUES = frozenset({int, bool, str, bytes, type(None), type(...), range})
_FLOATS = frozenset({float, np.float16, np.float32, np.float64})
_ARRAYS = np.ndarray, np.memmap


class Same:
    """Part of a key that is equal only for the very same object."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def key_and_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """Return what picks a call's recording, and the values that the replay is given."""
    key: list[Any] = [mode.recording, mode.differentiating, mode.drops_out, not mode.intersecting]
    key += np.geterr().values()
    inputs: list[Any] = []
    _describe(args, key, inputs)
    if kwargs:
        _describe([kwargs], key, inputs)
    if len(first := dict.fromkeys(map(id, inputs))) < len(inputs):  # Some are the same object.
        key += map(dict(zip(first, itertools.count(), strict=False)).get, map(id, inputs))
    return tuple(key), inputs


def objects_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that are neither inputs nor plain values, each under some name."""
    found = {}
    for name, argument in (*enumerate(args), *kwargs.items()):
        for i, leaf in enumerate(leaves(argument)):
            if not is_input(leaf) and type(leaf) not in _VALUES:
                found[f"args[{name!r}]" + ("" if leaf is argument else f"[{i}]")] = leaf
    return found


def is_input(value: Any) -> bool:
    """Return whether each call may bring other values in this one's place."""
    if isinstance(value, Tensor):
        has_gradient = value._is_tracked() or value._grad_holder()._grad is not None
        return not has_gradient and type(value) in CLASSES.values()
    return type(value) in _ARRAYS or type(value) in _FLOATS or on_device(value)


def _describe(values: Sequence[Any], key: list[Any], inputs: list[Any]) -> None:
    """Add what picks a recording to `key`, and the inputs to `inputs`, in `mapped`'s order."""
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            key += value.shape, value.strides, value.dtype
            inputs.append(value)
        elif kind in _FLOATS:
            key.append(kind)
            inputs.append(np.array(value))
        elif kind in _VALUES:
            key += kind, value
        elif kind is dict:
            key += kind, tuple(value), tuple(map(type, value))
            _describe(tuple(value.values()), key, inputs)
        elif kind is tuple or kind is list or is_named_tuple(value):
            key += kind, len(value)
            _describe(value, key, inputs)
        elif not is_input(value):
            if isinstance(value, Tensor) and not value._family_base().is_leaf:
                raise Unrecordable("an argument has a history, which must stay differentiable")
            is_value = isinstance(value, np.dtype | np.integer | np.bool_ | enum.Enum)
            key += (kind, value) if is_value else (Same(value),)
        elif isinstance(value, Tensor):
            describe_tensor(value, key, inputs)
        else:
            key += str(value.device), value.shape, value.strides, value.dtype
            inputs.append(np.asarray(value) if kind is np.memmap else value)


def describe_tensor(tensor: Tensor, key: list[Any], inputs: list[Any]) -> None:
    """Add an untracked tensor to a key and to the inputs: itself, its array and its mask."""
    array, valid = tensor._array, tensor._valid
    key += type(tensor), array.shape, array.strides, array.dtype, tensor._read_only
    inputs += tensor, array, valid
    if valid is not None:
        key += valid.strides, is_all_true(valid)
    if tensor._pattern is not None:
        key += Same(tensor._pattern), tensor._layout
