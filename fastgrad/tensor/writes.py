"""Assignment, in-place operators and `out=`."""

from typing import Any

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.autograd.writes import Indexer, MaskedIndexer
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import SCALAR_TYPES, to_backend, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.gate import is_numpy_ma, split_mask, view_of
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import is_all_true, negated
from fastgrad.backend.layout.memory import compact
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import as_tensor, holds_tensor
from fastgrad.tensor.layouts.lookup import at, to_dense


def write(target: Tensor, value: Any, entries: Indexer | None = None) -> None:
    """Assign `value` to all of `target`, or to those entries of it, casting as assignment does.

    Hidden places keep what they hold, since a plain tensor on the same memory may show them.
    """
    source = value if isinstance(value, Tensor) else _source(value, target.dtype)
    if target._pattern is not None:
        source = _on_pattern_of(target, source)
    elif source._pattern is not None:
        source = to_dense(source)
    shape = target._array.shape if entries is None else entries.result_shape(target._array)
    values, valid = source._array, target._valid
    if values.shape != shape:
        values = _without_extra_axes(values, shape)
    if valid is not None and entries is not None:
        valid = entries.forward(valid)
    if source._valid is not None:
        known = source._valid.reshape(values.shape)
        if source._valid is not valid and 0 not in shape:
            _require_known(known, valid)
        if values.dtype != target.dtype:  # Casting a hidden value could warn.
            values = select(known, values)
    if valid is not None and not is_all_true(valid):
        entries = MaskedIndexer(valid, entries)
    target._write(values.astype(target.dtype, copy=False), source, entries)


def _source(value: Any, dtype: np.dtype[Any]) -> Tensor:
    if isinstance(value, np.generic) and type(value) in SCALAR_TYPES:
        value = value.item()  # Unlike an array, a number that does not fit is refused.
    if isinstance(value, bool | int | float | list | tuple) and not holds_tensor(value):
        value = value if split_mask(value)[1] is not None else to_backend(value, dtype)
    return as_tensor(value)


def _without_extra_axes(values: Array, shape: Shape) -> Array:
    """Return `values` without extra leading axes, if they then broadcast to `shape`."""
    extra = max(values.ndim - len(shape), 0)
    if set(values.shape[:extra]) - {1} or not broadcasts(values.shape[extra:], shape):
        raise _does_not_fit(values.shape, shape)
    return values.reshape(values.shape[extra:])


def _does_not_fit(values: Shape, target: Shape) -> ValueError:
    return ValueError(f"could not broadcast values of shape {values} into {target}.")


def _require_known(known: Array | None, needed: Array | None) -> None:
    if known is None or is_all_true(known):
        return
    unknown = compact(negated(known))
    # A write must be refused before it starts, so this is not deferred with `checks.require`.
    if (unknown if needed is None else unknown & compact(needed)).any():
        raise ValueError(
            "The source is hidden where the target is valid, and a tensor's mask never changes. "
            "Build a new tensor with where(condition, a, b), or assign the source's filled(value)."
        )


def _on_pattern_of(target: Tensor, source: Tensor) -> Tensor:
    """Return the values for a sparse target's stored entries, if no others would change."""
    assert target._pattern is not None
    if not broadcasts(source.shape, target.shape):
        raise _does_not_fit(source.shape, target.shape)
    listed = at(source, target._pattern)
    if target._valid is None and source.size:
        if source._valid is not None:
            _require_known(to_dense(source)._valid, None)
        needs, found = source, listed
        if source.requires_grad and mode.recording:  # A zero needs a place too, for its gradient.
            needs = source._sibling(np.ones_like(source._array))
            found = at(needs, target._pattern)
        everywhere = int(np.count_nonzero(needs._array)) * (target.size // source.size)
        stored = np.count_nonzero(np.broadcast_to(found._array, target._array.shape))
        if everywhere != stored:
            raise ValueError(
                "This write would put values, or tracked zeros, where the sparse target stores "
                "none, and a pattern never changes. Assign to a new name, or use to_dense()."
            )
    return listed


def write_out(result: Tensor, out: Any, *, broadcast: bool = False) -> Tensor:
    """Return `result`, or write it to `out` and return that."""
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if out is None:
        return result
    target = out if isinstance(out, Tensor) else view_of(out)
    if target is None:
        raise TypeError(f"out must be a tensor or an array, not {type(out).__name__}.")
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"Cannot cast a result of dtype {result.dtype} to {target.dtype} in place; "
            "assign it to a new name, or convert one side with astype."
        )
    if result.shape != target.shape and not (broadcast and broadcasts(result.shape, target.shape)):
        raise ValueError(f"A result of shape {result.shape} does not fit into {target.shape}.")
    if isinstance(target, Tensor):
        write(target, result)
    elif result.requires_grad or result._valid is not None or is_numpy_ma(out):
        raise TypeError(
            "Writing this result to a bare array would lose a gradient or a mask. "
            "Write `a = a + t` for `a += t`, or make the target a tensor."
        )
    else:
        target[...] = to_library(to_dense(result)._array, library_of(target))
    return out
