"""The memory that an optimizer's step writes, and whether another array lies in it."""

import bisect
import itertools
from collections.abc import Iterable

from fastgrad.backend import Array
from fastgrad.backend.layout.memory import overlaps, span_of


class Footprint:
    """The address ranges of some named arrays. Making one raises if any two share memory."""

    def __init__(self, arrays: Iterable[tuple[str, Array]]) -> None:
        spans = [(*span_of(array), name, array) for name, array in arrays if array.size]
        spans.sort(key=lambda span: span[0])
        reaching: list[tuple[int, str, Array]] = []
        for start, end, name, array in spans:
            reaching = [earlier for earlier in reaching if earlier[0] > start]
            for _, other_name, other in reaching:
                if overlaps(array, other):  # They may only interleave.
                    raise ValueError(
                        f"{name} shares memory with {'another ' * (name == other_name)}"
                        f"{other_name}; everything that is updated needs memory of its own."
                    )
            reaching.append((end, name, array))
        self._starts = [span[0] for span in spans]
        self._ends = list(itertools.accumulate((span[1] for span in spans), max, initial=0))

    def may_overlap(self, array: Array) -> bool:
        """Return whether the step might change `array`."""
        start, end = span_of(array)
        return self._ends[bisect.bisect_left(self._starts, end)] > start
