"""From a call to a tensor: converting operands, running an operation, delivering its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.autograd.regions import Entries
from fastgrad.autograd.variable import Variable, blank
from fastgrad.backend import Array
from fastgrad.backend.arrays import as_array, split_mask, to_backend, to_library, view_of
from fastgrad.backend.choice import library, library_of
from fastgrad.backend.memory import Shape, compact_copy
from fastgrad.ops.base import Op
from fastgrad.ops.movement import Stack
from fastgrad.tensor import core

if TYPE_CHECKING:
    from fastgrad.tensor.core import Tensor

# Scalars stay as they are, so that Python's keep their weak type in promotion.
SCALAR_TYPES = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})


def wrap(data: Array) -> Tensor:
    """Return an untracked tensor on a backend array."""
    return blank(core.Tensor, data)


def operand(value: Any) -> Any:
    """Return `value` as a tensor if it has a history or a mask to lose, else as a backend array."""
    if isinstance(value, Variable):
        return value
    if holds_tensor(value):
        return apply(Stack(0), *map(operand, value))
    value, valid = split_mask(value)
    data = to_backend(value)
    return data if valid is None else wrap(compact_copy(data))._masked_by(to_backend(valid))


def holds_tensor(value: Any) -> bool:
    """Return whether `value` is a tensor, or nested lists with one somewhere."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Variable)
    return not set(map(type, value)) <= SCALAR_TYPES and any(map(holds_tensor, value))


def plain(value: Any, function: str) -> Tensor:
    """Return `value` as a tensor with no mask. A bare array is copied: its writes go uncounted."""
    value = operand(value)
    tensor = value if isinstance(value, core.Tensor) else wrap(compact_copy(value))
    if tensor._valid is not None:
        raise takes_no_mask(function)
    return tensor


def takes_no_mask(function: str) -> TypeError:
    """Return the error for a function that would lose a mask."""
    return TypeError(
        f"{function} does not take masked tensors or numpy.ma arrays. Choose what the hidden "
        "entries count as with filled(value), and mask the result with as_masked_tensor."
    )


def apply(op: Op, *operands: Any) -> Tensor:
    """Run `op`, and record it if it should be."""
    arrays = []
    for value in operands:
        if isinstance(value, Variable) and value._valid is None:
            arrays.append(value._array)
        elif type(value) in SCALAR_TYPES:
            arrays.append(value)
        else:
            operands, arrays = _converted(op, operands)
            break
    data = op.forward(*arrays)
    result = blank(core.Tensor, data if type(data) is np.ndarray else library().asarray(data))
    if mode.recording and data.dtype.kind == "f":
        result._record(op, operands)
    return result


def _converted(op: Op, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Array]]:
    """Return the operands as tensors, backend arrays or scalars, and then their raw data."""
    operands = tuple(x if type(x) in SCALAR_TYPES else operand(x) for x in values)
    if any(isinstance(x, Variable) and x._valid is not None for x in operands):
        raise takes_no_mask(op.name)
    return operands, [x._array if isinstance(x, Variable) else x for x in operands]


def view(tensor: Tensor, function: Callable[[Array], Array]) -> Tensor:
    """Return the view that `function` takes of a tensor's data."""
    result = wrap(function(tensor._array))
    result._become_view_of(tensor)
    return result


def write(target: Tensor, value: Any, entries: Entries | None = None) -> None:
    """Assign `value` to all of `target`, or to those entries of it, casting as assignment does."""
    if isinstance(value, np.generic) and type(value) in SCALAR_TYPES:
        value = value.item()  # Unlike an array, a number that does not fit is refused.
    if isinstance(value, bool | int | float | list | tuple) and not holds_tensor(value):
        value = value if split_mask(value)[1] is not None else to_backend(value, target.dtype)
    value = operand(value)
    source = value if isinstance(value, core.Tensor) else None
    if target._valid is not None or (source is not None and source._valid is not None):
        raise takes_no_mask("assignment")
    values = (value if source is None else source._array).astype(target.dtype, copy=False)
    shape = target.shape if entries is None else entries.result_shape(target._array)
    if values.shape != shape:
        extra = max(values.ndim - len(shape), 0)
        if set(values.shape[:extra]) - {1} or not broadcasts(values.shape[extra:], shape):
            raise ValueError(f"could not broadcast values of shape {values.shape} into {shape}.")
        values = values.reshape(values.shape[extra:])
    target._write(values, source, entries)


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Return whether `shape` stretches to exactly `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(m in (1, n) for m, n in pairs)


def deliver(result: Tensor, out: Any, *, broadcast: bool = False) -> Tensor:
    """Return `result`, or write it to `out` and return that."""
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if out is None:
        return result
    target = out if isinstance(out, core.Tensor) else view_of(out)
    if target is None:
        raise TypeError(f"out must be a tensor or an array, not {type(out).__name__}.")
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"Cannot cast a result of dtype {result.dtype} to {target.dtype} in place; "
            "assign it to a new name, or convert one side with astype."
        )
    if result.shape != target.shape and not (broadcast and broadcasts(result.shape, target.shape)):
        raise ValueError(f"A result of shape {result.shape} does not fit into {target.shape}.")
    if isinstance(target, core.Tensor):
        write(target, result)
    elif result.requires_grad or result._valid is not None or split_mask(out)[1] is not None:
        raise TypeError(
            "Writing this result to a bare array would lose a gradient or a mask. "
            "Write `a = a + t` for `a += t`, or make the target a tensor."
        )
    else:
        target[...] = to_library(result._array, library_of(target))
    return cast("Tensor", out)


def bare(value: Any, function: str) -> Array:
    """Return the input of a function on plain arrays, where it lives and without a copy."""
    if not holds_tensor(value):
        return as_array(value)
    tensor = operand(value)
    if tensor._valid is not None or (tensor.requires_grad and mode.recording):
        raise TypeError(
            f"{function} works on plain arrays, and would lose this tensor's gradient or mask. "
            "Use the tensor's own methods, or pass its detach() or filled(value)."
        )
    return tensor._array
