"""grad, jacobian and what is built on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fastgrad.autograd.graph import walk
from fastgrad.autograd.mode import mode, no_grad, switched
from fastgrad.autograd.node import Node, tick
from fastgrad.backend import Array
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import unlabelled
from fastgrad.ops.ufuncs import positive
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.creation import asarray, zeros
from fastgrad.tensor.dispatch import as_tensor
from fastgrad.tensor.masked import MaskedTensor
from fastgrad.tensor.shapes import stack
from fastgrad.transforms.traced import traced_walk
from fastgrad.transforms.trees import tree_leaves, tree_map

__all__ = ["grad", "hessian", "hvp", "jacobian", "value_and_grad"]

Argnums: TypeAlias = int | Sequence[int]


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

    @functools.wraps(f)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, argnums, args, kwargs)
        value, aux = _split(call.result, has_aux)
        found = call.gradients(value, library().ones(value.shape, value.dtype))
        gradients = call.for_inputs(found.__getitem__)
        if not call.gives_tensors:
            value, aux = _to_plain(value), tree_map(_to_plain, aux) if has_aux else None
        return (value, aux) if has_aux else value, gradients

    return evaluate


def jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Return the function that gives the derivative of each entry of `f`, by one pass for each.

    The result has the shape of `f`'s, followed by that of the argument. See `value_and_grad`.
    """

    @functools.wraps(f)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, argnums, args, kwargs)

        def of(result: Any) -> Any:
            value, rows = asarray(result).to_dense(), []
            for place in np.ndindex(value.shape):
                chosen = library().zeros(value.shape, bool)
                chosen[place] = True
                rows.append(call.gradients(value, chosen.astype(value.dtype), chosen))

            def block(x: Tensor) -> Tensor:
                if not rows:
                    return zeros(value.shape + x.shape, x.dtype)
                return stack([row[x].to_dense() for row in rows]).reshape(value.shape + x.shape)

            return call.for_inputs(block)

        return tree_map(of, call.result)

    return evaluate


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


class _Call:
    """One call of `f`, on tracked copies of the arguments `argnums`."""

    def __init__(
        self, f: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._several = not isinstance(argnums, int | np.integer)
        numbers = (argnums,) if isinstance(argnums, int | np.integer) else tuple(argnums)
        chosen = _positions(numbers, len(args))
        # Inside an outer `grad`, `f` may depend on the outer variable through a closure alone.
        self.gives_tensors = mode.recording and mode.differentiating
        for x in tree_leaves((*args, *kwargs.values())):
            self.gives_tensors |= isinstance(x, Tensor) and x.requires_grad
        self._start, self._inputs, args = tick(), [], list(args)
        with switched(recording=True, differentiating=True):
            for i in chosen:
                args[i] = tree_map(_variable, args[i])
                self._inputs.append(args[i])
            # `f` may write to its arguments, which changes their history.
            self._nodes = {x: x._node for x in tree_leaves(self._inputs)}
            self.result = f(*args, **kwargs)

    def gradients(
        self, value: Tensor, seed: Array, kept: Array | None = None
    ) -> dict[Tensor, Tensor]:
        """Backpropagate `seed` from `value` (only its `kept` entries) to each of the inputs."""
        found: dict[Node, Any] = {}
        wanted, is_tracked = set(self._nodes.values()), value._is_tracked()
        if is_tracked and self.gives_tensors and mode.recording:
            with switched(recording=True, differentiating=True):
                traced = traced_walk(*value._seeded(seed, kept), wanted, self._start)
                found = {node: grad.copy() for node, grad in traced.items()}
        elif is_tracked:
            start = value._seeded(seed, kept)
            found = walk(*start, wanted.__contains__, free=False, since=self._start, owned=True)
        grads = {}
        for x, node in self._nodes.items():
            grad = found[node] if node in found else node.zeros()
            grads[x] = grad = grad if isinstance(grad, Tensor) else wrap(grad)
            if x._pattern is not None:
                with_layout(grad, None, x._pattern, x.layout)
        return grads

    def for_inputs(self, function: Callable[[Tensor], Tensor]) -> Any:
        """Return `function` of each input, nested as they are, as tensors or as host arrays."""
        inputs = tuple(self._inputs) if self._several else self._inputs[0]
        results = tree_map(function, inputs)
        return results if self.gives_tensors else tree_map(_to_host, results)


@functools.lru_cache(maxsize=256)
def _positions(numbers: tuple[int, ...], count: int) -> list[int]:
    argnums = numbers[0] if len(numbers) == 1 else numbers
    if not all(-count <= i < count for i in numbers):
        raise TypeError(f"argnums is {argnums}, but {count} positional arguments were given.")
    if len({i % count for i in numbers}) < len(numbers):
        raise ValueError(f"argnums {argnums} names an argument twice.")
    return [i % count for i in numbers]


def _variable(value: Any) -> Tensor:
    """Return a tracked copy that is no leaf, so that `f` may write to it."""
    source = as_tensor(unlabelled(value))
    data = source._array.astype(source.dtype if source.dtype.kind == "f" else np.float64, "K")
    variable, parent = source._sibling(data), source._enter()
    variable._node = Node(variable, data, positive, [] if parent is None else [(0, parent, ())])
    return variable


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


def _to_host(gradient: Any) -> Any:
    return to_host(gradient._array) if gradient._pattern is None else gradient.to_scipy()


def _to_plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if type(value) is Tensor:
        return to_host(value._array).copy()[()]
    with no_grad():
        if value._pattern is not None:
            return _to_host(value)
        if isinstance(value, MaskedTensor) and (value.size != 1 or not value._valid.all()):
            return value.to_numpy_ma()[()]
        return value._values().copy()[()]
