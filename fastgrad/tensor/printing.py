"""Tensors as text, in NumPy's style."""

from typing import Any

import numpy as np

from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.tracing import recording
from fastgrad.tensor.core import Tensor

_IMPLIED_DTYPES = (bool, np.int64, np.float64)


def to_repr(tensor: Tensor) -> str:
    if tape := recording():
        return tape.text(repr, tensor)
    sparse = tensor._pattern is not None
    prefix = f"{'MaskedTensor' if tensor._valid is not None else type(tensor).__name__}("
    if sparse:
        indent = " " * len(prefix)
        indices = _entries(tensor.indices(), ", ", f"{indent}indices=")
        values = _entries(tensor, ", ", f"{indent}values=")
        shape = f"shape={tensor.shape}, layout={tensor.layout!r}"
        parts = [f"indices={indices},\n{indent}values={values},\n{indent}{shape}"]
    else:
        parts = [_entries(tensor, ", ", prefix)]
        summarised = tensor.size > np.get_printoptions()["threshold"]
        if summarised or (not tensor.size and tensor.ndim > 1):
            parts.append(f"shape={tensor.shape}")
    if tensor.dtype not in _IMPLIED_DTYPES or not tensor.size:
        parts.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        parts.append("requires_grad=True")
    return f"{prefix}{', '.join(parts)})"


def to_str(tensor: Tensor) -> str:
    if tape := recording():
        return tape.text(str, tensor)
    if not tensor.ndim:
        return to_format(tensor, "")
    return _entries(tensor, " ", "") if tensor._pattern is None else to_repr(tensor)


def to_format(tensor: Tensor, spec: str) -> str:
    if tape := recording():
        return tape.text(format, tensor, spec)
    if tensor.ndim:
        if spec:
            raise TypeError(f"Only a 0-d tensor takes a format, but this has shape {tensor.shape}.")
        return to_str(tensor)
    tensor = tensor.detach().to_dense()
    if tensor._valid is not None and not to_host(tensor._valid):
        return "--"
    value = to_host(tensor._array)[()]
    return format(value, spec) if spec else str(value)


def _entries(tensor: Tensor, separator: str, prefix: str) -> str:
    values = to_host(tensor._array)
    if tensor._valid is None:
        return np.array2string(values, separator=separator, prefix=prefix)

    # NumPy lays out the positions. Only the valid entries among those shown set the format.
    positions, mask = np.arange(values.size).reshape(values.shape), to_host(tensor._valid)
    shown: list[int] = []

    def note(position: Any) -> str:
        shown.append(int(position))
        return "?"

    np.array2string(positions, formatter={"int": note})
    valid = [i for i in shown if mask.flat[i]]
    row = np.array2string(values.flat[valid], 1 << 30, separator="|", threshold=1 << 30)
    texts = dict(zip(valid, row[1:-1].split("|"), strict=False))
    width = max([2, *map(len, texts.values())])
    return np.array2string(
        positions,
        separator=separator,
        prefix=prefix,
        formatter={"int": lambda i: texts.get(int(i), "--").rjust(width)},
    )
