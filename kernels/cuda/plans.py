"""The launch plan of a reduction, over slices or segments, and helpers to pass it arguments."""

import functools
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..formulas.folds import MOST_FIELDS
from ..interface import Array, Hidden, address


class Pieces(NamedTuple):
    """How to merge the states that teams leave, when several share a slice or a segment."""

    kind: str  # The name of the C++ struct whose bytes `layout` holds.
    grid: tuple[int, ...]
    layout: Array
    total: int  # How many states there are.
    makers: tuple[int, ...]  # The part of the first launch's grid that writes the states.

    def states(self, size: int = 8 * MOST_FIELDS) -> Any:
        """Return scratch memory for them."""
        return cupy.empty(self.total * size, np.uint8).data


class LaunchPlan(NamedTuple):
    walk: str  # The C++ struct that iterates over the input, with `{entry}` for the values' type.
    grid: tuple[int, ...]
    layout: Array
    pieces: Pieces | None


def pointer(array: Array | Hidden | None) -> Any:
    """Return the pointer that a kernel takes for an array with any strides, or for none."""
    return None if array is None or isinstance(array, Hidden) else array.data


def indices(array: Array | None) -> tuple[int, int]:
    """Return the words of the `Indices` in indices.cuh."""
    return (0, 0) if array is None else (address(array), array.itemsize)


def struct(*words: int) -> Array:
    """Return a kernel argument for a C++ struct whose fields are 8-byte integers and pointers."""
    return as_struct(np.array(words, np.int64))


def as_struct(words: Array) -> Array:
    """Return `struct(*words)` for an int64 vector, without a copy."""
    return words.view(_struct_of(len(words)))


@functools.cache
def _struct_of(length: int) -> np.dtype[Any]:
    return np.dtype([("words", np.int64, (length,))])
