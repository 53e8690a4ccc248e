"""Filling the hidden places."""

import numpy as np

from ..interface import Array, Slices
from .dense import sweep
from .jobs import NO_COUNTS, Ends, Job

_COPY = Job("select", None, lambda _: lambda entries: entries.x, 2)


def select(slices: Slices, out: Array, fill: np.generic) -> None:
    sweep(_COPY, slices, Ends(None, NO_COUNTS, fill, 0.0), out)
