"""The memory that an optimizer's step writes, and whether another array lies in it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastgrad.backend import Array
from fastgrad.backend.layout.memory import Ranges, overlaps, span_of


class _Span(NamedTuple):
    """An array's bytes, or once it is folded, their remainders by a period."""

    start: int
    end: int
    steps: list[tuple[int, int]]  # The size of the stride, and its repeats, for each axis left.
    name: str
    array: Array


class Footprint(Ranges):
    """The address ranges of some named arrays. Making one raises if any two share memory."""

    def __init__(self, arrays: Iterable[tuple[str, Array]]) -> None:
        spans = [_Span(*span_of(a), _steps(a), name, a) for name, a in arrays if a.size]
        super().__init__(span[:2] for span in spans)
        for run in _runs(spans):
            for one, other in _suspects(run):
                if overlaps(one.array, other.array):
                    raise ValueError(
                        f"{other.name} shares memory with {'another ' * (one.name == other.name)}"
                        f"{one.name}; everything that is updated needs memory of its own."
                    )


def _steps(array: Array) -> list[tuple[int, int]]:
    return [(abs(s), n - 1) for n, s in zip(array.shape, array.strides, strict=True) if n > 1]


def _runs(spans: list[_Span]) -> Iterator[list[_Span]]:
    """Sort the spans, and cut them wherever none reaches the next."""
    spans, first, end = sorted(spans, key=lambda span: span.start), 0, 0
    for i, span in enumerate(spans):
        if i and span.start >= end:
            yield spans[first:i]
            first = i
        end = max(end, span.end)
    if spans:
        yield spans[first:]


def _suspects(run: list[_Span]) -> Iterator[tuple[_Span, _Span]]:
    """Yield the pairs in a run that may share memory, as opposed to interleaving.

    Arrays that share a byte also share its remainder by any period. Folding by their outer stride
    parts the columns of a matrix, with no need to compare every pair.
    """
    if len(run) == 1:
        return
    if period := math.gcd(*(max(span.steps)[0] for span in run if span.steps)):
        folded = [_folded(span, run[0].start, period) for span in run]
        if all(span.end <= period for span in folded):
            for part in _runs(folded):
                yield from _suspects(part)
            return
    yield from itertools.combinations(run, 2)


def _folded(span: _Span, origin: int, period: int) -> _Span:
    start, steps = (span.start - origin) % period, [s for s in span.steps if s[0] % period]
    end = start + sum(stride * n for stride, n in steps) + span.array.itemsize
    return _Span(start, end, steps, span.name, span.array)
