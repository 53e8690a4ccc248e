"""What an operation tells the engine."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from fastgrad.backend import Array
from fastgrad.backend.memory import Shape

OUT = -1
"""Stands for the result among the values that an operation saves; inputs go by position."""


class Places(Protocol):
    """Some of the entries of an array."""

    def add(self, array: Array, values: Array) -> None:
        """Add `values` to those entries, in place."""


class Patch(NamedTuple):
    """A gradient that is zero outside `places`, and so costs only what it touches."""

    places: Places
    values: Array


class Op:
    """One call of an operation, less its array inputs."""

    name: str

    forward: Callable[..., Array]
    """`forward(*inputs)` returns new memory. An input may be a Python or NumPy scalar."""

    gradient: Callable[..., Array | Patch]
    """`gradient(index, grad, shape, *saved)` is the gradient of input `index`, of that `shape`.

    It may be left in the shape that the input was broadcast to, and in any float dtype; the engine
    sums and casts. It is written in NumPy calls, which serve CuPy as well.
    """

    factored: tuple[int, ...] = ()
    """The inputs whose per-sample gradients, when the samples share them, come from `factors`."""

    factors: Callable[..., tuple[Array, Array]]
    """`factors(index, axis, grad, shape, *saved)` returns arrays of shapes (B, T, m) and (B, T, n).

    Sample b's gradient is `left[b].T @ right[b]`, reshaped to `shape`.
    """

    consumes_grad = False
    """Whether `gradient` writes into `grad`, which then has the strides of the result."""

    def saves(self, index: int) -> tuple[int, ...]:
        """Return which values the gradient of input `index` reads."""
        return ()

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        """Return the axis of input `index` that feeds the result's `axis`, position by position.

        None means that every position reads the whole input. Unless that input is `factored`, its
        `gradient` must then keep the result's axes.
        """
        raise no_sample_rule(self.name)


def no_sample_rule(what: str) -> NotImplementedError:
    """Return the error for a step that per-sample gradients cannot pass through."""
    return NotImplementedError(
        f"There is no per-sample gradient rule for {what}. Write that step another way, "
        "or run one backward pass for each sample."
    )


def mixes_samples(name: str) -> RuntimeError:
    """Return the error for an operation through which one sample's loss reads the others."""
    return RuntimeError(
        f"{name} mixes samples: a computed tensor is used both sample by sample and across "
        "samples. Compute each loss from its own sample alone, or detach() the shared part."
    )


def broadcast_axis(axis: int, shape: Shape, out_shape: Shape) -> int | None:
    """Return the axis of `shape` that broadcasting lines up with `axis`, unless it is stretched."""
    own = axis - (len(out_shape) - len(shape))
    return own if own >= 0 and shape[own] == out_shape[axis] else None
