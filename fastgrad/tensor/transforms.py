"""Gradients of functions, rather than of tensors."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastgrad.autograd.graph import Node, tick, walk
from fastgrad.autograd.mode import mode, no_grad
from fastgrad.backend import Array
from fastgrad.backend.arrays import to_host
from fastgrad.backend.memory import Shape
from fastgrad.ops.base import Op
from fastgrad.ops.elementwise import positive
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import asarray, tensor
from fastgrad.tensor.dispatch import wrap
from fastgrad.tensor.masked import MaskedTensor

__all__ = ["check_grad", "grad", "value_and_grad"]


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Return the function that gives the gradient of scalar `f`. See `value_and_grad`."""
    both = value_and_grad(f, argnums)
    return functools.wraps(f)(lambda *args, **kwargs: both(*args, **kwargs)[1])


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return the function that gives scalar `f`'s value, and its gradient in argument `argnums`.

    That argument is an array, or tuples, lists and dicts of them; several `argnums` give a tuple.
    Results are host arrays, as `scipy.optimize` wants, unless a tracked tensor was passed. With
    `has_aux`, `f` returns `(value, aux)` and the result is `((value, aux), gradient)`. No `.grad`
    is changed.
    """

    @functools.wraps(f)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        chosen = _positions(argnums, len(args))
        # Within another `grad`, even a closure may hold that one's variable.
        as_tensors = mode.recording and mode.differentiating
        as_tensors |= any(isinstance(x, Tensor) and x.requires_grad for x in _leaves(args))
        start, outer = tick(), (mode.recording, mode.differentiating)
        mode.recording = mode.differentiating = True
        try:
            inputs = tuple(_map(_variable, args[i]) for i in chosen)
            nodes = _map(lambda x: x._node, inputs)  # `f` may write to its arguments.
            replaced = dict(zip(chosen, inputs, strict=True))
            result = f(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)
        finally:
            mode.recording, mode.differentiating = outer
        value, aux = _split(result, has_aux)

        root, wanted = value._history(), set(_leaves(nodes))
        seed = np.ones_like(value._array)
        found = walk(root, seed, wanted.__contains__, free=False, since=start) if root else {}

        def gradient(node: Node) -> Any:
            data = found[node] if node in found else node.zeros()
            return _once_differentiable(data, value) if as_tensors else to_host(data)

        gradients = _map(gradient, nodes)
        if not as_tensors:
            value, aux = _map(_to_plain, (value, aux))
        return (value, aux) if has_aux else value, gradients[0] if isinstance(
            argnums, int
        ) else gradients

    return evaluate


def check_grad(f: Callable[..., Any], *arrays: Any, rtol: float = 1e-5, atol: float = 1e-7) -> None:
    """Raise AssertionError unless the gradients of `f` match central differences in float64.

    A result that is not scalar is summed with fixed random weights. This calls `f` twice for
    each entry of `arrays`.
    """
    if not arrays:
        raise TypeError("check_grad needs the arrays at which to check f.")
    points = [np.array(array, np.float64) for array in arrays]

    def scalar(*args: Any) -> Tensor:
        result = asarray(f(*args))._zero_filled()
        weighted: Tensor = result * np.random.default_rng(0).uniform(0.5, 1.5, result.shape)
        return weighted.sum()

    @no_grad()
    def shifted(point: Array, place: Shape, step: float) -> float:
        moved = point.copy()
        moved[place] += step
        return float(scalar(*(tensor(moved if other is point else other) for other in points)))

    computed = grad(scalar, range(len(points)))(*points)
    for position, (point, gradient) in enumerate(zip(points, computed, strict=True)):
        for place in np.ndindex(point.shape):
            step = 1e-6 * max(1.0, abs(float(point[place])))
            above, below = shifted(point, place, step), shifted(point, place, -step)
            estimate = (above - below) / (2 * step)
            rounding = 4 * np.spacing(abs(above)) / step
            if not abs(gradient[place] - estimate) <= atol + rtol * abs(estimate) + rounding:
                raise AssertionError(
                    f"The gradient of argument {position} at {place} is {gradient[place]}, "
                    f"but finite differences give {estimate}."
                )


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    numbers = [argnums] if isinstance(argnums, int | np.integer) else list(argnums)
    if not all(-count <= i < count for i in numbers):
        raise TypeError(f"argnums is {argnums}, but {count} positional arguments were given.")
    if len({i % count for i in numbers}) < len(numbers):
        raise ValueError(f"argnums {argnums} names an argument twice.")
    return [i % count for i in numbers]


def _variable(value: Any) -> Tensor:
    """Return a tracked copy that is no leaf, so that `f` may write to it."""
    source = asarray(value)
    data = source._array.astype(source.dtype if source.dtype.kind == "f" else np.float64, "K")
    variable, parent = source._sibling(data), source._enter()
    variable._node = Node(variable, data, positive, [] if parent is None else [(0, parent, ())])
    return variable


def _split(result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux, f must return a pair (value, aux).")
    value, aux = result if has_aux else (result, None)
    if (
        value is None
        or isinstance(value, tuple | list | dict)
        or (value := asarray(value)).size != 1
    ):
        got = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"f must return a scalar, but returned {got}; sum it, or set has_aux.")
    return value, aux


def _to_plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    with no_grad():
        if isinstance(value, MaskedTensor) and value.size != 1:
            return value.to_numpy_ma()
        return np.array(value._values())[()]


class _Undifferentiable(Op):
    name = "grad"

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        raise NotImplementedError(
            "The result of grad cannot be differentiated again; detach() makes it a constant."
        )


def _once_differentiable(data: Array, value: Tensor) -> Tensor:
    """Wrap a gradient so that a second derivative raises, where a constant would give zero."""
    result = wrap(data)
    if mode.recording:
        result._record(_Undifferentiable(), [value])
    return result


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything inside nested tuples, lists and dicts."""
    if isinstance(tree, dict):
        return {key: _map(function, item) for key, item in tree.items()}
    if not isinstance(tree, list | tuple):
        return function(tree)
    items = [_map(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(item)
    else:
        yield tree
