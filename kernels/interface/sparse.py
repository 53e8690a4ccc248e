"""Kernels over a list of entries that fall into groups, such as the rows of a sparse matrix."""

from typing import Protocol

from .arrays import Array


class Partition(Protocol):
    """Which of `count` groups, some of them empty, each entry belongs to.

    Its arrays are made on first use and then kept, so a kernel reads only those that it needs.
    """

    count: int

    is_sorted: bool
    """Whether the entries already lie group by group."""

    @property
    def labels(self) -> Array:
        """Each entry's group, as int32 or int64."""

    @property
    def sizes(self) -> Array:
        """How many entries each group has, as int64."""

    @property
    def order(self) -> Array | None:
        """The stable argsort of `labels`, as int32 or int64.

        It is None if they are sorted. Otherwise making it, or `offsets`, costs a sort.
        """

    @property
    def offsets(self) -> Array:
        """Where each group starts in that order, and where the last ends, as int64."""


class SparseKernels(Protocol):
    """Every array is C-contiguous. Work is shared out by entries, not by groups."""

    # Products, of arrays that are all float32, all float64 or all int64.

    def sampled_product(
        self, left: Array, rows: Partition, right: Array, columns: Partition, out: Array
    ) -> None:
        """`out[i] = left[rows.labels[i]] @ right[columns.labels[i]]`: a product at a few places."""

    def sparse_product(
        self, values: Array, rows: Partition, dense: Array, columns: Partition, out: Array
    ) -> None:
        """Write `S @ dense`, where S has `values[i]` at (`rows.labels[i]`, `columns.labels[i]`).

        A row of S may be empty, and entries at the same place add up.
        """

    def sum_rows(self, values: Array, labels: Array, count: int) -> tuple[Array, Array]:
        """Return the distinct `labels` in rising order, and the sum of each one's rows of `values`.

        Labels are int64, from `range(count)`, and values float32 or float64. The cost does not grow
        with `count`. The results' size depends on the labels, so this waits for a device.
        """

    # Conversions. Values are matrices of unsigned integers, whatever their bits mean; indices are
    # flat, in range, and int32 or int64; offsets are int64.

    def take(self, values: Array, indices: Array, out: Array) -> None:
        """`out[i] = values[indices[i]]`."""

    def put(self, values: Array, indices: Array, out: Array) -> None:
        """`out[indices[i]] = values[i]`. No index repeats."""

    def expand(self, offsets: Array, labels: Array) -> None:
        """`labels[offsets[g] : offsets[g + 1]] = g`."""

    def sort_labels(self, labels: Array, offsets: Array, order: Array) -> None:
        """Write the `offsets` and the `order` of the partition that has these labels."""

    def compress(self, mask: Array, offsets: Array, columns: Array) -> None:
        """`columns[:] = mask.nonzero()[1]`. `offsets` says where each row starts in `columns`."""
