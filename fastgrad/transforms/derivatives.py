"""grad, jacobian and what is built on them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.mode import without_collecting
from fastgrad.backend.device.choice import library
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.creation import asarray, zeros
from fastgrad.tensor.layouts.lookup import left_out_zeros
from fastgrad.tensor.shapes import concatenate, stack
from fastgrad.transforms.call import Argnums, Call, to_plain
from fastgrad.transforms.tangents import paired_leaves, seed_for, unit_seeds
from fastgrad.transforms.trees import tree_leaves, tree_like, tree_map

__all__ = ["grad", "hessian", "hvp", "jacobian", "jvp", "value_and_grad"]


def grad(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Return the function that gives the gradient of scalar `f`. See `value_and_grad`."""
    both = value_and_grad(f, argnums)
    return functools.wraps(f)(lambda *args, **kwargs: both(*args, **kwargs)[1])


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return the function that gives scalar `f`'s value, and its gradient in argument `argnums`.

    That argument is an array, or tuples, lists and dicts of them; several `argnums` give a tuple.
    Results are host arrays, as `scipy.optimize` wants, unless a tracked tensor was passed. With
    `has_aux`, `f` returns `(value, aux)` and the result is `((value, aux), gradient)`. No `.grad`
    is changed. Calls nest, to give derivatives of any order.
    """

    def value_and_aux(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        return _split(f(*args, **kwargs), has_aux)

    @functools.wraps(f)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = Call(value_and_aux, argnums, args, kwargs)
        value, aux = call.result
        found = call.gradients(value, library().ones(value.shape, value.dtype))
        gradients = call.for_inputs(found.__getitem__)
        if not call.gives_tensors:
            value, aux = to_plain(value), tree_map(to_plain, aux) if has_aux else None
        return (value, aux) if has_aux else value, gradients

    return evaluate


def jvp(f: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Return `f(*primals)` and its derivative along `tangents`: the Jacobian times a vector.

    `primals` is a tuple or list of `f`'s arguments, or else its only one. `tangents` has the same
    nesting and shapes. The derivative has the nesting, shapes, masks and layouts of the value.
    An entry whose tangent is 0 adds nothing, even at an infinite slope. See `value_and_grad`.
    """
    if not isinstance(primals, tuple | list):
        primals, tangents = (primals,), (tangents,)
    directions = paired_leaves(primals, tangents)

    def results(*args: Any, directions: Any) -> Any:
        return tree_map(_result, f(*args))

    # As an argument, a tracked tangent makes the call give tensors.
    call = Call(results, range(len(primals)), primals, {"directions": directions})
    pairs = zip(call.nodes.items(), directions, strict=True)
    seeds = {node: seed_for(x, direction) for (x, node), direction in pairs}
    values = tree_leaves(call.result)
    with without_collecting():
        found = call.linearized(values)(seeds)
    found = [
        with_layout(tangent, value._valid, value._pattern, value.layout)
        for value, tangent in zip(values, found, strict=True)
    ]
    both = call.result, tree_like(call.result, found)
    return both if call.gives_tensors else tree_map(to_plain, both)


def jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Return the function that gives the derivative of each entry of `f` in each of the argument.

    The result has the shape of `f`'s, followed by that of the argument. It calls `f` once, and then
    takes a pass for each input or for each output, whichever are fewer. See `value_and_grad`.
    """

    def results(*args: Any, **kwargs: Any) -> Any:
        return tree_map(lambda result: asarray(result).to_dense(), f(*args, **kwargs))

    @functools.wraps(f)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = Call(results, argnums, args, kwargs)
        values, blocks = tree_leaves(call.result), None
        if sum(x._array.size for x in call.nodes) < sum(value.size for value in values):
            with contextlib.suppress(NotImplementedError):  # A `custom_vjp` runs only in reverse.
                blocks = _by_columns(call, values)
        if blocks is None:
            blocks = [_by_rows(call, value) for value in values]
        return tree_like(call.result, [call.for_inputs(own.__getitem__) for own in blocks])

    return evaluate


def _by_rows(call: Call, value: Tensor) -> dict[Tensor, Tensor]:
    """Return the Jacobian of one result in each input, from a backward pass for each entry."""
    rows = [call.gradients(value, seed._array, kept) for seed, kept in unit_seeds(value)]
    if not rows:
        return {x: zeros(value.shape + x.shape, x.dtype) for x in call.nodes}
    return {
        x: stack([row[x].to_dense() for row in rows]).reshape(value.shape + x.shape)
        for x in call.nodes
    }


@without_collecting()
def _by_columns(call: Call, values: Sequence[Tensor]) -> list[dict[Tensor, Tensor]]:
    """Return `_by_rows` for each result, from a forward pass for each stored entry of an input."""
    forward = call.linearized(values)
    blocks: list[dict[Tensor, Tensor]] = [{} for _ in values]
    for x, node in call.nodes.items():
        columns = [forward({node: seed}) for seed in unit_seeds(x)]
        for i, value in enumerate(values):
            blocks[i][x] = _joined([column[i] for column in columns], value, x)
    return blocks


def _joined(columns: list[Tensor], value: Tensor, x: Tensor) -> Tensor:
    """Return the Jacobian that has these columns. Each stays contiguous, as that copies fastest."""
    block = stack(columns) if columns else zeros((0, *value.shape), x.dtype)
    if x._pattern is not None:  # The entries that it lacks read a column of zeros.
        places = with_layout(wrap(library().arange(len(columns)) + 1), None, x._pattern)
        block = concatenate([zeros((1, *value.shape), x.dtype), block])[places.to_dense()]
    block = block.astype(x.dtype, copy=False).reshape(x.shape + value.shape)
    return block.transpose([*range(x.ndim, block.ndim), *range(x.ndim)])


def _result(result: Any) -> Tensor:
    """Return a result as a tensor. A sparse one's copy raises if a tangent would have no place."""
    value = asarray(result)
    return value.copy() if left_out_zeros(value) else value


def hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Return the function that gives the second derivatives of scalar `f`."""
    return jacobian(grad(f, argnums), argnums)


def hvp(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function `(x, v, *args)` that gives the Hessian of `f(x, *args)` times `v`.

    It never forms the Hessian, and is what `scipy.optimize.minimize` takes as `hessp`.
    """
    first = grad(f)

    def slope(x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        if tree_map(np.shape, x) != tree_map(np.shape, v):
            raise ValueError("v must have the shape of x, and the same nesting.")
        return _inner(first(x, *args, **kwargs), v)

    return grad(slope)


def _inner(a: Any, b: Any) -> Any:
    if isinstance(a, dict | list | tuple):
        return sum(_inner(a[key], b[key]) for key in (a if isinstance(a, dict) else range(len(a))))
    return (a * b).sum()


def _split(result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux, f must return a pair (value, aux).")
    value, aux = result if has_aux else (result, None)
    if type(value) is Tensor and value._array.size == 1:
        return value, aux
    is_array = value is not None and not isinstance(value, tuple | list | dict)
    if not is_array or (value := asarray(value)).size != 1:
        got = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"f must return a scalar, but returned {got}; sum it, or set has_aux.")
    return value.to_dense(), aux
