"""What a row of the table is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import fastgrad as fg

BATCH = 3
MATRIX = (BATCH, 4)
CUBE = (BATCH, 3, 4)  # An axis as long as the batch catches rules that go by length.


@dataclass(frozen=True)
class Row:
    name: str  # The public function, then optionally a colon and what is special about this row.
    ours: Callable
    reference: Callable
    shapes: tuple = (MATRIX,)
    domain: tuple = (-2.0, 2.0)  # Integer bounds give integer inputs.

    def inputs(self, rng, dtype=np.float64):
        if isinstance(self.domain[0], int):
            return [rng.integers(*self.domain, shape) for shape in self.shapes]
        return [np.asarray(rng.uniform(*self.domain, shape), dtype) for shape in self.shapes]

    def __str__(self):
        return self.name


def numpy_row(name, call=None, *shapes, **options):
    """A row whose `call` is plain NumPy code, which reaches fastgrad through NumPy's protocols."""
    call = call or getattr(np, name)
    return Row(name, call, call, shapes or (MATRIX,), **options)


def own_row(name, reference, *shapes, ours=None, **options):
    return Row(name, ours or getattr(fg, name), reference, shapes or (MATRIX,), **options)


def each(names, *shapes, **options):
    return [numpy_row(name, None, *shapes, **options) for name in names.split()]
