"""Reductions of float64 entries whose squares may leave the range."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..expression import Expr, larger, where
from .folds import Block, Reduction, State

_STEP = 2.0**600


class _Scaled(State):
    """The state of float64 entries that were multiplied by `_STEP`, 1 or `1 / _STEP`."""

    level: Expr  # 0, 1 or 2, in that order.
    inner: State

    def fields(self) -> list[Expr]:
        return [*self.inner.fields(), self.level]

    def with_fields(self, fields: Iterator[Expr]) -> "_Scaled":
        inner = self.inner.with_fields(fields)
        return _Scaled(inner.count, next(fields), inner)

    def merge(self, other: "_Scaled") -> "_Scaled":
        level = larger(self.level, other.level)
        inner = self._at(level).merge(other._at(level))
        return _Scaled(inner.count, level, inner)

    def _at(self, level: Expr) -> State:
        factor = where(level == self.level, 1.0, where(level == self.level + 1, 1 / _STEP, 0.0))
        pairs = zip(self.inner.fields(), self.inner.degrees, strict=True)
        return self.inner.with_fields(_times(field, factor, degree) for field, degree in pairs)


def _times(x: Expr, factor: Expr, power: int) -> Expr:
    return x if power == 0 else _times(x * factor, factor, power - 1)


def _scale(level: Expr) -> Expr:
    return where(level == 0, _STEP, where(level == 1, 1.0, 1 / _STEP))


@functools.cache
def in_range(reduction: Reduction) -> Reduction:
    """Return the reduction for float64 entries whose squares may leave the range of float64.

    The entries are multiplied by a power of two, which is exact, and which falls as larger ones
    come. A GPU does this as it goes, since to look at a result and try again would mean waiting.
    """
    plain: Any = reduction

    def summarize(block: Block) -> _Scaled:
        top = block.fold("max", where(block.valid, abs(block.x), 0), 0)
        level = (top >= _STEP**-0.5).astype(np.int32) + (top >= _STEP**0.5)
        inner = plain.summarize(block._replace(x=block.x * _scale(level)))
        return _Scaled(inner.count, level, inner)

    def result(state: _Scaled, ddof: Expr) -> Expr:
        return _times(plain.result(state.inner, ddof), _scale(2 - state.level), plain.degree)

    def entries(state: _Scaled, ddof: Expr, grad: Expr, x: Expr) -> Expr:
        value = plain.entries(state.inner, ddof, grad, x * _scale(state.level))
        return _times(value, _scale(2 - state.level), plain.degree)

    return Reduction(plain.name, summarize, plain.result and result, plain.entries and entries)
