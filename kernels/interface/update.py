"""Kernels that update parameters in place, by a rule of `formulas/updates.py`."""

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..formulas.updates import UpdateRule
from .arrays import Array


class Target(NamedTuple):
    """A parameter and its state, and the layout of its gradient.

    `param` and the moments are matrices of one shape, with any strides. The moments are float64 if
    `param` is, else float32. One that is None, or left off the end, reads as zero and is not
    written. `scalar` is the state that is not per entry, such as Adam's count of steps: a
    contiguous vector of float64 (or float32 on a device), with one number or one for each row. In
    the second case the rule runs on each row separately, with that row's own `squares`.

    The gradient is a matrix with `grad_strides`, in bytes. It is dense, or else `grad[order[i]]`
    belongs to row `rows[i]`. Both of those are contiguous int64, and `rows` is sorted. A repeated
    row's gradients are added in that order, and the rows that are not named are not touched. With
    no `order`, the rows are distinct and in range, and `grad[i]` belongs to row `rows[i]`.

    A *narrow* `param` is float16 or `BFLOAT16`. It may have a float32 `remainder`, which keeps what
    rounding took off each new value and adds it to the next. That counts as zero unless
    `param + remainder` rounds to `param`.
    """

    param: Array
    moments: Sequence[Array | None]
    scalar: Array
    grad_strides: tuple[int, int]
    rows: Array | None = None
    order: Array | None = None
    remainder: Array | None = None

    @property
    def state(self) -> list[Array | None]:
        """The three moments, and the remainder."""
        return [*[*self.moments, None, None, None][:3], self.remainder]

    @property
    def grad_shape(self) -> tuple[int, int]:
        return len(self.param if self.rows is None else self.rows), self.param.shape[1]

    def grad_at(self, address: int, dtype: np.dtype[Any]) -> Array:
        """Return the gradient that lies at an address on the host."""
        layout = {"shape": self.grad_shape, "strides": self.grad_strides, "typestr": dtype.str}
        interface = {**layout, "data": (address, True), "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def state_dtype(param: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which such a parameter's steps are computed, and its moments kept."""
    return np.dtype(np.float64 if param.itemsize == 8 else np.float32)


def with_rows(targets: Sequence[Target], rows: Sequence[Array | None]) -> list[Target]:
    """Return the targets as they are once `UpdateTable.bind` has been given these rows."""
    pairs = itertools.zip_longest(targets, rows)
    return [target if own is None else target._replace(rows=own) for target, own in pairs]


class Guard(NamedTuple):
    """Checks that the GPU kernel makes before it writes, for targets that have one scalar each.

    It clears `verdicts[0]` unless `lr` is finite and at least `least_lr`, `verdicts[1]` unless all
    `rows` are in range, and `verdicts[2]` unless every scalar is valid: at least 0 if `is_count`,
    and otherwise positive and finite.
    """

    is_count: bool
    least_lr: float
    verdicts: Array  # Three booleans in pinned host memory, so that no transfer is needed.
    passed: Array  # One boolean on the device, which is set to whether they all hold.


class Update(NamedTuple):
    """One pass of a rule, which sees the gradient `scale * grad + decay * param`.

    `options` are the rule's, in the order of its keywords.

    On a device `lr` and `scale` may be float64 arrays of one element, and there may be a `gate`: a
    boolean array of one element. If it is False, nothing is written and `rows` is not used, so a
    device can refuse a step without the host. With a `guard`, its checks take the gate's place.
    """

    rule: UpdateRule
    lr: float | Array = 0.0
    options: tuple[float, ...] = ()
    decay: float = 0.0
    scale: float | Array = 1.0
    advances: bool = True  # Whether the scalar is written.
    merges_rows: bool = True  # If False, `rows` is ignored. For rules that read only the gradient.
    gate: Array | None = None
    guard: Guard | None = None


class UpdateTable(Protocol):
    """Targets laid out so that one kernel call updates them all. It is reused for every step."""

    def bind(
        self, grads: Sequence[int], rows: Sequence[Array | None] = ()
    ) -> Callable[[Update], Array]:
        """Return the function that makes a pass with the gradients at these addresses.

        The caller keeps them alive, and each one's target gives its layout. If the rule takes
        `squares`, a pass returns float64 partial sums, which add up to that of all the gradients.

        `rows`, if given, has for each target None, or new rows for one that has no `order`.
        """


class UpdateKernels(Protocol):
    def update_table(self, targets: Sequence[Target], grad_dtype: np.dtype[Any]) -> UpdateTable:
        """Return the table for these targets, which must not overlap in memory.

        All parameters have one float dtype, and lack the same moments. The gradients have that
        dtype, or float32 if it is narrow. A sparse one is never narrow, so that it can be added up.
        """
