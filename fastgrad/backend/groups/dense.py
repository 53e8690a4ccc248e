"""The `Groups` interface, and its implementation for the slices of a dense array."""

import abc
import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.ranks import order_statistics
from fastgrad.backend.launch.reduce import Reduced, reduce, reduce_all, reduce_gradient
from fastgrad.backend.launch.select import select
from fastgrad.backend.launch.softmax import softmax, softmax_gradient
from fastgrad.backend.layout.memory import broadcast, inverse_order, memory_order
from fastgrad.backend.sparse.pattern import Pattern


class Groups(abc.ABC):
    """Entries divided into groups, as a matrix is into rows for `sum(axis=1)`.

    An entry counts unless `mask` hides it. Arrays are shaped either like the entries or like a
    result, which has a value for each group.
    """

    mask: Array | Hidden

    length: int
    """How many entries, hidden or absent ones too, each group has, if they are slices."""

    pattern: Pattern | None = None
    """The sparsity pattern of a result, if that is sparse."""

    def under(self, mask: Array | Hidden | None) -> Self:
        """Return the same groups with another mask."""
        other = copy.copy(self)
        other.mask = Hidden.NOTHING if mask is None else mask
        return other

    @property
    def valid(self) -> Array | None:
        """The mask, if it is an array."""
        return None if isinstance(self.mask, Hidden) else self.mask

    def filled(self, values: Array, fill: Any) -> Array:
        """Return the entries with `fill` in the hidden places: themselves, if there is no mask."""
        if self.mask is Hidden.NOTHING:
            return values
        mask = values == values if self.mask is Hidden.NAN else self.mask
        return select(mask, values, fill)

    def matches(self, values: Array, wanted: Array) -> tuple[Array, Array]:
        """Return which valid entries equal their group's `wanted`, or are NaN; and how many do."""
        found = self.filled((values == self.spread(wanted)) | (values != values), False)
        return found, self.under(None).reduce("sum", found).values

    def counts(self, values: Array) -> Array:
        """Return the number of valid entries in each group."""
        return self.reduce("any", values, count=True).counts

    @abc.abstractmethod
    def reduce(
        self, statistic: str, values: Array, fill: Any = 0, ddof: float = 0, count: bool = False
    ) -> Reduced:
        """Return each group's statistic, or `fill` if it has no more than `ddof` valid entries."""

    @abc.abstractmethod
    def reduce_gradient(self, statistic: str, values: Array, grad: Array, ddof: float) -> Array:
        """Return, in new memory, the gradient of a statistic other than the sum and the mean."""

    @abc.abstractmethod
    def softmax(self, values: Array, log: bool, fill: float) -> Array:
        """Return each group's softmax or its logarithm, and `fill` in the hidden places."""

    @abc.abstractmethod
    def softmax_gradient(self, result: Array, grad: Array, log: bool) -> Array:
        """Return, in new memory, the gradient of the values that gave this softmax."""

    @abc.abstractmethod
    def spread(self, result: Array) -> Array:
        """Give each entry its group's result."""

    @abc.abstractmethod
    def rowwise(self, function: Callable[..., Array], *entries: Any, pad: Any = 0) -> Any:
        """Apply a shape-preserving `function` to arrays that have one group in each row.

        It ignores the mask. A row shorter than others is filled up with `pad`.
        """

    @abc.abstractmethod
    def order_statistics(self, values: Array, ranks: Array) -> Array:
        """Return the entries that would stand at `ranks` if each group's valid ones were sorted.

        `ranks` is a stack of results. Each is the largest so far, or repeats an earlier one. A rank
        beyond the valid numbers gives anything.
        """


class AxisGroups(Groups):
    """The slices of a dense array over `axes`, which are sorted and not negative."""

    def __init__(
        self,
        shape: Shape,
        axes: tuple[int, ...],
        keepdims: bool = False,
        mask: Array | Hidden | None = None,
    ) -> None:
        self.shape, self.axes, self.keepdims = shape, axes, keepdims
        self.mask = Hidden.NOTHING if mask is None else mask
        self.length = math.prod([shape[axis] for axis in axes])

    def reduce(
        self, statistic: str, values: Array, fill: Any = 0, ddof: float = 0, count: bool = False
    ) -> Reduced:
        mask, axes, keepdims = self.mask, self.axes, self.keepdims
        if mask is Hidden.NOTHING and (length := self.length) > ddof:
            return Reduced(reduce_all(statistic, values, axes, keepdims, ddof), length)
        return reduce(
            statistic, values, mask, axes, keepdims=keepdims, fill=fill, ddof=ddof, count=count
        )

    def counts(self, values: Array) -> Array:
        if self.mask is Hidden.NAN:
            return super().counts(values)
        every = np.broadcast_to(library_of(values).ones((), bool), self.shape)
        valid = every if self.valid is None else self.valid
        return reduce_all("sum", valid, self.axes, self.keepdims)

    def reduce_gradient(self, statistic: str, values: Array, grad: Array, ddof: float) -> Array:
        return reduce_gradient(statistic, values, self.mask, self.axes, grad, ddof)

    def softmax(self, values: Array, log: bool, fill: float) -> Array:
        return softmax(values, self.mask, self.axes, log=log, fill=fill)

    def softmax_gradient(self, result: Array, grad: Array, log: bool) -> Array:
        return softmax_gradient(result, self.mask, self.axes, grad, log=log)

    def spread(self, result: Array) -> Array:
        aligned = [1 if axis in self.axes else n for axis, n in enumerate(self.shape)]
        return broadcast(result.reshape(aligned), self.shape)

    def rowwise(self, function: Callable[..., Array], *entries: Any, pad: Any = 0) -> Any:
        order = [*self._kept(), *self.axes]
        rows = function(*map(self._as_rows, entries))
        return rows.reshape([self.shape[axis] for axis in order]).transpose(inverse_order(order))

    def order_statistics(self, values: Array, ranks: Array) -> Array:
        order = [*memory_order(values.strides, self.axes), *self._kept()]
        mask = self.mask if isinstance(self.mask, Hidden) else self.mask.transpose(order)
        return order_statistics(values.transpose(order), mask, len(self.axes), None, ranks)

    def _kept(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.axes]

    def _as_rows(self, values: Array) -> Array:
        kept = self._kept()
        lengths = (*(self.shape[axis] for axis in kept), self.length)
        return values.transpose([*kept, *self.axes]).reshape(lengths)
