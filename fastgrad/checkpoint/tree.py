"""Nested state as JSON that refers to flat arrays by name. docs/checkpoints.md has the format."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend.device.arrays import as_array, to_backend, to_host
from fastgrad.backend.device.gate import detached, split_mask
from fastgrad.checkpoint.container import METADATA, Arrays, Unreadable, storable
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.masked import MaskedTensor, masked_tensor
from fastgrad.tensor.sparse.creation import sparse_coo_tensor, sparse_csr_tensor

MAX_DEPTH = 64

_PLAIN = (type(None), bool, int, float, str)
# For each sparse layout: its constructor, and the methods that give that its leading arguments.
_SPARSE: dict[str, tuple[Any, tuple[str, ...]]] = {
    "sparse_coo": (sparse_coo_tensor, ("indices",)),
    "sparse_csr": (sparse_csr_tensor, ("crow_indices", "col_indices")),
}

Path = tuple[Any, ...]


def encode(value: Any, arrays: Arrays, path: Path = ()) -> Any:
    """Return the JSON for `value`, and add the arrays that it names to `arrays`."""
    if type(value) in _PLAIN:
        is_special = isinstance(value, float) and not math.isfinite(value)
        return {"float": repr(value)} if is_special else value
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, Mapping | list | tuple) and len(path) == MAX_DEPTH:
        raise ValueError(f"The state is nested over {MAX_DEPTH} deep, or contains itself.")
    if isinstance(value, Mapping):
        if odd := [key for key in value if type(key) not in (str, int)]:
            raise TypeError(f"{_named(path)} has the key {odd[0]!r}; keys must be str or int.")
        return {"dict": [[key, encode(item, arrays, (*path, key))] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [encode(item, arrays, (*path, i)) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Tensor):
        node, parts = _tensor_parts(value)
    else:
        node, parts = _array_parts(value, path)
    for part, array in parts.items():
        name = ".".join(map(str, path if part == "values" else (*path, part)))
        while name in arrays or name == METADATA:
            name += "'"
        node[part], arrays[name] = name, storable(array)
    return node


def _named(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def _array_parts(value: Any, path: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        if not isinstance(value, np.generic | np.ndarray) and not hasattr(value, "__dlpack__"):
            raise TypeError("Save tensors, arrays and plain values, such as a state_dict().")
        data, mask = split_mask(detached(value))
        values = to_host(as_array(data))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = type(value).__name__
        raise TypeError(f"{_named(path)}, a {kind}, cannot be saved. {error}") from None
    kind = "scalar" if isinstance(value, np.generic) else "array"
    return {"kind": kind}, _values_and_mask(values, mask)


def _tensor_parts(tensor: Any) -> tuple[dict[str, Any], Arrays]:
    node = {"kind": tensor.layout, "requires_grad": tensor.requires_grad and tensor.is_leaf}
    data: Any = tensor.detach()
    mask, places = None, {}
    if isinstance(tensor, MaskedTensor):
        data, mask = data.get_data(), data.get_mask()
    if tensor.layout != "strided":
        node["shape"] = list(tensor.shape)
        places = {name: getattr(data, name)().numpy() for name in _SPARSE[tensor.layout][1]}
        data, mask = data.values(), None if mask is None else mask.values()
    return node, _values_and_mask(data.numpy(), None if mask is None else mask.numpy()) | places


def _values_and_mask(values: NDArray[Any], mask: NDArray[Any] | None) -> Arrays:
    """Hidden values may be anything, other people's data included, so zeros are saved instead."""
    if mask is None:
        return {"values": values}
    return {"values": np.where(mask, values, np.zeros((), values.dtype)), "mask": mask}


def decode(node: Any, arrays: Arrays, depth: int = 0) -> Any:
    """Return the value that `node` stands for, and take its arrays out of `arrays`."""

    def items(nodes: list[Any]) -> list[Any]:
        if depth == MAX_DEPTH:
            raise Unreadable(f"its contents are nested more than {MAX_DEPTH} deep")
        return [decode(item, arrays, depth + 1) for item in nodes]

    match node:
        case None | bool() | int() | float() | str():
            return node
        case list():
            return items(node)
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"tuple": list(nodes)}:
            return tuple(items(nodes))
        case {"dict": list(pairs)} if all(map(_is_pair, pairs)):
            return dict(zip([key for key, _ in pairs], items([v for _, v in pairs]), strict=True))
        case {"kind": str(kind)}:
            try:
                return _rebuilt(kind, node, arrays)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise Unreadable(f"its contents have a malformed {kind} ({error!r})") from None
    raise Unreadable("its contents have an entry of no known kind")


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (str, int)


def _rebuilt(kind: str, node: dict[str, Any], arrays: Arrays) -> Any:
    values = as_array(arrays.pop(node["values"]))
    mask = arrays.pop(node["mask"]) if "mask" in node else None
    if mask is not None and (mask.dtype != bool or mask.shape != values.shape):
        raise ValueError("the mask does not fit the values")
    if kind == "scalar":
        return values.reshape(())[()]
    if kind == "array":
        return values if mask is None else np.ma.MaskedArray(values, ~mask)
    if kind == "strided":
        tensor = wrap(to_backend(values)) if mask is None else masked_tensor(values, mask)
    else:
        constructor, names = _SPARSE[kind]
        places = [arrays.pop(node[name]) for name in names]
        tensor = constructor(*places, values, node["shape"])
        if mask is not None:
            tensor = masked_tensor(tensor, constructor(*places, mask, node["shape"]))
    return tensor.requires_grad_(node["requires_grad"] is True)
