"""What an operation tells the engine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from fastgrad.backend import Array, Shape
from fastgrad.backend.launch.select import select
from fastgrad.backend.owners import SampleIds

OUT = -1
"""Stands for the result among the values that an operation saves; inputs go by position."""


class Scatterer(Protocol):
    """Some of the entries of an array."""

    def add(self, array: Array, values: Array) -> None:
        """Add `values` to those entries, in place."""

    def mark(self, mask: Array, kept: Array | None) -> None:
        """Set those entries of `mask` to True, or only the `kept` ones among them."""


class Patch(NamedTuple):
    """A gradient or a mask that is zero outside `places`, and so costs only what it touches."""

    places: Scatterer
    values: Array


class RowPatch(NamedTuple):
    """A gradient that is zero but for some rows, which may repeat."""

    rows: Array
    values: Array


class Factors(NamedTuple):
    """A gradient as a sum of outer products, one for each cell of a grid that samples own.

    That sum has shape (stack, m, n), and holds the gradient in C order.
    """

    left: Array  # Of shape (*grid, stack, m); or integers of shape `grid`, for one-hot rows.
    right: Array  # Of shape (*grid, stack, n).
    owners: SampleIds  # Of the grid.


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

    rules: Sequence[Callable[..., Array]] = ()
    """`rules[index](grad, *saved)`, if `gradient` only calls that. The walk then saves a call."""

    linear = False
    """Whether the result is linear in each input, given the saved ones.

    That alone gives it derivatives of every order.
    """

    formula: Callable[..., Array] | None = None
    """`gradient` again, in NumPy calls that also take tensors, for an operation that is not linear.

    Without it, the operation can be differentiated only once. Most say `formula = gradient`.
    """

    consumes_grad = False
    """Whether `gradient` writes into `grad`, which then has the strides of the result."""

    fresh = False
    """Whether `gradient` always returns new memory, even where that looks like a view."""

    drops = False
    """Whether it leaves entries unread even when all of its outputs are kept."""

    needs_equal_masks = False
    """Whether masked inputs of one shape must have the same mask."""

    cover: Array | None = None
    """The mask that it puts on the whole of its input, if that is all that it does."""

    looks_up = False
    """Whether data picks what it reads, so that an entry may have one owner by mere chance."""

    opaque = False
    """Whether nothing is known of which entries meet, so that only gradients can show owners."""

    mixes = False
    """Whether no owners for input 0 means mixing samples, as an output reads its own entry too."""

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        """Return the result and its mask, in place of `forward`, when some inputs have masks."""
        raise takes_no_mask(self.name)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | Patch | None:
        """Return the entries of input `index` that the `kept` outputs read. None means all.

        Like a gradient, this may be left in the shape that the input was broadcast to.
        """
        return None

    def kept_gradient(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array | Patch, Array | Patch | None]:
        """Return the gradient, with exact zeros where it is not read, and `reads`.

        `grad` holds zeros outside `kept`, which is None only if the operation `drops`. An override
        must agree with `reads`, which is all that second derivatives ask.
        """
        part, read = self.gradient(index, grad, shape, *saved), self.reads(index, kept, shape)
        # A rule that saves nothing is linear, and leaves a zero as it is.
        return select(read, part) if saved and read is not None else part, read

    def backward(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array | Patch, Array | Patch | None]:
        """Return `kept_gradient`, or if nothing is dropped, the quicker `gradient` and None."""
        if kept is None and not self.drops:
            return self.gradient(index, grad, shape, *saved), None
        return self.kept_gradient(index, grad, kept, shape, *saved)

    def saves(self, index: int) -> tuple[int, ...]:
        """Return which values the gradient of input `index` reads."""
        return ()

    def row_gradient(self, grad: Array) -> RowPatch | None:
        """Return the gradient of its one input, a leaf, as rows if that should stay sparse."""
        return None

    # Per-sample gradients. No array in these calls is empty.

    def owners(self, index: int, owners: SampleIds, shape: Shape) -> SampleIds | None:
        """Return which sample reads each entry of input `index`, given the owners of the result.

        This may be left in the shape that the input was broadcast to. None means that samples share
        an entry, which is always safe to say: `terms` or `pointwise` then keep their gradients
        apart, or failing those, one call of `gradient` for each sample.
        """
        raise NotImplementedError(
            f"There is no per-sample gradient rule for {self.name}. Write that step another way, "
            "or run one backward pass for each sample."
        )

    def terms(
        self, index: int, owners: SampleIds, grad: Array, shape: Shape, *saved: Array
    ) -> Factors | None:
        """Return the gradient of input `index` in factors, if it has that form."""
        return None

    def kept_terms(
        self, index: int, owners: SampleIds, grad: Array, kept: Array, shape: Shape, *saved: Array
    ) -> Factors | None:
        """Return `terms`, without the NaN that outputs outside `kept` may have read."""
        return self.terms(index, owners, grad, shape, *saved)

    def pointwise(self, index: int) -> bool:
        """Return whether the gradient of input `index` has the result's shape, entry for entry."""
        return False


def takes_no_mask(function: str) -> TypeError:
    """Return the error for a function that would lose a mask."""
    return TypeError(
        f"{function} does not take masked tensors or numpy.ma arrays. Choose what the hidden "
        "entries count as with filled(value), and mask the result with as_masked_tensor."
    )


def takes_no_sparse(function: str) -> TypeError:
    """Return the error for a function that the sparse layouts lack."""
    return TypeError(f"{function} does not take sparse tensors; convert with to_dense() first.")
