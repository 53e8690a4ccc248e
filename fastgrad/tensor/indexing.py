"""`tensor[key]` and `tensor[key] = value`."""

import operator
import sys
from typing import Any

import numpy as np

from fastgrad.autograd.regions import Region
from fastgrad.backend.device.arrays import as_array
from fastgrad.backend.device.gate import is_numpy_ma, split_mask
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.indexing import Selection
from fastgrad.tensor.callers import is_shuffling
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, recorded, view
from fastgrad.tensor.layouts.indexing import indexed
from fastgrad.tensor.shapes import copy
from fastgrad.tensor.writes import write

_BASIC = frozenset({int, slice, type(None), type(...)})


def getitem(tensor: Any, key: Any) -> Tensor:
    key, basic = ((key,), True) if type(key) in _BASIC else parsed_key(key)
    if tensor._pattern is not None:
        return indexed(tensor, key, basic)
    if not basic:
        return apply(Selection(key, tensor.shape), tensor)
    if Ellipsis in key:
        return view(tensor, operator.itemgetter(key))
    picked = (pick := operator.itemgetter((*key, ...)))(tensor._array)
    if tensor._valid is not None or not (picked.ndim or tensor._base is None):
        result = view(tensor, pick)
        return result if picked.ndim else copy(result)
    if picked.ndim:
        (result := wrap(picked))._become_view_of(tensor)
        return result
    # Where NumPy gives a scalar, which shares no memory, give a copy.
    return recorded(Region(picked, tensor._array), (tensor,), picked.copy())


def setitem(tensor: Any, key: Any, value: Any) -> None:
    is_view = type(key) is int and isinstance(value, Tensor) and value._base is not None
    if is_view and value._base is tensor._family_base() and is_shuffling(sys._getframe(1)):
        raise TypeError(
            "shuffle swaps views of a tensor's rows, which would repeat some and lose others. "
            "Write `t = t[rng.permutation(len(t))]`."
        )
    key, basic = ((key,), True) if type(key) in _BASIC else parsed_key(key)
    if tensor._pattern is not None:
        raise takes_no_sparse("Assignment by index")
    target = tensor
    if basic:
        target = view(tensor, operator.itemgetter(key if Ellipsis in key else (*key, ...)))
    entries = None if basic else Selection(key, tensor.shape, for_writing=True)
    if (valid := target._valid) is not None:
        shape = valid.shape if entries is None else entries.result_shape(valid)
        if not shape and not (valid if entries is None else entries.forward(valid)):
            raise ValueError(
                "This entry is hidden, and a tensor's mask never changes. Build a tensor in which "
                "it is valid with where(condition, value, tensor)."
            )
    write(target, value, entries)


def parsed_key(key: Any) -> tuple[tuple[Any, ...], bool]:
    """Return `key` as a tuple, and whether it is basic. If not, its integers become 0-d arrays."""
    parts = key if isinstance(key, tuple) else (key,)
    if _BASIC.issuperset(map(type, parts)):
        return parts, True
    parts = tuple(map(_part, parts))
    if _BASIC.issuperset(map(type, parts)):
        return parts, True
    return tuple(np.asarray(part) if type(part) is int else part for part in parts), False


def _part(part: Any) -> Any:
    if isinstance(part, Tensor):
        if part._valid is not None:
            raise TypeError(
                "A masked tensor cannot be an index; use its filled(False) or the like."
            )
        if part._pattern is not None:
            raise takes_no_sparse("An index")
        return part._array
    if type(part) in _BASIC:
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    if isinstance(part, str | bytes):
        raise IndexError("Only integers, slices, None, ... and arrays can index a tensor.")
    values, valid = split_mask(part, nan=False)
    if valid is None:
        array = as_array(values)
    elif values.dtype == bool and not is_numpy_ma(part):
        array = values & valid  # A missing value selects nothing, as in pandas.
    else:
        array = as_array(np.ma.array(values, mask=~valid))
    return array.astype(np.int64) if isinstance(part, list | tuple) and not array.size else array
