"""What a backend's kernels provide, and the canonical form in which they get their arrays.

Kernels check nothing. Every array that reaches one is aligned, in native byte order, not empty,
and lives where the kernel runs; inputs do not overlap outputs.
"""

import enum
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array. The two share an interface but no type."""

Statistic: TypeAlias = Literal["sum", "mean", "var", "std", "sum_squares"]


class Hidden(enum.Enum):
    """Which entries a reduction skips when it has no mask."""

    NOTHING = enum.auto()
    NAN = enum.auto()


class Slices(NamedTuple):
    """An array whose first `kept` axes list the slices, and whose other axes run through one.

    Each group has at least one axis, sorted by falling stride and merged where memory allows.
    `mask` has the shape of `values` and strides of its own; True means valid.
    """

    values: Array
    mask: Array | Hidden
    kept: int


class Step(NamedTuple):
    """The scalars of one WNGrad update.

    `b` has shape (1,), is float32 or float64, and is updated in place. `lr` is a float or a
    float64 array of shape (1,). If `gate` is given, it is a boolean array of shape (1,), and
    nothing is written unless it holds True: that is how a device refuses without the host.
    """

    b: Array
    lr: float | Array
    epsilon: float
    gate: Array | None = None


class Kernels(Protocol):
    """Implemented by the `reference`, `cpu` and `cuda` packages.

    In the WNGrad kernels `param` and `grad` are C-contiguous floats of one dtype, except that a
    float16 `param` may have a float32 `grad`. The step is computed in at least float32; the rate
    and `S = sum(grad**2)` in float64.
    """

    def reduce(
        self,
        statistic: Statistic,
        slices: Slices,
        out: Array,
        counts: Array | None,
        fill: np.generic,
        ddof: float,
    ) -> None:
        """Write each slice's statistic to flat `out`, and its number of valid entries to `counts`.

        A slice with `ddof` valid entries or fewer gets `fill`, which has the dtype of `out`. That
        is int64 for an exact (wrapping) integer sum. Otherwise it is float32 or float64, and the
        work is done in float64, at least as accurately as by pairwise summation.
        """

    def outer(self, left: Array, right: Array, out: Array) -> None:
        """`out[b, i, j] = left[b, i] * right[b, j]`; all C-contiguous, float32 or float64 alike."""

    def wngrad(self, param: Array, grad: Array, step: Step, update: Array | None) -> None:
        """In one pass over flat arrays: `param += lr / (b + eps) * grad`, `b += S / (b + eps)`.

        `update`, of the dtype of `param`, receives what was added.
        """

    def sparse_wngrad(self, param: Array, rows: Array, grad: Array, step: Step) -> None:
        """On matrices: `param[rows[i]] += lr / (b + eps) * grad[i]` for each i, then `b += S / b`.

        `rows` is contiguous int64 and may repeat; a row gets its steps in the order given.
        """

    def paper_wngrad(self, param: Array, grad: Array, step: Step) -> None:
        """On flat arrays: `b += lr**2 * S / b`, then `param += lr / (b + eps) * grad`."""
