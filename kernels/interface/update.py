"""Kernels that update parameters in place: one driver on each backend, and rules that plug into it.

A parameter comes with up to three *moments*, which have an entry for each of its own, and with a
float64 *scalar*, such as WNGrad's `b` or Adam's count of steps. A rule is three functions:

- `prepare` turns the scalar into coefficients;
- `apply` gives an entry's new value and moments, from the old ones and its gradient;
- `advance` gives the new scalar, from the old one and `S`, the sum of the gradient's squares.

`reference/update_rules.py` spells each rule out, with its moments and options.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from .arrays import Array

UpdateRule = Literal["squares", "wngrad_growth", "wngrad", "sgd", "adam", "adagrad"]


@dataclass(eq=False, slots=True)
class Job:
    """One parameter's update, all but its gradient's memory. So it can serve step after step.

    `param` and the moments are matrices of one shape, with any strides. The moments are float64 if
    `param` is, else float32. One that is None, or left off the end, reads as zero and is not
    written. `scalar` is a contiguous float64 vector, with one entry or one for each row. In the
    second case every row has its own coefficients and its own `S`. On a device it may be float32.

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
    packed: tuple[int, bytes] = (0, b"")  # For the kernels to keep their own form of this in.

    @property
    def grad_shape(self) -> tuple[int, int]:
        return len(self.param if self.rows is None else self.rows), self.param.shape[1]


class Guard(NamedTuple):
    """The checks that a device makes itself, before it writes anything, on jobs with one scalar.

    It clears `verdicts[0]` unless the rate is finite and at least `least_lr`, `verdicts[1]` unless
    all rows exist, and `verdicts[2]` unless all scalars are counts, or else positive and finite.
    """

    is_count: bool
    least_lr: float
    verdicts: Array  # Three booleans in pinned host memory, so that no transfer is needed.
    passed: Array  # One boolean on the device, which is set to whether they all hold.


class Sweep(NamedTuple):
    """One pass of a rule, which sees the gradient `scale * grad + decay * param`.

    On a device `lr` and `scale` may be float64 arrays of one element, and there may be a `gate`: a
    boolean array of one element, without whose True nothing is written and no row is followed.
    That is how a device refuses a step without the host. A sweep with a `guard` is its own gate.
    """

    rule: UpdateRule
    lr: float | Array = 0.0
    options: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    decay: float = 0.0
    scale: float | Array = 1.0
    advances: bool = True  # Whether the scalar is written.
    merges: bool = True  # A rule that reads only the gradient can take it as given, rows aside.
    gate: Array | None = None
    guard: Guard | None = None


class Batch(Protocol):
    """Jobs that are swept together."""

    def sweep(self, sweep: Sweep) -> Array:
        """Apply the rule. If it uses `S`, the float64 vector returned adds up to all the jobs'."""


class UpdateKernels(Protocol):
    def update_batch(self, jobs: Sequence[Job], grads: Sequence[Array]) -> Batch:
        """Gather jobs that write to separate memory, so that one call serves them all.

        Each array of `grads` holds just the entries of its job's gradient, in any shape, and starts
        where that does. All parameters have one float dtype, and so have all gradients: the same,
        or float32 for float16. A sparse gradient is never float16, so that it can be added up.
        Entries are computed in the moments' dtype, and the rest in float64.
        """
