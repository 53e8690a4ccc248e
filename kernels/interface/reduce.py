"""Kernels that reduce groups of entries, some of which may be hidden.

The groups are the slices of a dense array, or the segments of a list such as a sparse matrix's.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from .arrays import Array
from .sparse import Partition


class Hidden(enum.Enum):
    """Which entries a reduction skips when it has no mask."""

    NOTHING = enum.auto()
    NAN = enum.auto()

    __hash__ = object.__hash__  # An enum's own is written in Python.


class Slices(NamedTuple):
    """An array to reduce over all but its first `kept` axes. Each index of those is one *slice*.

    There is at least one kept axis and one reduced axis. Each set is sorted by falling stride and
    merged where memory allows, but argmax and argmin keep the reduced axes in their C order.
    `mask` has the shape of `values` and strides of its own; True means valid.
    """

    values: Array
    mask: Array | Hidden
    kept: int


class Segments(NamedTuple):
    """A matrix whose rows `partition` puts in groups. A *segment* is one column of one group.

    `mask` has the shape of `values`, and True means valid; it is never `Hidden.NAN`. All arrays of
    a call are C-contiguous. Those with one number per segment are (groups, columns), flattened.
    """

    values: Array
    mask: Array | Hidden
    partition: Partition


class Columns(NamedTuple):
    """An array of shape (rows, outer, inner), whose last two indices name a column.

    It has any strides, and so has `mask`, which has its shape; True means valid.
    """

    values: Array
    mask: Array | Hidden


class Labelled(NamedTuple):
    """Segments as a user gives them, which only the host's kernels take.

    Each row has one of the contiguous `labels`, of any integer dtype, and is skipped unless that is
    in `range(count)`. A kernel may keep several states for each segment, so groups should be few.
    """

    columns: Columns
    labels: Array
    count: int  # type: ignore[assignment]


Repeat: TypeAlias = Callable[..., None]
"""Makes a kernel's call again, with nothing left to plan, on slices that lie as the first ones did.

It takes `(values, mask, grad, out, flat, counts, fill)`: `grad` and `out` are per-entry, and an
array that the kernel has no use for is None. Only each array's address counts, so its axes need not
be arranged. A backend that has no such shortcut returns None instead.
"""


class ReduceKernels(Protocol):
    """Values may have any dtype unless a kernel says otherwise. A valid NaN propagates.

    A statistic is a name in `formulas/reducers.py`. What is said of slices holds for segments.

    A *flat* array has one number per slice. A *per-entry* array has the shape of `values` and its
    own strides; as an output it has no gaps, and the axis order of `values`, broadcast axes aside.
    """

    def reduce(
        self,
        statistic: str,
        source: Slices | Segments | Labelled,
        out: Array,
        counts: Array | None,
        fill: np.generic,
        ddof: float,
    ) -> Repeat | None:
        """Write each slice's statistic to flat `out`, and its number of valid entries to `counts`.

        A slice with `ddof` valid entries or fewer gets `fill`, which has the dtype of `out`. That
        is int64 for positions, for truth values, and for the sum, product and extremes of
        integers, which are exact and wrap. Otherwise it is float32 or float64, and sums are at
        least as accurate as pairwise ones. A position is that of the first valid extreme, and NaN
        is the most extreme of all. In a segment, a position is the number of a row of `values`.
        """

    def reduce_gradient(
        self, statistic: str, source: Slices | Segments, grad: Array, out: Array, ddof: float
    ) -> Repeat | None:
        """Write each slice's `grad` times the derivative of its statistic to per-entry `out`.

        The statistic has a `vjp`. The values are floats, `out` has their dtype, and flat `grad` is
        float64. Hidden entries get 0, and so do slices with `ddof` valid entries or fewer, those
        whose std or norm is 0, and the -inf in a logsumexp. Entries that tie for a max or min, or
        are NaN, split its gradient equally. A product's gradient is right even if factors are 0.
        """

    def softmax(
        self, source: Slices | Segments, out: Array, log: bool, fill: float
    ) -> Repeat | None:
        """Write each slice's softmax, or its logarithm, to per-entry `out`; `fill` where hidden.

        Values are floats of the dtype of `out`. A slice whose largest one is not finite gets NaN.
        """

    def softmax_gradient(
        self, source: Slices | Segments, grad: Array, out: Array, log: bool
    ) -> Repeat | None:
        """Write the gradient of `softmax`, whose result `y` is the values here; 0 where hidden.

        It is `y * (g - sum(g * y))`, or for the logarithm `g - exp(y) * sum(g)`, over the valid
        entries. `grad` and `out` are per-entry, in the values' dtype. The mask is not NAN.
        """

    def order_statistics(
        self, columns: Columns, offsets: Array | None, ranks: Array, out: Array
    ) -> None:
        """Write the entries that would stand at `ranks` if each segment's valid ones were sorted.

        Int64 `offsets` cut the rows into groups, or else they are one. NaN counts as hidden, and a
        rank beyond the valid entries gives anything. Int64 `ranks` and `out` are C-contiguous
        stacks of flat arrays. A rank is its segment's largest so far, or repeats an earlier one.
        `out` is the narrowest of float32, float64, int64 and uint64 that is of the values' kind.
        """

    def select(self, slices: Slices, out: Array, fill: np.generic) -> Repeat | None:
        """Copy the valid values to per-entry `out`, and put `fill` in the other places.

        All three are unsigned integers of one size, whatever their bits mean. There is a mask, and
        a slice is the innermost axis of `out`. Values are often broadcast, as a sum's gradient is.
        """
