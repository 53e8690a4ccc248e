"""From a call to a tensor: convert the operands, run the operation, and wrap its result.

An operation sees bare arrays: a tensor's values, which for a sparse one are a flat list. There are
three ways to run one. `apply` takes anything that a user may pass. `run` takes converted operands,
and propagates their masks. `evaluate` ignores masks too. All three record it for backward.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.autograd.variable import Variable
from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import SCALAR_TYPES, as_array, is_ready, plain_input, to_backend
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import (
    PLAIN_TYPES,
    is_scipy_sparse,
    require_one_order,
    scalar_data,
    split_mask,
    unlabelled,
)
from fastgrad.backend.groups.dense import Groups
from fastgrad.backend.layout import slicing
from fastgrad.backend.layout.masks import is_all_true
from fastgrad.backend.layout.memory import compact, compact_copy
from fastgrad.ops.base import Op, bind, takes_no_mask, takes_no_sparse
from fastgrad.ops.elementwise import Elementwise, where
from fastgrad.ops.movement import Stack
from fastgrad.ops.reductions import Summary
from fastgrad.tensor.core import CLASSES, Tensor, with_layout, wrap

PLAIN_TYPES.add(Tensor)

_new, _ndarray = object.__new__, np.ndarray


def operand(value: Any, *, nan: bool = True) -> Any:
    """Convert an argument to a backend array, or to a tensor if an array would lose something.

    That is so for tensors, lists that hold them, and other libraries' masked or sparse arrays.
    """
    if isinstance(value, Variable) or is_ready(value):
        return value
    if isinstance(value := scalar_data(value), Variable):
        return value
    if holds_tensor(value):
        return apply(Stack(0), *map(operand, value))
    if is_scipy_sparse(value):
        return CLASSES[False, True]._from_scipy(value)
    value, valid = split_mask(value, nan=nan)
    data = to_backend(value)
    return data if valid is None else with_layout(wrap(compact_copy(data)), to_backend(valid))


def with_gaps(value: Any) -> Any:
    """Like `operand`, but missing values are masked instead of NaN, so labels stay integers."""
    return operand(value, nan=False)


def holds_tensor(value: Any) -> bool:
    """Return whether `value` is a tensor, or nested lists with one somewhere."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Variable) or isinstance(scalar_data(value), Variable)
    return not set(map(type, value)) <= SCALAR_TYPES and any(map(holds_tensor, value))


def is_masked(value: Any) -> bool:
    """Return whether an operand has a mask."""
    return isinstance(value, Variable) and value._valid is not None


def is_sparse(value: Any) -> bool:
    """Return whether an operand has a pattern."""
    return isinstance(value, Variable) and value._pattern is not None


def are_plain(*values: Any) -> bool:
    """Return whether no operand has a mask or a pattern."""
    for value in values:
        if isinstance(value, Variable) and (value._valid is not None or value._pattern is not None):
            return False
    return True


def as_tensor(value: Any) -> Tensor:
    """Return `value` as a tensor without copying. To save it or take a view, use `own_tensor`."""
    if isinstance(value, Tensor) or isinstance(value := operand(value), Tensor):
        return value
    return wrap(value)


def own_tensor(value: Any) -> Tensor:
    """Return `value` as a tensor. A bare array is copied, as later writes to it would go unseen."""
    value = operand(value)
    return value if isinstance(value, Tensor) else wrap(compact_copy(value))


def plain_tensor(value: Any, function: str) -> Tensor:
    """Return `own_tensor(value)`, which must be strided and have no mask."""
    tensor = own_tensor(value)
    if tensor._valid is not None:
        raise takes_no_mask(function)
    if tensor._pattern is not None:
        raise takes_no_sparse(function)
    return tensor


def bare_array(value: Any, function: str) -> Array:
    """Return `value` as an array, neither copied nor moved. Raise if a gradient or mask is lost."""
    if type(value) is np.ndarray or not holds_tensor(value):
        return as_array(value)
    tensor = operand(value)
    if tensor._valid is not None or (tensor.requires_grad and mode.recording):
        raise TypeError(
            f"{function} works on plain arrays, and would lose this tensor's gradient or mask. "
            "Use the tensor's own methods, or pass its detach() or filled(value)."
        )
    return plain_tensor(tensor, function)._array


@plain_input.register(Tensor | list | tuple)
def _(data: Any, function: str) -> tuple[Array, Array | None]:
    if holds_tensor(data):
        return bare_array(data, function), None
    return plain_input.dispatch(object)(data, function)


