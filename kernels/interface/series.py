"""Kernels that give a result for each entry of a line, from the entries around it."""

from collections.abc import Sequence
from typing import Protocol

from ..formulas.sweeps import Sweep
from .arrays import Array


class SeriesKernels(Protocol):
    """A *line* runs along the middle one of three axes. All arrays are C-contiguous.

    Inputs and the mask have one shape, and `out` stacks an array of that shape for each result.
    A mask is True where valid, and None stands for all True. A window holds an entry, the `back`
    before it and the `ahead` after it, as far as they exist. Each is less than a line's length.
    """

    def rolling(
        self,
        sweep: Sweep,
        inputs: Sequence[Array],
        mask: Array | None,
        numbers: Sequence[float],
        back: int,
        ahead: int,
        out: Array,
    ) -> None:
        """Write the results of each entry's window."""

    def running(
        self,
        sweep: Sweep,
        inputs: Sequence[Array],
        mask: Array | None,
        numbers: Sequence[float],
        reverse: bool,
        out: Array,
    ) -> None:
        """Write the results of each entry and all before it, or if `reverse` all after it."""

    def rolling_median(
        self,
        x: Array,
        mask: Array | None,
        numbers: Sequence[float],
        back: int,
        ahead: int,
        out: Array,
    ) -> None:
        """Write the median of each window's valid entries, which are float32 or float64.

        `numbers` are whether NaN hides an entry, the least count, which is positive, and the fill
        for fewer. If `out` is int64, write instead how far ahead the lower and the upper middle
        entry lie, or 0 for too few. Of equal entries any may serve, and a valid NaN is both.
        """
