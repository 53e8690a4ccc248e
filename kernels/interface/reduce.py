"""Kernels that reduce groups of entries, some of which may be hidden.

The groups are the slices of a dense array, or the segments of a list such as a sparse matrix's.
"""

import enum
from typing import NamedTuple, Protocol

import numpy as np

from .arrays import Array
from .sparse import Partition


class Hidden(enum.Enum):
    """Which entries a reduction skips when it has no mask."""

    NOTHING = enum.auto()
    NAN = enum.auto()


class Slices(NamedTuple):
    """An array whose first `kept` axes list the slices, and whose other axes run through one.

    Each group has at least one axis, sorted by falling stride and merged where memory allows.
    (For argmax and argmin the second group is not sorted, as positions count in its C order.)
    `mask` has the shape of `values` and strides of its own; True means valid.
    """

    values: Array
    mask: Array | Hidden
    kept: int


class Segments(NamedTuple):
    """`values` has one row for each entry. A segment is one column of one group's rows.

    `mask` has the shape of `values`, and True means valid; it is never NAN. These arrays are
    C-contiguous, and so are the others of a call. Flat ones list the segments group by group.
    """

    values: Array
    mask: Array | Hidden
    partition: Partition


class ReduceKernels(Protocol):
    """Values may have any dtype unless a kernel says otherwise. A valid NaN propagates.

    A statistic is a name in `formulas/reducers.py`. What is said of slices holds for segments.

    An array "of entries" has the shape of `values` and strides of its own. As an output it has no
    gaps, and its axes lie in memory in the order of those of `values`, broadcast ones aside.
    """

    def reduce(
        self,
        statistic: str,
        source: Slices | Segments,
        out: Array,
        counts: Array | None,
        fill: np.generic,
        ddof: float,
    ) -> None:
        """Write each slice's statistic to flat `out`, and its number of valid entries to `counts`.

        A slice with `ddof` valid entries or fewer gets `fill`, which has the dtype of `out`. That
        is int64 for positions, for truth values, and for the sum, product and extremes of
        integers, which are exact and wrap. Otherwise it is float32 or float64, and sums are at
        least as accurate as pairwise ones. A position is that of the first valid extreme, and NaN
        is the most extreme of all. In a segment, a position is the number of a row of `values`.
        """

    def reduce_gradient(
        self, statistic: str, source: Slices | Segments, grad: Array, out: Array, ddof: float
    ) -> None:
        """Write to the entries `out` each slice's `grad` times the derivative of its statistic.

        The statistic has a `vjp`, and the values are floats. `out` has their dtype, and
        flat `grad` is float64. Hidden entries get 0, and so do slices with `ddof` valid entries or
        fewer, those whose std or norm is 0, and the -inf in a logsumexp. The entries that equal an
        extreme, or else are NaN, share its gradient equally, and the others get 0. A product's may
        have zeros.
        """

    def softmax(self, source: Slices | Segments, out: Array, log: bool, fill: float) -> None:
        """Write each slice's softmax, or its logarithm, to the entries `out`; `fill` where hidden.

        Values are floats of the dtype of `out`. A slice whose largest one is not finite gets NaN.
        """

    def softmax_gradient(
        self, source: Slices | Segments, grad: Array, out: Array, log: bool
    ) -> None:
        """Write the gradient of `softmax`, whose result `y` is the values here; 0 where hidden.

        It is `y * (g - sum(g * y))`, or for the logarithm `g - exp(y) * sum(g)`, over the valid
        entries. `grad` and `out` are entries of the values' dtype, and the mask is not NAN.
        """

    def select(self, slices: Slices, out: Array, fill: np.generic) -> None:
        """Copy the valid values to the entries `out`, and put `fill` in the other places.

        All three are unsigned integers of one size, whatever their bits mean. There is a mask, and
        a slice is the innermost axis of `out`. Values are often broadcast, as a sum's gradient is.
        """