def apply(op: Op, *operands: Any) -> Tensor:
    """Run `op` on anything that a user may pass, and record it if it should be."""
    arrays, forward = [], op.small_forward
    for value in operands:
        if isinstance(value, Variable) and value._valid is None and value._pattern is None:
            value = value._array
        elif type(value) is float or (type(value) in SCALAR_TYPES and not _is_huge(value)):
            arrays.append(value)
            continue
        elif not is_ready(value):
            return _apply_to_any(op, _converted(op, operands))
        arrays.append(value)
        if value.size > slicing.SMALL:
            forward = None
    # This is `evaluate`, spelled out for the commonest case.
    data = (forward or op.forward)(*arrays)
    new = _new(Tensor)
    new._array = data = data if type(data) is _ndarray else library().asarray(data)
    new._valid = new._pattern = new._node = new._base = None
    new._storage = new._unwatched = new._grad = None
    if mode.recording and data.dtype.kind == "f":
        new._record(op, operands)
    return new


bind.register(Tensor, lambda x, op, *others: apply(op, x, *others))


def _converted(op: Op, operands: tuple[Any, ...]) -> list[Any]:
    if isinstance(op, Elementwise):
        require_one_order(*operands)
    if sum(type(x) not in SCALAR_TYPES for x in operands) == 1:
        operands = tuple(map(unlabelled, operands))
    return [x if type(x) in SCALAR_TYPES else operand(x) for x in operands]


def _is_huge(value: Any) -> bool:
    return type(value) is int and not -(1 << 63) <= value < 1 << 64


def _apply_to_any(op: Op, operands: list[Any]) -> Tensor:
    if any(map(_is_huge, operands)):  # CuPy refuses such an integer even beside floats.
        arrays = [x for x in operands if hasattr(x, "dtype")]
        if any(x.dtype.kind == "f" for x in arrays):
            operands = [float(x) if _is_huge(x) else x for x in operands]
    for value in operands:
        if is_sparse(value):
            return value._apply(op, operands)
    if isinstance(op, Elementwise) and op.needs_equal_masks and not mode.intersecting:
        for a, b in itertools.combinations(filter(is_masked, operands), 2):
            if a.shape == b.shape:
                require_equal_masks(a._valid, b._valid)
    return run(op, *operands)


def require_equal_masks(a: Array, b: Array) -> None:
    """Raise ValueError unless two masks of one shape are equal."""
    if a is not b and not (is_all_true(a) and is_all_true(b)):
        checks.require((compact(a) == compact(b)).all(), masks_differ)


def masks_differ() -> None:
    raise ValueError(
        "Input masks must match. fg.intersect_masks(a, b) returns both under their common mask, "
        "and filled(value) removes one. Inside `with fg.intersecting_masks():` a result is valid "
        "where both operands are."
    )


def run(op: Op, *operands: Any) -> Tensor:
    """Run `op` on the values and masks of converted operands. The result is strided."""
    if not any(map(is_masked, operands)):
        return evaluate(op, *operands)
    masks = [getattr(x, "_valid", None) for x in operands]
    data, valid = op.masked(_arrays(operands), masks)
    return with_layout(recorded(op, operands, data), library().asarray(valid))


def evaluate(op: Op, *operands: Any) -> Tensor:
    """Run `op` on the values alone of converted operands. The result is strided and plain."""
    return recorded(op, operands, op.forward(*_arrays(operands)))


def _arrays(operands: tuple[Any, ...]) -> list[Array]:
    return [x._array if isinstance(x, Variable) else x for x in operands]


def recorded(op: Op, operands: tuple[Any, ...], data: Array) -> Tensor:
    """Wrap `data`, the already computed result of `op(*operands)`, and record it for backward."""
    result = wrap(library().asarray(data))
    if mode.recording and data.dtype.kind == "f":
        result._record(op, operands)
    return result


def summarized(
    name: str, groups: Groups, x: Tensor, fill: Any = 0, ddof: float = 0
) -> tuple[Summary, Tensor]:
    """Reduce each group to the statistic `name`. Return the operation and its unmasked result."""
    op, data = Summary.run(name, groups, x._array, fill, ddof)
    return op, recorded(op, (x,), data)


def zero_filled(value: Any) -> Any:
    """Return `value` with zeros in its hidden entries, for `evaluate`, which ignores masks."""
    if not is_masked(value) or is_all_true(value._valid):
        return value
    return evaluate(where, wrap(value._valid), value, value.dtype.type(0).item())


def view(tensor: Tensor, function: Callable[[Array], Array]) -> Tensor:
    """Return the view that `function` takes of a strided tensor's data, and of its mask."""
    result = wrap(function(tensor._array))
    result._become_view_of(tensor)
    return result if tensor._valid is None else with_layout(result, function(tensor._valid))


def view_through(tensor: Tensor, mask: Array | None) -> Tensor:
    """Return a plain view of all of the values, whose gradient passes only where `mask` holds."""
    result = wrap(tensor._array.view())
    result._become_view_of(tensor, mask)
    return result


def is_recorded(*values: Any) -> bool:
    """Return whether a result of these will have a gradient."""
    return mode.recording and any(isinstance(x, Tensor) and x.requires_grad for x in values)
