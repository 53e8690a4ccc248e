"""Kernels that update parameters in place, by a rule of `formulas/updates.py`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..formulas.updates import UpdateRule
from .arrays import Array


class Target(NamedTuple):
    """A parameter and its state, and the layout of its gradient.

    `param` and the moments are matrices of one shape, with any strides. The moments are float64 if
    `param` is, else float32. One that is None, or left off the end, reads as zero and is not
    written. `scalar` is a contiguous float64 vector, with one entry or one for each row. In the
    second case every row has its own coefficients and its own `squares`. On a device it may be
    float32.

    The gradient is a matrix with `grad_strides`, in bytes. It is dense, or else `grad[order[i]]`
    belongs to row `rows[i]`. Both of those are contiguous int64, and `rows` is sorted. A repeated
    row's gradients are added in that order, and the rows that are not named are not touched.

    A float16 `param` may have a float32 `remainder`, which keeps what rounding took off each new
    value and adds it to the next. One that no longer rounds away is stale, and counts as zero.
    """

    param: Array
    moments: Sequence[Array | None]
    scalar: Array
    grad_strides: tuple[int, int]
    rows: Array | None = None
    order: Array | None = None
    remainder: Array | None = None

    @property
    def grad_shape(self) -> tuple[int, int]:
        return len(self.param if self.rows is None else self.rows), self.param.shape[1]


class Guard(NamedTuple):
    """The checks that a device makes itself, before it writes anything, if each has one scalar.

    It clears `verdicts[0]` unless the rate is finite and at least `least_lr`, `verdicts[1]` unless
    all rows exist, and `verdicts[2]` unless all scalars are counts, or else positive and finite.
    """

    is_count: bool
    least_lr: float
    verdicts: Array  # Three booleans in pinned host memory, so that no transfer is needed.
    passed: Array  # One boolean on the device, which is set to whether they all hold.


class Update(NamedTuple):
    """One pass of a rule, which sees the gradient `scale * grad + decay * param`.

    `options` are the rule's, in the order of its keywords.

    On a device `lr` and `scale` may be float64 arrays of one element, and there may be a `gate`: a
    boolean array of one element, without whose True nothing is written and no row is followed.
    That is how a device refuses a step without the host. A pass with a `guard` is its own gate.
    """

    rule: UpdateRule
    lr: float | Array = 0.0
    options: tuple[float, ...] = ()
    decay: float = 0.0
    scale: float | Array = 1.0
    advances: bool = True  # Whether the scalar is written.
    merges: bool = True  # A rule that reads only the gradient can take it as given, rows aside.
    gate: Array | None = None
    guard: Guard | None = None


class UpdateTable(Protocol):
    """Targets in the form that one call serves them all in. It lasts from step to step."""

    def bind(self, grads: Sequence[Array]) -> Callable[[Update], Array]:
        """Return the function that makes a pass with these gradients, which the caller keeps alive.

        Each holds just the entries of its target's gradient, in any shape, and starts where that
        does. If the rule takes `squares`, a pass returns a float64 vector that adds up to them all.
        """


class UpdateKernels(Protocol):
    def update_table(self, targets: Sequence[Target], grad_dtype: np.dtype[Any]) -> UpdateTable:
        """Gather targets that write to separate memory.

        All parameters have one float dtype. The gradients have the same, or float32 for float16. A
        sparse gradient is never float16, so that it can be added up.
        """
