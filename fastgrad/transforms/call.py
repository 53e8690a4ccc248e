"""A call of the function that is being differentiated: its arguments, passes and results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fastgrad.autograd.graph import nodes_between, walk
from fastgrad.autograd.mode import mode, no_grad, switched
from fastgrad.autograd.node import Node, tick
from fastgrad.backend import Array
from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.gate import unlabelled
from fastgrad.ops.ufuncs import positive
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import as_tensor
from fastgrad.tensor.masked import MaskedTensor
from fastgrad.transforms.linearize import Linearization
from fastgrad.transforms.traced import traced_walk
from fastgrad.transforms.trees import tree_leaves, tree_map

Argnums: TypeAlias = int | Sequence[int]


class Call:
    """One call of `f`, on tracked copies of the arguments `argnums`.

    `nodes` maps each of those copies, in the order of `tree_leaves`, to its node before the call.
    """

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
            self.nodes = {x: x._node for x in tree_leaves(self._inputs)}
            self.result = f(*args, **kwargs)

    def gradients(
        self, value: Tensor, seed: Array, kept: Array | None = None
    ) -> dict[Tensor, Tensor]:
        """Backpropagate `seed` from `value` (only its `kept` entries) to each of the inputs."""
        found: dict[Node, Any] = {}
        wanted, is_tracked = set(self.nodes.values()), value._is_tracked()
        if is_tracked and self.gives_tensors and mode.recording:
            with switched(recording=True, differentiating=True):
                start = value._seeded(seed, kept)
                traced = traced_walk(*start, wanted, nodes_between(start[0], wanted, self._start))
                found = {node: grad.copy() for node, grad in traced.items()}
        elif is_tracked:
            start = value._seeded(seed, kept)
            found = walk(*start, wanted.__contains__, free=False, since=self._start, owned=True)
        grads = {}
        for x, node in self.nodes.items():
            grad = found[node] if node in found else node.zeros()
            grads[x] = grad = grad if isinstance(grad, Tensor) else wrap(grad)
            if x._pattern is not None:
                with_layout(grad, None, x._pattern, x.layout)
        return grads

    def linearized(self, results: Sequence[Tensor]) -> Linearization:
        """Return the function from the tangents of `nodes` to those of these results."""
        recording = self.gives_tensors and mode.recording
        return Linearization(results, set(self.nodes.values()), self._start, recording)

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


def _to_host(gradient: Any) -> Any:
    return to_host(gradient._array) if gradient._pattern is None else gradient.to_scipy()


def to_plain(value: Any) -> Any:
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
