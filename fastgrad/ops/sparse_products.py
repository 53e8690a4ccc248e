"""Matrix products with a sparse factor, or a sparse result."""

from fastgrad.backend import Array, Shape
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.layout.masks import any_along, any_to, broadcast_mask, is_all_true, mask_and
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.products import sampled_product, sparse_product
from fastgrad.ops.multilinear import Product


def as_rows(x: Array, groups: Partition) -> Array:
    return x.reshape(groups.count, x.shape[-1])


def _rows_reached(groups: Partition, entries: Array | None, shape: Shape) -> Array:
    """Return, in `shape`, the rows whose groups hold one of these entries, or any entry at all."""
    if entries is None or is_all_true(entries):
        reached = groups.is_occupied
    else:
        reached = LabelGroups(groups).reduce("any", entries).values
    return broadcast_mask(reached.reshape(*shape[:-1], 1), shape)


def _entries_reached(groups: Partition, mask: Array | None) -> Array | None:
    """Return the entries whose group's row of `mask` holds anywhere."""
    if mask is None:
        return None
    return LabelGroups(groups).spread(any_along(mask, (mask.ndim - 1,)))


class SparseProduct(Product):
    """Sparse @ dense: for each entry, `out[target] += value * dense[source]`, in `shape`."""

    name = "a product with a sparse tensor"
    drops = fresh = True

    def __init__(self, targets: Partition, sources: Partition, shape: Shape) -> None:
        self.targets, self.sources, self.shape = targets, sources, shape

    def forward(self, values: Array, dense: Array) -> Array:
        rows = as_rows(dense, self.sources)
        return sparse_product(values, self.targets, rows, self.sources).reshape(self.shape)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def vjp(self, index: int, grad: Array, shape: Shape, other: Array) -> Array:
        grad = as_rows(grad, self.targets)
        if index == 0:
            return sampled_product(grad, self.targets, as_rows(other, self.sources), self.sources)
        return sparse_product(other, self.sources, grad, self.targets).reshape(shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        entries = _entries_reached(self.targets, kept)
        if index == 0:
            return entries
        columns = None if kept is None else any_to(any_to(kept, shape[-1:]), shape)
        return mask_and(_rows_reached(self.sources, entries, shape), columns)

    def reached(self, entries: Array | None) -> Array:
        """Return the results to which one of these entries adds."""
        return _rows_reached(self.targets, entries, self.shape)

    def paired(self, index: int, other: Array | None, shape: Shape) -> Array | None:
        if index == 0:
            return _entries_reached(self.sources, other)
        return _rows_reached(self.sources, other, shape)


class SampledProduct(Product):
    """For each entry, the dot product of its row of input 0 and its row of input 1."""

    name = "masked_matmul"
    drops = fresh = True

    def __init__(self, rows: Partition, columns: Partition) -> None:
        self.sides = rows, columns

    def forward(self, left: Array, right: Array) -> Array:
        rows, columns = self.sides
        return sampled_product(as_rows(left, rows), rows, as_rows(right, columns), columns)

    def saves(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def vjp(self, index: int, grad: Array, shape: Shape, other: Array) -> Array:
        own, others = self.sides[index], self.sides[1 - index]
        return sparse_product(grad, own, as_rows(other, others), others).reshape(shape)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return _rows_reached(self.sides[index], kept, shape)
