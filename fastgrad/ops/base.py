"""The interface between an operation and the backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, final

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.select import select

OUT = -1
"""Stands for the result among the values that an operation saves; inputs go by position."""


class Scatterer(Protocol):
    """Some of the entries of an array."""

    def add(self, array: Array, values: Array) -> None:
        """Add `values` to those entries, in place."""

    def mark(self, mask: Array, kept: Array | None) -> None:
        """Set those entries of `mask` to True, or only the `kept` ones among them."""


@final
class Patch(NamedTuple):
    """A gradient or a mask that is zero outside `places`, and so costs only what it touches."""

    places: Scatterer
    values: Array


class MaskRule:
    """The optional part of an operation that concerns masks. Without it, masked inputs are refused.

    Forward, a mask says which entries are valid. Backward, `kept` says which outputs count.
    An entry that no kept output reads must get a gradient of exactly 0, even beside a NaN.
    """

    name: str
    vjp: Callable[..., Array | Patch]

    drops = False
    """Whether it leaves entries unread even when all of its outputs are kept, as indexing does."""

    cover: Array | None = None
    """If all it does is to mask its whole input, that mask. A leaf's gradient then gets it too."""

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        """Return the result and its mask, in place of `forward`, when some inputs have masks."""
        raise takes_no_mask(self.name)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | Patch | None:
        """Return the entries of input `index` that the `kept` outputs read. None means all.

        Like a gradient, this may be left in the shape that the input was broadcast to.
        """
        return None

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array | Patch, Array | Patch | None]:
        """Return `vjp` with exact zeros where the input is not read, and `reads`.

        `grad` holds zeros outside `kept`, which is None only if the operation `drops`. An override
        must agree with `reads`, because higher derivatives call that and not this.
        """
        part: Any = self.vjp(index, grad, shape, *saved)
        read: Any = self.reads(index, kept, shape)  # An operation with patches saves nothing.
        # A rule that saves nothing is linear, and leaves a zero as it is.
        return select(read, part) if saved and read is not None else part, read


class Op(MaskRule):
    """One call of an operation: its settings, without its array inputs.

    They never change, though `vjp` may keep for the next input what one pass found for all.
    Its rules for per-sample gradients and for higher derivatives are registered by its class, in
    the packages `per_sample` and `transforms`.
    """

    forward: Callable[..., Array]
    """`forward(*inputs)` returns new memory. An input may be a Python or NumPy scalar."""

    vjp: Callable[..., Array | Patch]
    """`vjp(index, grad, shape, *saved)` is the gradient of input `index`, which has that `shape`.

    It may be left in the shape that the input was broadcast to, and in any float dtype; the engine
    sums and casts. It is written in NumPy calls, which serve CuPy as well.
    """

    def saves(self, index: int) -> tuple[int, ...]:
        """Return which inputs, or `OUT`, the gradient of input `index` needs as `saved`."""
        return ()

    # Hints that make the engine quicker. "Small" is up to `SMALL` entries.

    small_forward: Callable[..., Array] | None = None
    """What `forward` comes to for small inputs."""

    small_rules: Sequence[Callable[..., Array]] = ()
    """What `vjp` comes to, as `small_rules[index](grad, *saved)`, for a small `grad` on the host
    that is wider than float16."""

    fresh = False
    """Whether `vjp` always returns new memory, even where that looks like a view."""

    consumes_grad = False
    """Whether `vjp` writes into `grad`, which then has the strides of the result."""


class Opaque(Op):
    """A user's operation, for which it is unknown which outputs depend on which input entries."""

    batched: tuple[int, ...] = ()
    """The inputs that the user says have a row for each row of the result, which alone reads it."""


@functools.singledispatch
def bind(x: Any, op: Op, *others: Any) -> Any:
    """Apply `op` inside a gradient rule: to arrays, or recorded, to tensors. `x` is input 0."""
    return op.forward(x, *others)


def is_array(x: Any) -> bool:
    """Return whether a rule was given bare values, and not a tensor or an expression."""
    return isinstance(x, library().ndarray | np.generic)


def bare(x: Any) -> Array:
    """Return the values of the array or tensor that a rule was given, as a constant."""
    return x if is_array(x) else x._array


def pull_back(
    op: Op, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
) -> tuple[Array | Patch, Array | Patch | None]:
    """Return `masked_vjp`, or if nothing is dropped, the quicker `vjp` and None."""
    if kept is None and not op.drops:
        return op.vjp(index, grad, shape, *saved), None
    return op.masked_vjp(index, grad, kept, shape, *saved)


def takes_no_mask(function: str) -> TypeError:
    """Return the error for a function that would lose a mask."""
    return TypeError(
        f"{function} does not take masked tensors or numpy.ma arrays. Choose what the hidden "
        "entries count as with filled(value), and mask the result with as_masked_tensor."
    )


def takes_no_sparse(function: str) -> TypeError:
    """Return the error for a function that the sparse layouts lack."""
    return TypeError(f"{function} does not take sparse tensors; convert with to_dense() first.")
